"""JAX's derivative of the function: traced as the user would trace it, and then run in float64."""

import abc
import functools
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.typing import ArrayLike

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.sentinel.gradient.differences import Slopes
from jaxrl_sentinel.sentinel.gradient.problem import Problem
from jaxrl_sentinel.sentinel.replay import precision
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.build import Builder
from jaxrl_sentinel.sentinel.replay.context import report_progress
from jaxrl_sentinel.sentinel.replay.devices import to_host

Name = Literal["reverse", "forward", "stepwise"]


_Function = Callable[[list[jax.Array]], list[jax.Array]]


class Derivative(NamedTuple):
    """Of a weighted sum of the outputs, in one direction."""

    value: np.ndarray  # one number, or one for each step of the differences
    size: float  # what it would typically be, if its terms did not happen to cancel


class Mode(abc.ABC):
    name: ClassVar[Name]

    @abc.abstractmethod
    def along(self, direction: np.ndarray, weights: np.ndarray, slopes: Slopes) -> Derivative: ...


class Traced(Mode):
    """One of JAX's own modes. Making it raises if JAX cannot differentiate the function in this mode."""

    def __init__(self, problem: Problem) -> None:
        report_progress(f"tracing the {self.name}-mode derivative")
        self._problem, self._last = problem, (np.zeros(0), np.zeros(0))
        self.closed = jax.make_jaxpr(self._function)(list(problem.given.values()), self._seed_shapes())
        if jaxprs.needs_transposing(self.closed):
            raise TypeError("A custom_vjp has no forward mode.")
        self.narrow = jax.jit(jaxpr_as_fun(self.closed))

    @abc.abstractmethod
    def _seed_shapes(self) -> list[jax.ShapeDtypeStruct]: ...

    @abc.abstractmethod
    def _differentiate(
        self, function: _Function, varied: list[jax.Array], seeds: list[jax.Array]
    ) -> list[jax.Array]: ...

    @abc.abstractmethod
    def seeds(self, direction: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
        """What `closed` takes after the function's own arguments."""

    def _function(self, ins: list[jax.Array], seeds: list[jax.Array]) -> list[jax.Array]:
        def function(varied: list[jax.Array]) -> list[jax.Array]:
            return list(jaxpr_as_fun(self._problem.closed)(*self._problem.with_varied(ins, varied)))

        return self._differentiate(function, [ins[i] for i in self._problem.varied], seeds)

    def narrow_arguments(self, seeds: list[np.ndarray]) -> list[ArrayLike]:
        """For `narrow`, which is the derivative in its own dtypes."""
        given = self._problem.given.values()
        return [*given, *map(np.asarray, seeds, [aval.dtype for aval in self.closed.in_avals[len(given) :]])]

    def _run(self, seeds: list[np.ndarray]) -> list[np.ndarray]:
        """Float64 can land exactly on a singular point that the function's own rounding keeps it from."""
        wide = self._wide([*self._problem.ins, *seeds])
        if all(np.isfinite(x).all() for x in wide):
            return list(wide)
        narrow = map(to_host, self.narrow(*self.narrow_arguments(seeds)))
        return [np.where(np.isfinite(x), x, y) for x, y in zip(wide, narrow, strict=True)]

    @functools.cached_property
    def _wide(self) -> Callable[[Arrays], Arrays]:
        program = Builder.build(self.closed)
        report_progress(f"compiling {program.size:,} operations")
        return precision.compiled(lambda ins: precision.stage_wide(program, ins))


class Reverse(Traced):
    name = "reverse"

    def along(self, direction: np.ndarray, weights: np.ndarray, slopes: Slopes) -> Derivative:
        if weights is not self._last[0]:
            cotangents = self._run(self.seeds(direction, weights))
            self._last = weights, self._problem.inputs.pack([np.conj(x) for x in cotangents])
        gradient, point = self._last[1], self._problem.point
        terms = np.where(direction != 0, gradient * direction, 0)
        # A leaf whose gradient should be zero is held to the rounding of the others'.
        others = np.nan_to_num(gradient * point, nan=0, posinf=0, neginf=0)
        return Derivative(terms.sum(), float(np.linalg.norm(terms) + 1e-3 * np.linalg.norm(others)))

    def seeds(self, direction: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
        return [np.conj(x) for x in self._problem.outputs.unpack(weights)]

    def _seed_shapes(self) -> list[jax.ShapeDtypeStruct]:
        return jaxprs.shapes(jaxprs.split(self._problem.closed)[0].outvars)

    def _differentiate(
        self, function: _Function, varied: list[jax.Array], seeds: list[jax.Array]
    ) -> list[jax.Array]:
        outs, pull_back = jax.vjp(function, varied)
        return pull_back(list(map(_placed_like, outs, seeds)))[0]


class Forward(Traced):
    name = "forward"

    def along(self, direction: np.ndarray, weights: np.ndarray, slopes: Slopes) -> Derivative:
        if direction is not self._last[0]:
            tangents = self._run(self.seeds(direction, weights))
            self._last = direction, self._problem.outputs.pack(tangents)
        terms = np.where(weights != 0, weights * self._last[1], 0)
        return Derivative(terms.sum(), float(np.linalg.norm(terms)))

    def seeds(self, direction: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
        return self._problem.inputs.unpack(direction)

    def _seed_shapes(self) -> list[jax.ShapeDtypeStruct]:
        variables = jaxprs.split(self._problem.closed)[0].invars
        return jaxprs.shapes([variables[i] for i in self._problem.varied])

    def _differentiate(
        self, function: _Function, varied: list[jax.Array], seeds: list[jax.Array]
    ) -> list[jax.Array]:
        return jax.jvp(function, [varied], [list(map(_placed_like, varied, seeds))])[1]


class Stepwise(Mode):
    """Takes the derivative from the frozen runs that step-by-step differences make beside their own."""

    name = "stepwise"

    def along(self, direction: np.ndarray, weights: np.ndarray, slopes: Slopes) -> Derivative:
        assert slopes.frozen is not None
        terms = np.where(weights != 0, weights * slopes.frozen, 0)
        return Derivative(terms.sum(1), float(np.linalg.norm(terms[-1])))


def _placed_like(x: jax.Array, seed: jax.Array) -> jax.Array:
    """The seed with the sharding of `x`, which is part of its type."""
    return jnp.zeros_like(x) + seed
