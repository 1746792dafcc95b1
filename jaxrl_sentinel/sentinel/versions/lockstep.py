"""Runs a loop of the new version beside the old one's, so that each step starts from the same state.

The first steps are followed one operation at a time, which shows which outputs of the two bodies belong
together. A long loop then runs compiled, and only a step whose outputs part is followed.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, any_per_step
from jaxrl_sentinel.sentinel.replay.executables import chunk_size
from jaxrl_sentinel.sentinel.replay.program import Block, Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.runner import LoopRun
from jaxrl_sentinel.sentinel.versions.counterparts import MOST_UNROLLED, Pool, Suspect, flat, nearest_in
from jaxrl_sentinel.sentinel.versions.tape import goes_on, operations_in
from jaxrl_sentinel.sentinel.versions.values import (
    NOBODY,
    SHADOWS,
    Execution,
    Value,
    first_blamed,
    gaps,
    sizes,
    tells,
)

if TYPE_CHECKING:
    from jaxrl_sentinel.sentinel.versions.follow import Follower

_Rows = TypeVar("_Rows", int, np.ndarray)

_FOLLOWED = 3  # steps, at the start of a long loop
_SNAPS_WITHIN = 6  # last places
_MOST_SLACK = 0.02  # of an output's size. A wider gap is a jump, as at a threshold


@dataclasses.dataclass(eq=False)
class _Output:
    """One output of the body: a carry, or a row of the stacked results."""

    var: Var
    # The old body's output that it belongs with, or for each element a position among all of their elements.
    source: int | np.ndarray | None = None
    slack: float = 0.0  # the rounding that it has shown, in last places of its largest element
    latest: Value | None = None  # in the last step that was followed

    def of(self, rows: Arrays) -> np.ndarray:
        """Its counterparts, given the old body's outputs, stacked."""
        assert self.source is not None
        count = len(rows[0])
        if isinstance(self.source, int):
            picked = rows[self.source]
        else:
            picked = np.concatenate([np.real(x).reshape(count, -1) for x in rows], 1, dtype=np.float64)
            picked = picked[:, self.source.ravel()]
        return picked.reshape(count, *self.var.shape).astype(self.var.dtype)


class Lockstep:
    def __init__(
        self, follower: "Follower", loop: Loop, ins: list[Value], pool: Pool, steps: tuple[int, ...]
    ) -> None:
        self._follower, self._rounding = follower, follower.rounding
        self._loop, self._pool, self._steps, self._ins = loop, pool, steps, ins
        self._run = LoopRun(follower.runner, loop, [value.x for value in ins])
        self._old = pool.partner(loop, (value.key for value in ins))
        self._consts, self._carry, self._xs = loop.split(ins)
        self._outputs = [_Output(var) for var in loop.body.outs]
        self._ys = [Value(np.empty(var.shape, var.dtype)) for var in loop.outs[loop.n_carry :]]
        self._iteration, self._skipped = 0, 0
        self._condition = NOBODY  # the suspect, if it made a while loop take another number of steps

    def results(self) -> list[Value]:
        loop, old = self._loop, self._old
        most = self._follower.runner.few_steps(loop)
        if old is None:
            most = max(most, MOST_UNROLLED // max(operations_in(loop.body), 1))
        with self._pool.within(old):
            while self._goes_on():
                self._note_condition(old is not None and self._iteration == old.length)
                self._follow_step()
                if self._iteration >= (most if loop.is_while or loop.length <= most else 0) + _FOLLOWED:
                    self._skip()
        self._note_condition(old is not None and self._iteration < old.length)
        return list(map(self._result, [*self._carry, *self._ys], self._outputs))

    def _goes_on(self) -> bool:
        return goes_on(self._loop, self._iteration, [value.x for value in self._carry])

    def _note_condition(self, has_parted: bool) -> None:
        if has_parted and self._loop.is_while:
            condition = self._carry[-1]
            self._condition = first_blamed([self._blamed(condition, np.True_, ~condition.x, self._pool)])

    def _result(self, value: Value, output: _Output) -> Value:
        if self._condition != NOBODY:
            return self._follower.decided(value, self._condition, self._pool)
        if self._skipped and self._old is None and value.blame is None:
            # No old loop has vouched for the steps that ran compiled.
            made = Execution(self._loop, self._steps, [each.x for each in self._ins], value.x)
            value = self._blamed(dataclasses.replace(value, made=made), np.True_, None, self._pool)
        return value if output.source is not None else self._follower.recognised(value, self._pool)

    def _row(self, iteration: _Rows) -> _Rows:
        return self._loop.length - 1 - iteration if self._loop.reverse else iteration

    def _follow_step(self) -> None:
        follower, loop, number = self._follower, self._loop, self._iteration
        old = self._old if self._old is not None and number < self._old.length else None
        given = self._consts + [value.at(self._row(number)) for value in self._xs]
        pool, before = self._pool, set(follower.suspects)
        if old is not None:
            scope = old.iteration(number)
            pool = Pool(scope, loop.body, self._pool)
            given = [follower.recognised(value, pool) for value in given]
        ins = [*given[: loop.n_consts], *self._carry, *given[loop.n_consts :]]
        outs = follower.block(loop.body, ins, pool, (*self._steps, self._run.step(number)))
        if old is not None:
            computed, handed_on = [each.x[None] for each in scope.outs], old.rows(number, number + 1)
            outs = [self._paired(i, out, computed, handed_on, pool) for i, out in enumerate(outs)]
            self._excuse_new_state(outs, handed_on[: old.n_carry])

        for output, out in zip(self._outputs, outs, strict=True):
            output.latest = out
        self._carry, self._iteration = outs[: loop.n_carry], number + 1
        for stack, out in zip(self._ys, outs[loop.n_carry :], strict=True):
            _store(stack, self._row(number), out)
        self._tidy(before, outs)

    def _excuse_new_state(self, outs: list[Value], old_carry: Arrays) -> None:
        """If the old state is all there, more state, such as a counter, is at fault only where it acts."""
        new = [i for i in range(self._loop.n_carry) if self._outputs[i].source is None]
        if first_blamed(outs[i] for i in new) != NOBODY:
            kept = [out.x for out, each in zip(outs, self._outputs, strict=True) if each.source is not None]
            if np.isin(flat([x for x in old_carry if x.dtype != bool]), flat(kept)).all():
                for i in new:
                    outs[i] = dataclasses.replace(outs[i], blame=None)

    def _tidy(self, before: set[int], outs: list[Value]) -> None:
        """Forgets the step's suspects that led nowhere, and excuses operands that led to counterparts."""
        follower = self._follower
        blamed = {int(n) for out in outs if out.blame is not None for n in np.unique(out.blame)}
        for number in follower.suspects.keys() - before - blamed:
            del follower.suspects[number]
        follower.cleared &= before | blamed
        harmless = list(follower.cleared - blamed)
        for values in (self._consts, self._xs):
            for i, value in enumerate(values):
                if harmless and value.blame is not None and np.isin(value.blame, harmless).any():
                    blame = np.where(np.isin(value.blame, harmless), NOBODY, value.blame)
                    values[i] = dataclasses.replace(value, blame=None if blame.min() == NOBODY else blame)

    def _paired(self, number: int, value: Value, computed: Arrays, handed_on: Arrays, pool: Pool) -> Value:
        """An output of the body, with the old body's value in each element that agrees with it."""
        output = self._outputs[number]
        if not (value.x.size and computed):
            return value
        apart = np.array(True) if output.source is None else self._rounding.apart(value, output.of(computed))
        if apart.any():
            source = self._source(number, value, computed)
            if source is not None:
                output.source, apart = source, np.array(False)
        is_carry = number < self._loop.n_carry
        if is_carry and output.source is None and value.blame is None and self._has_the_old_layout(computed):
            output.source = number
            apart = self._rounding.apart(value, output.of(computed))
        if output.source is None:
            return value
        value = value.matched(output.of(handed_on), ~apart)
        if apart.any():
            if output.latest and is_carry:  # what had parted already keeps its suspect
                value = value.blamed(np.where(apart, np.minimum(value.blames, output.latest.blames), NOBODY))
            return self._blamed(value, apart, output.of(computed)[0], pool)
        return Value(value.x, value.made)

    def _has_the_old_layout(self, computed: Arrays) -> bool:
        count = self._loop.n_carry
        layout = [(each.var.shape, each.var.dtype) for each in self._outputs[:count]]
        return layout == [(x.shape[1:], x.dtype) for x in computed[:count]]

    def _source(self, number: int, value: Value, computed: Arrays) -> int | np.ndarray | None:
        if value.blame is not None and not tells(value.x):
            return None
        for i in sorted(range(len(computed)), key=lambda i: abs(i - number)):
            if computed[i].size == value.x.size and not self._rounding.apart(value, computed[i]).any():
                return i
        elements = flat(computed)
        if not elements.size:
            return None
        order = np.argsort(elements)
        positions = np.asarray(order[nearest_in(elements[order], value.x)])
        return None if self._rounding.apart(value, elements[positions]).any() else positions

    def _blamed(
        self, value: Value, where: np.ndarray | np.bool_, expected: np.ndarray | None, pool: Pool
    ) -> Value:
        """If these elements have no suspect, an operation is missing after the one that made them."""
        unexplained = where & (value.blames == NOBODY)
        made = value.made or Execution(self._loop, self._steps, [each.x for each in self._ins], value.x)
        if not unexplained.any():
            return value
        suspect = self._follower.suspect(Suspect(made._replace(out=value.x), unexplained, pool, expected))
        return value.blamed(np.where(unexplained, suspect, value.blames))

    def _skip(self) -> None:
        """Runs compiled, up to the end or to a step in which an output newly parts from its counterpart."""
        loop, old, runner = self._loop, self._old, self._follower.runner
        while self._goes_on():
            start, stop = self._iteration, self._iteration + self._run.size
            stop = stop if loop.is_while else min(stop, loop.length)
            rows: Arrays = ()
            if old is not None and start == old.length and self._condition == NOBODY:
                return
            if old is not None and start < old.length:
                rows = old.rows(start, stop)
                stop = start + len(rows[0])
            stop = min(stop, start + chunk_size(self._snapping))
            targets = [
                np.zeros((stop - start, *each.var.shape), each.var.dtype)
                if each.source is None or not rows
                else each.of(rows)[: stop - start]
                for each in self._outputs
            ]
            slack = np.array([-1 if e.source is None or not rows else e.slack for e in self._outputs], "f4")
            xs = [x[start:stop] for x in self._run.xs] + targets
            carries = [value.x[None] for value in self._carry]
            done, stacks = runner.iterate(
                self._snapping, [slack, *self._run.consts], carries, xs, stop - start, False
            )
            count = self._first_parting(stacks, targets, done) if rows else done
            if count:
                self._take([x[:count] for x in stacks], [x[:count] for x in targets] if rows else ())
            if count < done:
                return

    def _first_parting(self, stacks: Arrays, targets: Arrays, done: int) -> int:
        """The outputs that part in that step get more slack, in case it turns out to be rounding."""
        firsts: dict[int, int] = {}
        for i, (output, stack, target) in enumerate(zip(self._outputs, stacks, targets, strict=True)):
            if output.source is not None and output.latest and output.latest.blame is None:
                parted = any_per_step(_differs(stack, target[:done]))
                firsts[i] = int(parted.argmax()) if parted.any() else done
        first = min(firsts.values(), default=done)
        for i in (i for i, step in firsts.items() if step == first < done):
            own, target = stacks[i][first], targets[i][first]
            if gaps(own, target).max() <= _MOST_SLACK * sizes(own).max():
                self._outputs[i].slack = max(2 * self._outputs[i].slack, 1)
        return first

    def _take(self, stacks: Arrays, targets: Arrays) -> None:
        """Goes on from steps that ran compiled. An output keeps the blame that it last had."""
        loop, start, count = self._loop, self._iteration, len(stacks[0])
        self._iteration, self._skipped = start + count, self._skipped + count
        parted = [each.latest for each in self._outputs if each.source is not None and each.latest]
        for i, (output, stack) in enumerate(zip(self._outputs, stacks, strict=True)):
            assert output.latest
            is_paired = bool(targets) and output.source is not None
            suspect = first_blamed([output.latest, *(() if is_paired else parted)])
            rows = slice(-1, None) if i < loop.n_carry else slice(None)
            apart = _differs(stack[rows], targets[i][rows]) if is_paired else np.True_
            value = Value(stack[rows].copy(), output.latest.made)
            if apart.any():
                value = value.blamed(np.where(apart, suspect, NOBODY))
                size = sizes(stack[-1 - self._iteration // 10 :]).max(0) if i < loop.n_carry else sizes(stack)
                value = self._rounding.blurred(value, self._skipped, np.where(apart, size, 0))
            if i < loop.n_carry:
                self._carry[i] = value.at(0)
            else:
                _store(self._ys[i - loop.n_carry], self._row(np.arange(start, start + count)), value)

    @functools.cached_property
    def _snapping(self) -> Loop:
        epsilons = tuple(self._rounding.epsilon(var.dtype) for var in self._loop.body.outs)
        return self._follower.snapping(self._loop, epsilons)


def snapping(loop: Loop, epsilons: tuple[float, ...]) -> Loop:
    """The loop, with each float output replaced by its counterpart where the two are close.

    Its first constant has each output's slack, or -1 if it has no counterpart. Its last `xs` are those.
    """
    body, count = loop.body, len(loop.body.outs)

    def snap(slack: jax.Array, *values: jax.Array) -> list[jax.Array]:
        owns, targets, before = values[:count], values[count : 2 * count], values[2 * count :]
        outs = list(owns)
        for i, (own, target) in enumerate(zip(owns, targets, strict=True)):
            if is_float(own.dtype) and own.size:
                size = jnp.maximum(jnp.abs(own), jnp.abs(before[i])) if i < len(before) else jnp.abs(own)
                size = jnp.where(jnp.isfinite(size), size, 0)
                is_close = jnp.abs(own - target) <= epsilons[i] * (
                    _SNAPS_WITHIN * size + slack[i] * size.max()
                )
                outs[i] = jnp.where(is_close & (slack[i] >= 0), target, own)
        return outs

    slack = Var((count,), np.dtype(np.float32))
    targets, outs = ([Var(var.shape, var.dtype) for var in body.outs] for _ in range(2))
    ins = [slack, *body.outs, *targets, *loop.split(body.ins)[1]]
    op = Op(name="snap", function=snap, ins=ins, outs=outs, site=loop.site, axes=loop.axes)
    block = Block([slack, *body.ins, *targets], [*body.ops, op], outs)
    return dataclasses.replace(loop, body=block, n_consts=loop.n_consts + 1)


def _differs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((a != b) & ((a == a) | (b == b)))


def _store(stack: Value, rows: int | np.ndarray, value: Value) -> None:
    stack.x[rows] = value.x
    stack.made, stack.peak = stack.made or value.made, max(stack.peak, value.peak)
    if value.blame is not None:
        if stack.blame is None:
            stack.blame = np.full(stack.x.shape, NOBODY, np.int32)
        stack.blame[rows] = value.blame
    if value.shadows and not stack.shadows:
        stack.shadows = [stack.x.copy() for _ in range(SHADOWS)]
    for i, shadow in enumerate(stack.shadows):
        shadow[rows] = value.shadows[i] if value.shadows else value.x
