"""Runs a call in the two ways that are compared."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxrl_sentinel.leaves import holds_floats, is_array, is_float
from jaxrl_sentinel.sentinel.replay import devices, precision
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.build import Builder, host_inputs
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.progress import report_progress
from jaxrl_sentinel.sentinel.replay.staging import Bind, bind_op, stage

Against: TypeAlias = Literal["float64", "eager", "highest"] | jax.Device  # type: ignore[valid-type, unused-ignore]
_NAMES = ("float64", "eager", "highest")
_NUDGES = 3


class Sides:
    def __init__(self, call: Call, against: Any) -> None:
        if not isinstance(against, jax.Device) and not (isinstance(against, str) and against in _NAMES):
            raise ValueError(
                f'against must be "float64", "eager", "highest" or a jax.Device, not {against!r}.'
            )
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
