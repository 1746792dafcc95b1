"""Searches one scope of a tape for the counterpart of a value."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, align, magnitude
from jaxrl_sentinel.sentinel.replay.program import Block, Loop
from jaxrl_sentinel.sentinel.versions.tape import GIVEN, RESHAPES, Entry, OldLoop, Scope, key_of
from jaxrl_sentinel.sentinel.versions.values import Execution, gaps, is_telling, sizes

MOST_UNROLLED = 20_000
"""Operations. A longer loop is compared with a loop of the same length, or else only by its results."""

_CHANCE = 1e-3  # the accepted risk that a value matches by chance
_NEAREST, _NEARBY, _SAMPLED = 8, 200, 256
_ALIKE = {"add_any": "add", "ge": "lt", "gt": "lt", "le": "lt", "min": "max"}


class Pool:
    """The old values that a block of the new version is held against. `outer` has those around it."""

    def __init__(self, scope: Scope, block: Block, outer: "Pool | None" = None) -> None:
        self.outer, self.entries = outer, list[Entry]()
        self.claimed: set[Entry | OldLoop] = set()  # what is already some new value's counterpart
        self._loops, self._closed = list[OldLoop](), list[OldLoop]()
        self._by_operands = collections.defaultdict[tuple[int, ...], list[Entry]](list)
        self._scopes, self._hidden = dict[OldLoop | None, list[Scope]](), set[Entry]()
        self._inside: OldLoop | None = None
        self._add(None, [scope])
        # If the old version has more loops of a length than the new, their steps belong to this scope.
        lengths = [None if op.is_while else op.length for op in block.walk() if isinstance(op, Loop)]
        for loop in self._loops:
            length = None if loop.is_while else loop.length
            others = [None if each.is_while else each.length for each in self._loops]
            if others.count(length) > lengths.count(length):
                self._open(loop)

    def outwards(self) -> Iterator["Pool"]:
        yield self
        if self.outer:
            yield from self.outer.outwards()

    @contextlib.contextmanager
    def within(self, loop: OldLoop | None) -> Iterator[None]:
        """Hides a loop's results and what comes after it, which hold the values of its other steps."""
        outside, self._inside = self._inside, loop or self._inside
        self._hide()
        try:
            yield
        finally:
            self._inside = outside
            self._hide()

    def _hide(self) -> None:
        loop, hidden = self._inside, set[Entry]()
        for owner, scopes in self._scopes.items() if loop else ():
            for scope in scopes:
                if owner is loop:
                    hidden.update(scope.entries)
                elif loop in scope.loops:
                    hidden.update(scope.entries[loop.position :])
        self._hidden = hidden
        vars(self).pop("_elements", None)

    def _add(self, owner: OldLoop | None, scopes: list[Scope]) -> None:
        self._scopes[owner] = scopes
        for scope in scopes:
            given = [Entry(GIVEN, tuple, (), known) for known in scope.ins]
            self.claimed.update(given)
            self.entries += scope.entries if owner else given + scope.entries
            self._loops += scope.loops
            self._closed += scope.loops
            for entry in scope.entries:
                self._by_operands[tuple(sorted(each.key for each in entry.operands))].append(entry)
        for index in ("_readers", "_by_size"):
            vars(self).pop(index, None)
        self._totals: dict[int, tuple[np.ndarray, list[list[Entry]]]] = {}  # by size
        self._relations: dict[str, np.ndarray] = {}  # by the operation's name
        self._hide()

    def _open(self, loop: OldLoop) -> None:
        self._closed.remove(loop)
        if loop.cost <= MOST_UNROLLED:
            self._add(loop, list(loop.iterations()))

    def open_along(self, shape: tuple[int, ...]) -> None:
        """Adds the steps of each loop that an array of this shape may have been taken out of."""
        for loop in [each for each in self._closed if each.length > 1 and each.length in shape]:
            self._open(loop)

    def partner(self, loop: Loop, keys: Iterable[int]) -> OldLoop | None:
        """The old loop that shares the most operands with this one."""
        operands = set(keys)

        def likeness(old: OldLoop) -> tuple[int, bool, bool]:
            shared = operands.intersection(each.key for each in old.operands)
            return len(shared), old.is_while == loop.is_while, old not in self.claimed

        fitting = [old for old in self._loops if loop.is_while or old.length == loop.length]
        best = max(fitting, key=likeness, default=None)
        if best is not None:
            self.claimed.add(best)
        return best

    def twins(self, keys: Iterable[int]) -> list[Entry]:
        """What was computed from the same operands. Those that are not yet claimed come first."""
        return sorted(self._by_operands.get(tuple(sorted(keys)), ()), key=self.claimed.__contains__)

    @functools.cached_property
    def _readers(self) -> dict[int, list[Entry]]:
        readers = collections.defaultdict(list)
        for entry in self.entries:
            for each in entry.operands:
                readers[each.key].append(entry)
        return readers

    def downstream(self, keys: Iterable[int], *, depth: int) -> list[Entry]:
        """What is not yet claimed, and was computed from these values within so many operations."""
        found: dict[Entry, None] = {}
        for _ in range(depth):
            readers = [each for key in keys for each in self._readers.get(key, ())[:_NEARBY]]
            readers = [each for each in readers if each not in self.claimed or each.name in RESHAPES]
            found |= dict.fromkeys(readers[:_NEARBY])
            keys = {each.result.key for each in readers[:_NEARBY]}
        return [each for each in found if each.name not in RESHAPES]

    @functools.cached_property
    def _by_size(self) -> dict[int, dict[int, list[Entry]]]:
        """The entries by the size and the key of their results."""
        found = collections.defaultdict[int, dict[int, list[Entry]]](dict)
        for entry in self.entries:
            if entry.name not in RESHAPES:
                found[entry.result.x.size].setdefault(entry.result.key, []).append(entry)
        return found

    def like(self, x: np.ndarray, tolerance: np.ndarray) -> Iterator[Entry]:
        """The entries that equal `x`, and then those whose absolute values add up to nearly the same."""
        yield from (each for each in self._by_size[x.size].get(key_of(x), ()) if each not in self._hidden)
        if x.size not in self._totals:
            groups = list(self._by_size[x.size].values())
            self._totals[x.size] = np.array([sizes(each[0].result.x).sum() for each in groups]), groups
        totals, groups = self._totals[x.size]
        distances = np.abs(totals - sizes(x).sum())
        near = np.flatnonzero(distances <= 2 * tolerance.sum())
        for number in near[np.argsort(distances[near])[:_NEAREST]]:
            shown = [each for each in groups[number] if each not in self._hidden]
            yield from sorted(shown, key=self.claimed.__contains__)[:1]

    def is_beyond_chance(self, x: np.ndarray, counterpart: np.ndarray) -> bool:
        gap = gaps(x, counterpart.reshape(x.shape)).max(initial=0) / (magnitude(x) or 1)
        return bool(len(self._by_size[x.size]) * gap ** min(len(np.unique(x)), 3) <= 10 * _CHANCE)

    @functools.cached_property
    def _elements(self) -> np.ndarray:
        shown = (each for each in self.entries if each.name not in RESHAPES and each not in self._hidden)
        arrays = {each.result.key: each.result.x for each in shown}
        return np.unique(flat([np.zeros(1), *arrays.values()]))

    def elements(self, x: np.ndarray, tolerance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The nearest old element to each of `x`'s, and whether it is a counterpart."""
        if x.size > 2 * _SAMPLED and not self.elements(_sample(x), _sample(tolerance))[1].any():
            return x, np.zeros(x.shape, bool)
        known, size = self._elements, sizes(x)
        nearest = known[nearest_in(known, x)]
        gap, telling = gaps(x, nearest), is_telling(x)
        neighbours = np.searchsorted(known, x + size / 50) - np.searchsorted(known, x - size / 50)
        last_place = np.abs(np.spacing(x)) / 2 if x.dtype.kind == "f" else 1
        chance = np.minimum(50 * np.maximum(gap, last_place) * np.maximum(neighbours, 1) / size, 1)
        found = gap <= tolerance
        if found.all() and telling.any():
            # Together, many elements can rule out a chance that none does alone.
            each = np.log(chance[telling][np.unique(x[telling], return_index=True)[1]])
            if each.mean() < -2 and each.sum() < np.log(_CHANCE):
                return nearest, found
        return nearest, found & telling & (chance < _CHANCE)

    def computes(self, name: str, ins: Arrays, out: np.ndarray) -> np.ndarray:
        """For each element of an elementwise result, whether the old version got it from the same numbers."""
        name = _ALIKE.get(name, name)
        if name not in self._relations:
            alike = (each for each in self.entries if _ALIKE.get(each.name, each.name) == name)
            found = [_relation([x.x for x in each.operands], each.result.x).ravel() for each in alike]
            self._relations[name] = np.sort(np.concatenate([np.zeros(1, np.uint64), *found]))
        wanted, known = _relation(ins, out), self._relations[name]

        def is_known(hashes: np.ndarray) -> np.ndarray:
            return np.asarray(known[np.minimum(np.searchsorted(known, hashes), len(known) - 1)] == hashes)

        return is_known(wanted) if is_known(_sample(wanted)).any() else np.zeros(out.shape, bool)


@dataclasses.dataclass(frozen=True)
class Suspect:
    """An execution whose result has no counterpart, though its operands have."""

    execution: Execution
    where: np.ndarray
    pool: Pool
    expected: np.ndarray | None = None  # what the old version has in its place, if that is certain


def flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(np.real(x).ravel() for x in arrays)], dtype=np.float64)


def nearest_in(ordered: np.ndarray, x: np.ndarray) -> np.ndarray:
    """For each element, the position of the nearest in a sorted array."""
    x = np.real(x).astype(np.float64)
    above = np.minimum(np.searchsorted(ordered, x), len(ordered) - 1)
    below = np.maximum(above - 1, 0)
    return np.where(gaps(x, ordered[below]) < gaps(x, ordered[above]), below, above)


def aligned(
    x: np.ndarray, old: np.ndarray, tolerance: np.ndarray, *, any_order: bool = False
) -> np.ndarray | None:
    """`old`, laid out as `x` is, if it has the same elements to within the tolerance."""
    if x.size != old.size:
        return None
    old = old.reshape(x.shape)
    if _is_within(gaps(x, old), tolerance):
        return old
    if not (any_order and is_float(x.dtype) and x.size > 1):
        return None
    reordered = np.empty(x.size, old.dtype)
    reordered[np.argsort(x, axis=None)] = np.sort(old, axis=None)
    return aligned(x, reordered, tolerance)


def _sample(x: np.ndarray) -> np.ndarray:
    """To search for every element of a large array is slow, and in vain if none of these is found."""
    return x.flat[:: x.size // _SAMPLED | 1]


def _is_within(gap: np.ndarray, tolerance: np.ndarray) -> bool:
    """A few shadows now and then understate an element's rounding, so a few may be further off."""
    return bool((gap > tolerance).sum() <= gap.size // 20 and (gap <= 10 * tolerance).all())


def _relation(ins: Arrays, out: np.ndarray) -> np.ndarray:
    """For each element, a hash of the result and of the operands, in any order."""

    def mixed(x: np.ndarray) -> np.ndarray:
        bits = np.asarray(np.real(x).astype(np.float64) + 0.0).view(np.uint64)
        bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        return np.asarray((bits ^ (bits >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9))

    return np.asarray(sum((mixed(align(x, out.ndim)) for x in ins), mixed(out) * np.uint64(1_000_003)))
