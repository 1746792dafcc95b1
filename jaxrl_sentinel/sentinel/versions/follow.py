"""Replays the new version one operation at a time, and finds each result's counterpart or blames it."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.replay import precision
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, align
from jaxrl_sentinel.sentinel.replay.kernels import ELEMENTWISE, numpy_move
from jaxrl_sentinel.sentinel.replay.program import Block, Branch, Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.runner import Runner, taken_branches
from jaxrl_sentinel.sentinel.versions.counterparts import Pool, Suspect, aligned
from jaxrl_sentinel.sentinel.versions.lockstep import Lockstep
from jaxrl_sentinel.sentinel.versions.tape import MOVES, PARTS, RESHAPES, Entry, merged
from jaxrl_sentinel.sentinel.versions.values import (
    NOBODY,
    Execution,
    Rounding,
    Value,
    first_blamed,
    is_telling,
    sizes,
    tells,
)

_PICKS = frozenset({"clamp", "cond", "max", "min", "reduce_max", "reduce_min", "select_n", "top_k", "while"})
_JUMPS = frozenset({"ceil", "floor", "round", "sign"})


class Follower:
    def __init__(self, runner: Runner, rounding: Rounding) -> None:
        self.runner, self.rounding = runner, rounding
        self.suspects: dict[int, Suspect] = {}
        self.cleared: set[int] = set()  # suspects from which arithmetic has led to a counterpart
        self.has_met_a_rewrite = False
        self._numbers = itertools.count()
        self._constant = functools.cache(lambda var: Value(var.value))

    def suspect(self, suspect: Suspect) -> int:
        number, self.has_met_a_rewrite = next(self._numbers), True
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
        tolerance = self.rounding.tolerance(value)
        entries = itertools.chain(pool.equal(value.x), pool.similar(value.x, tolerance))
        found = _first_match(value, tolerance, pool, (e for e in entries if e not in pool.claimed), False)
        return found or value.blamed(np.minimum(value.blames, suspect))

    def recognised(self, value: Value, pool: Pool) -> Value:
        """A value that enters or leaves a loop, with the counterparts that it has there."""
        if value.blame is None or not tells(value.x):
            return value
        tolerance = self.rounding.tolerance(value)
        return _whole(value, tolerance, pool) or _by_element(value, tolerance, pool, np.True_)

    def _operation(self, op: Op, ins: list[Value], pool: Pool, steps: tuple[int, ...]) -> list[Value]:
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
            elif _has_twin(op, ins, value, pool):
                results.append(Value(x, value.made))
                continue
            if is_float(x.dtype) and shadows():
                value.shadows = shadows()[number]
                value.peak = max(max(each.peak, sizes(each.x).max(initial=0)) for each in ins)
            results.append(value if is_reshaped or not x.size else self._judged(op, ins, value, pool))
        return results

    def _shadows(self, op: Op, ins: list[Value]) -> list[Arrays]:
        if not ins or op.name in _JUMPS or precision.has_fixed_dtypes(op):
            return []
        is_exact = op.name in RESHAPES or op.name in MOVES or op.name in _PICKS or op.move is not None
        return self.rounding.shadows(functools.partial(self.runner.run, op), ins, not is_exact)

    def _judged(self, op: Op, ins: list[Value], value: Value, pool: Pool) -> Value:
        """A result that the old version does not get from the same operands."""
        x, tolerance = value.x, self.rounding.tolerance(value)
        is_fresh, keys = value.blame is None, [each.key for each in ins]
        computed = [each for each, var in zip(ins, op.ins, strict=True) if var.value is None]
        twins = [each for each in pool.twins(keys) if each.result.x.size == x.size]
        # The old version has the operands too, so it proves nothing that it has a result which repeats one.
        repeats = _repeats(op, ins, x)
        only_picks = op.name in _PICKS or op.name in MOVES or repeats.all()

        near = twins if is_fresh or tells(x) else []
        if is_fresh and (only_picks or not tells(x)):
            near = near + pool.downstream([each.key for each in computed], 3)
        found = _first_match(value, tolerance, pool, iter(near), False)
        if found is None and not _is_trivial(x):
            may_be_claimed = (is_fresh and op.name in MOVES) or (not only_picks and tells(x))
            for each in pool.outwards() if may_be_claimed else [pool]:
                found = found or _whole(value, tolerance, each, may_be_claimed, not only_picks)
        if found is not None:
            if not only_picks and tells(x):
                self.cleared.add(first_blamed([value]))
            return found

        rivals = [each for each in twins if each not in pool.claimed]
        if op.name in PARTS and not any(each.name == op.name for each in rivals):
            return value
        same = next((each for each in computed or ins if each.x.shape == x.shape), None)
        changes_nothing = same is not None and not rivals and np.array_equal(same.x, x)
        if op.name == "iota" or (changes_nothing and all(v.blame is None for v in ins if v is not same)):
            return value

        assert value.made
        fresh = value.blames == NOBODY
        number = self.suspect(Suspect(value.made, fresh, pool)) if fresh.any() else NOBODY
        value = value.blamed(np.minimum(value.blames, number))
        for each in pool.outwards():
            each.open_along(x.shape)
            if op.name in ELEMENTWISE:
                # A mask is made of numbers that occur everywhere, so it keeps the blame of its operands.
                telling = (align(is_telling(v.x), x.ndim) for v in computed)
                counts = functools.reduce(np.logical_or, telling, fresh)
                value = value.matched(value.x, each.computes(op.name, [v.x for v in ins], x) & counts)
            if value.blame is not None and not only_picks:
                value = _by_element(value, tolerance, each, ~repeats)
            if value.blame is None:
                self.suspects.pop(number, None)
                return value
        if number != NOBODY:
            self.suspects[number] = dataclasses.replace(self.suspects[number], where=value.blames == number)
        return value


def _has_twin(op: Op, ins: list[Value], value: Value, pool: Pool) -> bool:
    """Whether the old version gets the same bits from the same operands."""
    twin = next((e for e in pool.twins(each.key for each in ins) if e.result.key == value.key), None)
    if twin is None:
        return False
    computed = (each for each, var in zip(ins, op.ins, strict=True) if var.value is None)
    if value.blame is not None and not any(tells(each.x) for each in computed):
        return False
    pool.claimed.add(twin)
    return True


def _first_match(
    value: Value, tolerance: np.ndarray, pool: Pool, entries: Iterator[Entry], any_order: bool
) -> Value | None:
    for entry in entries:
        counterpart = aligned(value.x, entry.result.x, tolerance, any_order)
        if counterpart is not None:
            pool.claimed.add(entry)
            return value.matched(counterpart)
    return None


def _whole(
    value: Value, tolerance: np.ndarray, pool: Pool, may_be_claimed: bool = True, any_order: bool = True
) -> Value | None:
    for entry in itertools.chain(pool.equal(value.x), pool.similar(value.x, tolerance)):
        if may_be_claimed or entry not in pool.claimed:
            counterpart = aligned(value.x, entry.result.x, tolerance, any_order and may_be_claimed)
            if counterpart is not None and pool.is_beyond_chance(value.x, counterpart):
                pool.claimed.add(entry)
                return value.matched(counterpart)
    return None


def _by_element(value: Value, tolerance: np.ndarray, pool: Pool, eligible: np.ndarray | np.bool_) -> Value:
    if value.x.dtype.kind in "bc":
        return value
    nearest, found = pool.elements(value.x, tolerance)
    if not found.all():
        found &= eligible
    return value.matched(np.where(found, nearest, value.x), found) if found.any() else value


def _is_trivial(x: np.ndarray) -> bool:
    """All zeros, all ones, or the like: any program has such a value."""
    return bool((x == x.flat[0]).all() and sizes(x[(0,) * x.ndim]) in (0, 1))


def _repeats(op: Op, ins: list[Value], x: np.ndarray) -> np.ndarray:
    """Which elements of a result equal an operand's."""
    operands = ins if op.name in ELEMENTWISE else []
    same = (align(each.x, x.ndim) == x for each in operands)
    return functools.reduce(np.logical_or, same, np.zeros(x.shape, bool))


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
