"""Replays the new version one operation at a time, and finds each result's counterpart or blames it."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.replay import precision
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, align, magnitude
from jaxrl_sentinel.sentinel.replay.kernels import ELEMENTWISE, numpy_move
from jaxrl_sentinel.sentinel.replay.program import Block, Branch, Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.runner import taken_branches
from jaxrl_sentinel.sentinel.versions import matching
from jaxrl_sentinel.sentinel.versions.counterparts import Pool, Suspect
from jaxrl_sentinel.sentinel.versions.lockstep import Lockstep, snapping
from jaxrl_sentinel.sentinel.versions.tape import MOVES, PICKS, RESHAPES, PlainRunner, merged
from jaxrl_sentinel.sentinel.versions.values import (
    NOBODY,
    Execution,
    Rounding,
    Value,
    first_blamed,
    tells,
)

_JUMPS = frozenset({"ceil", "floor", "round", "sign"})


class Follower:
    def __init__(self, runner: PlainRunner, rounding: Rounding) -> None:
        self.runner, self.rounding = runner, rounding
        self.suspects: dict[int, Suspect] = {}
        self.cleared: set[int] = set()  # suspects from which arithmetic has led to a counterpart
        self.has_met_a_rewrite = False
        self.snapping = functools.cache(snapping)
        self._numbers = itertools.count()
        self._constant = functools.cache(lambda var: Value(var.value))

    def suspect(self, suspect: Suspect) -> int:
        self.has_met_a_rewrite, number = True, next(self._numbers)
        self.suspects[number] = suspect
        return number

    def block(self, block: Block, ins: Sequence[Value], pool: Pool, steps: tuple[int, ...]) -> list[Value]:
        env = dict(zip(block.ins, ins, strict=True))

        def read(variables: list[Var]) -> list[Value]:
            return [env[var] if var.value is None else self._constant(var) for var in variables]

        for index, op in enumerate(block.ops):
            if isinstance(op, Loop):
                outs = Lockstep(self, op, read(op.ins), pool, steps).results()
            elif isinstance(op, Branch):
                outs = self._branch(op, read(op.ins), pool, steps)
            else:
                outs = self._operation(op, read(op.ins), pool, steps)
            env.update(zip(op.outs, outs, strict=True))
            for var in op.ins:
                if block.last_use[var] == index:
                    env.pop(var, None)
        return read(block.outs)

    def _branch(self, op: Branch, ins: list[Value], pool: Pool, steps: tuple[int, ...]) -> list[Value]:
        which, outs = ins[0], list[Value]()
        for block, taken in taken_branches(op, which.x):
            new = self.block(block, ins[1:], pool, steps)
            outs = [_merged(taken, a, b) for a, b in zip(new, outs, strict=False)] or new
        if which.blame is None:
            return outs
        return [self.decided(out, first_blamed([which]), pool) for out in outs]

    def decided(self, value: Value, suspect: int, pool: Pool) -> Value:
        """The result of a branch or a while loop whose condition has no counterpart."""
        found = matching.unclaimed(value, self.rounding.tolerance(value), pool)
        return found or value.blamed(np.minimum(value.blames, suspect))

    def recognised(self, value: Value, pool: Pool) -> Value:
        """A value that enters or leaves a loop, with the counterparts that it has there."""
        if value.blame is None or not tells(value.x):
            return value
        tolerance = self.rounding.tolerance(value)
        found = matching.anywhere(value, tolerance, pool, any_order=True)
        return found or matching.elements(value, tolerance, pool)

    def _operation(self, op: Op, ins: list[Value], pool: Pool, steps: tuple[int, ...]) -> list[Value]:
        ins = self._with_residuals_excused(ins) if op.site.backward else ins
        operands = [value.x for value in ins]
        outs = self.runner.run(op, operands)
        shadows = functools.cache(lambda: self._shadows(op, ins))
        results = []
        for number, x in enumerate(outs):
            inherited = _inherited(op, ins, number)
            value = Value(x, Execution(op, steps, operands, x), inherited)
            is_reshaped = op.name in RESHAPES or op.move is not None
            if is_reshaped:
                value.made = ins[number].made
            elif matching.has_twin(op, ins, value, pool):
                results.append(Value(x, value.made))
                continue
            if is_float(x.dtype) and shadows():
                value.shadows = shadows()[number]
                value.peak = max(max(each.peak, magnitude(each.x)) for each in ins)
            results.append(value if is_reshaped or not x.size else self._judged(op, ins, value, pool))
        return results

    def _shadows(self, op: Op, ins: list[Value]) -> list[Arrays]:
        if not ins or op.name in _JUMPS or precision.has_fixed_dtypes(op):
            return []
        is_exact = op.name in RESHAPES or op.name in MOVES or op.name in PICKS or op.move is not None
        return self.rounding.shadows(functools.partial(self.runner.run, op), ins, not is_exact)

    def _with_residuals_excused(self, ins: list[Value]) -> list[Value]:
        """A rewrite leaves the backward pass other residuals, which are harmless if it led to a counterpart,
        or if they are only a factor of one derivative. They must not take the blame from a cotangent."""

        def is_cotangent(value: Value) -> bool:
            return value.made is not None and value.made.op.site.backward

        def is_excused(value: Value) -> bool:
            if value.blame is None or value.made is None or is_cotangent(value):
                return False
            number = first_blamed([value])
            suspect = self.suspects[number].execution.op
            return number in self.cleared or suspect.site.expression() == value.made.op.site.expression()

        if first_blamed(filter(is_cotangent, ins)) == NOBODY:
            return ins
        return [dataclasses.replace(value, blame=None) if is_excused(value) else value for value in ins]

    def _judged(self, op: Op, ins: list[Value], value: Value, pool: Pool) -> Value:
        """A result that has no twin: with its counterpart, or else with a suspect to blame."""
        result = matching.Result(op, ins, value, self.rounding.tolerance(value), pool)
        dtype = value.x.dtype
        if self.rounding.is_coarse(dtype) and result.has_a_retuned_constant(self.rounding.epsilon(dtype)):
            self.rounding.tighten()
            return self._judged(op, ins, dataclasses.replace(value, shadows=()), pool)
        found = result.as_a_whole()
        if found is not None:
            if result.is_arithmetic:
                self.cleared.add(first_blamed([value]))
            return found
        if result.needs_none():
            return value
        self.has_met_a_rewrite, number, is_fresh = True, next(self._numbers), value.blames == NOBODY
        value = result.by_element(value.blamed(np.minimum(value.blames, number)), is_fresh)
        if value.made is not None and (value.blames == number).any():
            self.suspects[number] = Suspect(value.made, value.blames == number, pool)
        return value


def _inherited(op: Op, ins: list[Value], number: int) -> np.ndarray | None:
    """For each element of a result, the first suspect that is blamed for an operand which it reads."""
    if all(value.blame is None for value in ins):
        return None
    shape, move = op.outs[number].shape, numpy_move(op)
    if move:
        blame = move(*(value.blames for value in ins))[number]
    elif op.name == "select_n" and not op.outs[0].key_dtype:
        which, *cases = (align(value.blames, len(shape)) for value in ins)
        chosen = align(ins[0].x, len(shape))
        blame = np.minimum(which, np.select([chosen == i for i in range(len(cases))], cases, NOBODY))
    elif op.name in ELEMENTWISE:
        blame = functools.reduce(np.minimum, (align(value.blames, len(shape)) for value in ins))
    else:
        blame = np.asarray(np.int32(first_blamed(ins)))
    return None if (blame == NOBODY).all() else np.broadcast_to(blame, shape)


def _merged(taken: np.ndarray, new: Value, other: Value) -> Value:
    value = Value(merged(taken, new.x, other.x), new.made, None, (), max(new.peak, other.peak))
    if new.shadows or other.shadows:
        both = (each.shadows or itertools.repeat(each.x) for each in (new, other))
        value.shadows = [merged(taken, a, b) for a, b in zip(*both, strict=False)]
    return value.blamed(merged(taken, new.blames, other.blames))
