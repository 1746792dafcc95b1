"""Runs a call in two ways, and decides whether the outputs differ by more than their precision explains."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxrl_sentinel.leaves import holds_floats, is_array, is_float
from jaxrl_sentinel.sentinel.replay import devices, precision
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, magnitude
from jaxrl_sentinel.sentinel.replay.build import Builder, host_inputs
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import report_progress
from jaxrl_sentinel.sentinel.replay.precision import widen
from jaxrl_sentinel.sentinel.replay.staging import Bind, bind_op, stage

Against: TypeAlias = Literal["float64", "eager", "highest"] | jax.Device  # type: ignore[valid-type, unused-ignore]
NAMES = ("float64", "eager", "highest")
_NUDGES = 3


class Sides:
    def __init__(self, call: Call, against: Against) -> None:
        report_progress("tracing the function")
        self.against = against
        self._call = dataclasses.replace(call, is_output=lambda x: is_array(x) or holds_floats(x))
        self._closed, self._given, self.paths = self._call.trace_with_variables()
        if not self.paths:
            raise TypeError("compare needs a function that returns arrays, and this one returns none.")
        self.program = Builder.build(self._closed)
        self.ins = host_inputs(self.program, self._given)

    def run(self) -> tuple[Arrays, Arrays]:
        """The function's outputs, and the reference's."""
        report_progress("running the function")
        if self.against == "float64":
            return self._as_given(), self.wide(self.ins)
        if self.against == "eager":
            compiled = jax.jit(jaxpr_as_fun(self._closed))(*self._given.values())
            with jax.disable_jit():
                return list(map(devices.to_host, compiled)), self._as_given()
        if self.against == "highest":
            return self._staged(bind_op), self._staged(precision.bind_highest)
        own = self._staged(bind_op)
        with jax.default_device(self.against):
            return own, self._staged(bind_op)

    @functools.cached_property
    def wide(self) -> Callable[[Arrays], Arrays]:
        return precision.compiled(lambda ins: precision.stage_wide(self.program, ins))

    def nudged(self, places: float) -> list[Arrays]:
        """A few copies of the arguments, with each float but zero moved by about so many last places."""
        rng = np.random.default_rng(0)

        def nudge(x: np.ndarray) -> np.ndarray:
            if not is_float(x.dtype):
                return x
            share = min(places * float(jnp.finfo(x.dtype).eps), 0.01)
            return np.asarray(precision.widen(x) * (1 + share * rng.choice([-1, 1], x.shape)), x.dtype)

        return [list(map(nudge, self.ins)) for _ in range(_NUDGES)]

    def _as_given(self) -> Arrays:
        outs = map(devices.to_host, self._call.run().values())
        return [np.asarray(x, var.dtype) for x, var in zip(outs, self.program.outs, strict=True)]

    def _staged(self, bind: Bind) -> Arrays:
        return list(map(np.asarray, jax.jit(lambda ins: stage(self.program, ins, bind))(self.ins)))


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
