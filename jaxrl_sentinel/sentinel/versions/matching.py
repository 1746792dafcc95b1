"""Decides whether one result of the new version has a counterpart, as a whole or element by element.

Arithmetic gives numbers that nothing else is likely to, so any old value will do. An operation that only
moves or picks its operands' elements gives numbers that the old version has too, and a mask is made of
numbers that occur everywhere. Those must match a result that is nobody else's counterpart.
"""

import functools
import itertools
from collections.abc import Iterable

import numpy as np

from jaxrl_sentinel.sentinel.replay.arrays import align
from jaxrl_sentinel.sentinel.replay.kernels import ELEMENTWISE
from jaxrl_sentinel.sentinel.replay.program import Op, is_one_number
from jaxrl_sentinel.sentinel.versions.counterparts import Pool, aligned
from jaxrl_sentinel.sentinel.versions.tape import MOVES, PARTS, PICKS, Entry
from jaxrl_sentinel.sentinel.versions.values import Value, gaps, is_telling, sizes, tells


def computed(op: Op, ins: list[Value]) -> list[Value]:
    """The operands that are not constants."""
    return [
        each for each, var in zip(ins, op.ins, strict=True) if var.value is None and not is_one_number(var)
    ]


def has_twin(op: Op, ins: list[Value], value: Value, pool: Pool) -> bool:
    """Whether the old version gets the same bits from the same operands."""
    twin = next((e for e in pool.twins(each.key for each in ins) if e.result.key == value.key), None)
    if twin is None or (value.blame is not None and not any(tells(each.x) for each in computed(op, ins))):
        return False
    pool.claimed.add(twin)
    return True


class Result:
    """One that has no twin."""

    def __init__(self, op: Op, ins: list[Value], value: Value, tolerance: np.ndarray, pool: Pool) -> None:
        self._op, self._ins, self._computed = op, ins, computed(op, ins)
        self._value, self._tolerance, self._pool = value, tolerance, pool
        x, elementwise = value.x, ins if op.name in ELEMENTWISE else []
        self._twins = [each for each in pool.twins(v.key for v in ins) if each.result.x.size == x.size]
        repeats = (align(each.x, x.ndim) == x for each in elementwise)
        self._repeats = functools.reduce(np.logical_or, repeats, np.zeros(x.shape, bool))
        self._only_picks = op.name in PICKS or op.name in MOVES or bool(self._repeats.all())
        self.is_arithmetic = not self._only_picks and tells(x)

    def as_a_whole(self) -> Value | None:
        value, pool, is_fresh = self._value, self._pool, self._value.blame is None
        near = self._twins if is_fresh or tells(value.x) else []
        if is_fresh and not self.is_arithmetic:
            near = near + pool.downstream([each.key for each in self._computed], depth=3)
        found = _first_match(value, self._tolerance, pool, near)
        if found is not None or _is_trivial(value.x) or (self._op.name in PICKS and self._others_like_it()):
            return found
        if not (self.is_arithmetic or (is_fresh and self._op.name in MOVES)):
            return unclaimed(value, self._tolerance, pool)
        matches = (anywhere(value, self._tolerance, p, any_order=self.is_arithmetic) for p in pool.outwards())
        return next(filter(None, matches), None)

    def needs_none(self) -> bool:
        """Whether it only counts, takes a part of its operand, or leaves that as it is."""
        op, x = self._op, self._value.x
        if op.name == "iota":
            return True
        rivals = [each for each in self._twins if each not in self._pool.claimed]
        if op.name in PARTS:
            return not any(each.name == op.name for each in rivals)
        same = next((each for each in self._computed or self._ins if each.x.shape == x.shape), None)
        if same is None or rivals or self._others_like_it() or not np.array_equal(same.x, x):
            return False
        return all(each.blame is None for each in self._ins if each is not same)

    def has_a_retuned_constant(self, epsilon: float) -> bool:
        """Whether the old version does the same with a constant that is near, yet more than rounding away."""
        constants = [each.x for each in self._ins if each not in self._computed and each.x.size == 1]
        others = (
            known.x for entry in self._others_like_it() for known in entry.operands if known.x.size == 1
        )
        shares = (gaps(a, b).max() / sizes(a).max() for a, b in itertools.product(constants, others))
        return any(1.5 * epsilon < share < 0.25 for share in shares)

    def _others_like_it(self) -> list[Entry]:
        """The same operation on the same operands, apart from constants."""
        keys = {each.key for each in self._computed}
        readers = (each for each in self._pool.downstream(keys, depth=1) if each.name == self._op.name)
        return [each for each in readers if keys.issubset(known.key for known in each.operands)]

    def by_element(self, value: Value, is_fresh: np.ndarray) -> Value:
        """`value` is blamed for every element. `is_fresh` marks those whose operands have counterparts."""
        op, x = self._op, value.x
        for pool in self._pool.outwards():
            pool.open_along(x.shape)
            if op.name in ELEMENTWISE:
                telling = (align(is_telling(each.x), x.ndim) for each in self._computed)
                counts = functools.reduce(np.logical_or, telling, is_fresh)
                value = value.matched(value.x, pool.computes(op.name, [v.x for v in self._ins], x) & counts)
            if value.blame is not None and not self._only_picks:
                value = elements(value, self._tolerance, pool, eligible=~self._repeats)
            if value.blame is None:
                break
        return value


def anywhere(value: Value, tolerance: np.ndarray, pool: Pool, *, any_order: bool) -> Value | None:
    for entry in pool.like(value.x, tolerance):
        counterpart = aligned(value.x, entry.result.x, tolerance, any_order=any_order)
        if counterpart is not None and pool.is_beyond_chance(value.x, counterpart):
            pool.claimed.add(entry)
            return value.matched(counterpart)
    return None


def unclaimed(value: Value, tolerance: np.ndarray, pool: Pool) -> Value | None:
    entries = (each for each in pool.like(value.x, tolerance) if each not in pool.claimed)
    return _first_match(
        value, tolerance, pool, (e for e in entries if pool.is_beyond_chance(value.x, e.result.x))
    )


def elements(value: Value, tolerance: np.ndarray, pool: Pool, eligible: np.ndarray | bool = True) -> Value:
    """Unless every element has a counterpart, only those that are `eligible` may."""
    if value.x.dtype.kind in "bc" or value.x.dtype in (np.int64, np.uint64):  # the pool is in float64
        return value
    nearest, found = pool.elements(value.x, tolerance)
    if not found.all():
        found &= eligible
    return value.matched(np.where(found, nearest, value.x), found) if found.any() else value


def _first_match(value: Value, tolerance: np.ndarray, pool: Pool, entries: Iterable[Entry]) -> Value | None:
    for entry in entries:
        counterpart = aligned(value.x, entry.result.x, tolerance)
        if counterpart is not None:
            pool.claimed.add(entry)
            return value.matched(counterpart)
    return None


def _is_trivial(x: np.ndarray) -> bool:
    """All zeros, all ones, or the like: any program has such a value."""
    return bool((x == x.flat[0]).all() and sizes(x[(0,) * x.ndim]) in (0, 1))
