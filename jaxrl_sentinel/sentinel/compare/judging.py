"""Decides whether two runs' outputs differ by more than their own precision explains."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.compare.sides import Sides
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, magnitude
from jaxrl_sentinel.sentinel.replay.precision import widen

# An output may lose this share of its digits, which for float32 is an error of 1e-4.
_SPARE = 0.42
# An error is inherent if it is within this factor of what the arguments' own rounding does.
_INHERENT = 30


@dataclasses.dataclass(frozen=True)
class Difference:
    output: int
    index: tuple[int, ...]
    value: np.generic
    reference: np.generic
    error: float  # relative to the output's size. It is infinite if one side is not finite, or is no float
    is_inherent: bool

    @property
    def distance(self) -> float:
        return float(errors(self.value, self.reference))

    @property
    def digits(self) -> tuple[float, float] | None:
        """How many decimal digits are lost, and how many the output's dtype has."""
        if not is_float(self.value.dtype):
            return None
        epsilon = float(jnp.finfo(self.value.dtype).eps)
        return math.log10(min(self.error, 1) / epsilon), -math.log10(epsilon)


def errors(values: Any, reference: Any) -> np.ndarray:
    """Equal infinities agree, and so do NaNs."""
    same = (values == reference) | ((values != values) & (reference != reference))
    if not is_float(values.dtype):
        return np.where(same, 0, np.inf)
    apart = np.abs(widen(values) - widen(reference))
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, apart))


class Judge:
    def __init__(self, sides: Sides) -> None:
        self._sides = sides
        self._own, self._reference = sides.run()

    def worst(self) -> Difference | None:
        """A float output tells more than an index that was computed from it."""
        found = filter(None, map(self._difference, range(len(self._own))))
        return max(found, key=lambda each: (is_float(each.value.dtype), each.error), default=None)

    @functools.cached_property
    def _swings(self) -> Arrays:
        """How far each element of the exact output moves when the arguments move by their last place."""
        centre, *nudged = map(self._sides.wide, [self._sides.ins, *self._sides.nudged(0.75)])
        swings = [np.max([errors(outs[i], x) for outs in nudged], axis=0) for i, x in enumerate(centre)]
        return [np.where(np.isfinite(x), x, 0) for x in swings]

    def _difference(self, output: int) -> Difference | None:
        values, reference = self._own[output], self._reference[output]
        error, sizes = errors(values, reference), np.abs(widen(reference).astype(complex))
        if not is_float(values.dtype):
            return self._at(output, error, False) if error.any() else None
        epsilon = float(jnp.finfo(values.dtype).eps)
        tolerance, sizes = epsilon ** (1 - _SPARE), np.where(np.isfinite(sizes), sizes, 0)
        if (error <= tolerance * sizes).all():
            return None
        # An element is measured against the largest in its array, other than constants such as a mask's.
        swings = self._swings[output]
        scale = magnitude(sizes[swings > 1e-3 * epsilon * sizes]) or magnitude(sizes)
        relative = np.where(error > 0, error / np.maximum(sizes, scale), 0)
        is_inherent = error.max() <= _INHERENT * swings.max()
        if relative.max() <= (math.sqrt(tolerance) if is_inherent else tolerance):
            return None
        # An output that should be zero has no digits to lose.
        is_zero = scale <= _INHERENT * swings.max() and error.max() <= _INHERENT * epsilon * self._largest
        return None if is_zero else self._at(output, relative, bool(is_inherent))

    @functools.cached_property
    def _largest(self) -> float:
        return max(magnitude(x) for x in [*self._sides.ins, *self._reference] if is_float(x.dtype))

    def _at(self, output: int, relative: np.ndarray, is_inherent: bool) -> Difference:
        index = tuple(map(int, np.unravel_index(relative.argmax(), relative.shape)))
        values = self._own[output][index], self._reference[output][index]
        return Difference(output, index, *values, float(relative[index]), is_inherent)
