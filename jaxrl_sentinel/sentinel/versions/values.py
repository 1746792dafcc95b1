"""A value of the new version: how far rounding could have moved it, and which suspect is to blame for it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.program import Op
from jaxrl_sentinel.sentinel.versions.tape import key_of

NOBODY = np.iinfo(np.int32).max
"""The blame of an element that has a counterpart. Suspects are numbered in order, so the least is first."""

SHADOWS = 3
_LAST_PLACES, _DEVIATIONS = 4, 6
# Shadows that have spread over more than this share of the values' size are chaos, and excuse nothing.
_CHAOS = 0.02
_FLOAT32 = float(np.finfo(np.float32).eps)


@functools.cache
def epsilon_of(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).eps) if is_float(dtype) else 0.0


class Execution(NamedTuple):
    op: Op
    steps: tuple[int, ...]
    ins: Arrays
    out: np.ndarray


@dataclasses.dataclass(eq=False)
class Value:
    x: np.ndarray
    made: Execution | None = None  # by the last operation that did more than reshape it
    blame: np.ndarray | None = None  # for each element. None if all have counterparts
    # The same value with other roundings, since its operands last had counterparts.
    shadows: Arrays = ()
    peak: float = 0.0  # the largest magnitude since then

    @functools.cached_property
    def key(self) -> int:
        return key_of(self.x)

    @property
    def blames(self) -> np.ndarray:
        return np.broadcast_to(np.int32(NOBODY) if self.blame is None else self.blame, self.x.shape)

    def blamed(self, blame: np.ndarray) -> "Value":
        """With this blame, which may be nobody's."""
        if (blame == NOBODY).all():
            return dataclasses.replace(self, blame=None)
        return dataclasses.replace(self, blame=np.broadcast_to(blame, self.x.shape).astype(np.int32))

    def matched(self, counterpart: np.ndarray, where: np.ndarray | bool = True) -> "Value":
        """With the counterpart's elements in place of its own, and no blame for those.

        Its own become the shadows, so that a match by chance does not pass for a change later.
        """
        x = np.where(where, counterpart.reshape(self.x.shape).astype(self.x.dtype), self.x)
        if np.all(where):
            return Value(
                x, self.made, None, () if np.array_equal(x, self.x) else [self.x] * SHADOWS, self.peak
            )
        shadows = [np.where(where, self.x, shadow) for shadow in self.shadows]
        return Value(x, self.made, None, shadows, self.peak).blamed(np.where(where, NOBODY, self.blames))

    def at(self, row: int) -> "Value":
        """One slice along the first axis."""
        shadows = [shadow[row, ...] for shadow in self.shadows]
        value = Value(self.x[row, ...], self.made, None, shadows, self.peak)
        return value if self.blame is None else value.blamed(self.blame[row, ...])


def first_blamed(values: Iterable[Value]) -> int:
    return min((int(v.blame.min(initial=NOBODY)) for v in values if v.blame is not None), default=NOBODY)


def sizes(x: np.ndarray) -> np.ndarray:
    """Absolute values in float64, and 0 for those that are not finite."""
    size = np.asarray(np.abs(x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)))
    return size if np.isfinite(size).all() else np.where(np.isfinite(size), size, 0)


def gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """How far apart two arrays are. Equal infinities agree, and so do NaNs."""
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    gap = np.abs(a.astype(wide) - b.astype(wide))
    if not (is_float(a.dtype) or is_float(b.dtype)):
        return np.asarray(np.maximum(gap, a != b))  # float64 does not hold every int64
    if np.isfinite(gap).all():
        return np.asarray(gap)
    return np.where((a == b) | ((a != a) & (b != b)), 0, np.where(gap > 0, gap, np.inf))


def is_telling(x: np.ndarray) -> np.ndarray:
    """For each element, whether it has so many digits that another is unlikely to equal it by chance."""
    if not is_float(x.dtype):
        return sizes(x) >= 4096
    digits = np.frexp(sizes(x))[0] * 2.0 ** min(10, jnp.finfo(x.dtype).nmant // 2)
    return np.asarray(digits != np.round(digits))


def tells(x: np.ndarray) -> bool:
    """Likewise for a whole array, in which a pattern of plain elements will do."""
    return bool((x.size >= 8 and (x != x.flat[0]).any()) or is_telling(x).any())


class Rounding:
    """Measures rounding by computing each value a few more times, from operands that are moved at random.

    `coarsest` is the epsilon of the old version's narrowest float. A narrower one is a change.
    """

    def __init__(self, coarsest: float = _FLOAT32) -> None:
        self._rng, self._coarsest = np.random.default_rng(0), coarsest

    def epsilon(self, dtype: np.dtype) -> float:
        return min(epsilon_of(dtype), self._coarsest)

    def is_coarse(self, dtype: np.dtype) -> bool:
        """In 16 bits, a few last places are a few percent, and would hide an edit."""
        return self.epsilon(dtype) > _FLOAT32

    def tighten(self) -> None:
        """From here on, the rounding of 16 bits excuses nothing."""
        self._coarsest = _FLOAT32

    def shadows(self, run: Callable[[Arrays], Arrays], ins: Sequence[Value], rounds: bool) -> list[Arrays]:
        """For each result of `run`, its shadows. An operation that only picks elements adds no rounding."""
        if not (rounds or any(value.shadows for value in ins)):
            return []
        operands = [value.shadows or [value.x] * SHADOWS for value in ins]
        if rounds:
            operands = [[self._moved(x, self.epsilon(x.dtype) * x) for x in each] for each in operands]
        return list(zip(*(run([each[i] for each in operands]) for i in range(SHADOWS)), strict=True))

    def blurred(self, value: Value, steps: int, size: np.ndarray) -> Value:
        """With shadows for the rounding of so many steps, on numbers of this size."""
        if not is_float(value.x.dtype):
            return value
        spread = 2 * steps**0.5 * self.epsilon(value.x.dtype) * size
        shadows = [self._moved(value.x, spread) for _ in range(SHADOWS)]
        return dataclasses.replace(value, shadows=shadows, peak=max(value.peak, size.max(initial=0)))

    def _moved(self, x: np.ndarray, spread: np.ndarray) -> np.ndarray:
        if not is_float(x.dtype):
            return x
        moved = x + self._rng.uniform(-1.2, 1.2, x.shape) * spread
        return np.where(np.isfinite(moved), moved, x).astype(x.dtype)

    def tolerance(self, value: Value) -> np.ndarray:
        """How far each element may be from its counterpart."""
        size, dtype = sizes(value.x), value.x.dtype
        tolerance = _LAST_PLACES * self.epsilon(dtype) * size
        if value.shadows:
            spread = np.sqrt(sum(np.square(gaps(shadow, value.x)) for shadow in value.shadows) / SHADOWS)
            is_rounding = spread <= _CHAOS * max(value.peak, size.max(initial=0))
            tolerance = tolerance + _DEVIATIONS * np.where(is_rounding, spread, 0)
        return np.asarray(tolerance / 3 if self.is_coarse(dtype) else tolerance)

    def apart(self, value: Value, other: np.ndarray) -> np.ndarray:
        """Which elements of a result differ. A small one may hold the rounding of the array's usual size."""
        size, dtype = sizes(value.x), value.x.dtype
        usual = np.clip(np.median(size) if size.size else 0, size, 1e4 * size)
        spare = 0 if self.is_coarse(dtype) else _LAST_PLACES * self.epsilon(dtype) * usual
        return np.asarray(gaps(value.x, other.reshape(value.x.shape)) > self.tolerance(value) + spare)
