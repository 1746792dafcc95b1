"""Runs the function in float64 at the point and on both sides of it, with `stop_gradient` held constant.

That gives one-sided slopes at several step sizes, which are read together.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.gradient import program
from jaxrl_sentinel.sentinel.gradient.frozen import LANES, Lanes, Suspects, at_the_point
from jaxrl_sentinel.sentinel.gradient.problem import Problem
from jaxrl_sentinel.sentinel.replay import precision
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.context import report_progress
from jaxrl_sentinel.sentinel.replay.program import Op
from jaxrl_sentinel.sentinel.replay.staging import Values
from jaxrl_sentinel.sentinel.replay.swaps import Choice, Focus, Swapper

RATIO = 8
STEPS = 2.0**-11 / RATIO ** np.arange(5)
"""From 5e-4, which steps over a guard around zero, to 1e-7, which rarely meets a kink that is only nearby."""
FINE_STEPS = STEPS / RATIO**3
"""For a chaotic loop, every step of which adds to the curvature."""
COARSE_STEPS = RATIO**2 * STEPS[:4]
"""For a function that rounds to float32 somewhere."""


@dataclasses.dataclass(frozen=True)
class Slopes:
    """In one direction. There is a row for each step, largest first, and a column for each output."""

    steps: np.ndarray
    left: np.ndarray
    right: np.ndarray
    rounding: np.ndarray  # of each output's value
    frozen: np.ndarray | None = None  # the central slope with every suspect frozen

    @functools.cached_property
    def central(self) -> np.ndarray:
        return (self.left + self.right) / 2

    @functools.cached_property
    def gap(self) -> np.ndarray:
        """For each step but the first: what is left of `right - left` once curvature is taken out."""
        gap = self.right - self.left
        return (RATIO * gap[1:] - gap[:-1]) / (RATIO - 1)

    @functools.cached_property
    def doubt(self) -> np.ndarray:
        """For each step but the first: how far its central slope may be from the true one."""
        doubt = (
            np.abs(np.diff(self.central, axis=0)) + np.abs(self.gap) + self.rounding / self.steps[1:, None]
        )
        return np.where(np.isnan(doubt), np.inf, doubt)

    @functools.cached_property
    def kink(self) -> np.ndarray:
        """For each output, the size of a gap that stays as the step shrinks, or of a jump's slope."""
        gaps = (self.right - self.left)[-3:]
        ratios = gaps[1:] / gaps[:-1]
        stays = ((ratios > 0.7) & (ratios < 1.4)).all(0)
        return np.maximum(np.where(stays, self._if_clear(gaps[-1]), 0), self.jump)

    @functools.cached_property
    def jump(self) -> np.ndarray:
        """For each output, the size of a slope that grows as the step shrinks, because the value jumps.

        It shows in the gap, unless the point's value lies halfway, as that of `sign` does.
        """
        sizes = []
        for slopes in ((self.right - self.left)[-3:], self.central[-3:]):
            grows = (np.abs(slopes[1:] / slopes[:-1] / RATIO - 1) < 0.01).all(0)
            sizes.append(np.where(grows, self._if_clear(slopes[-1]), 0))
        return np.maximum(*sizes)

    def _if_clear(self, slope: np.ndarray) -> np.ndarray:
        return np.where(np.abs(slope) > 1e3 * self.rounding / self.steps[-1], np.abs(slope), 0)

    def weighted(self, weights: np.ndarray) -> "Slopes":
        """Those of one output, which is the weighted sum of these."""
        used = np.flatnonzero(weights)
        left, right = (side[:, used] @ weights[used, None] for side in (self.left, self.right))
        return Slopes(
            self.steps, left, right, np.array([np.linalg.norm(self.rounding[used] * weights[used])])
        )


# Each lane's offset, in steps. The last two are frozen, and only step-by-step differences have them.
_OFFSETS, _FREE = np.array([0.0, -1.0, 1.0, -1.0, 1.0]), 3
# Step by step, a loop's carry may stray this many times the step from the point's, in proportion to its size.
_STRAY = 30.0


class Method(NamedTuple):
    """How the differences are taken."""

    unsure_stops: bool = False  # a `stop_gradient` in or before a custom rule counts too
    stepwise: bool = False  # after each step of a loop, differences that have grown are scaled back


class Differences:
    """With a `plan`, suspects are frozen as its setting says."""

    def __init__(
        self, problem: Problem, suspects: Suspects | None = None, plan: Choice | Focus | None = None
    ) -> None:
        self.problem, self.suspects, self.plan = problem, suspects, plan or Choice(())
        self.epsilon = float(np.finfo(np.float32 if problem.rounds_on_the_way else np.float64).eps)
        self._compiled = functools.cache(self._compile)

    def steps(self, method: Method) -> np.ndarray:
        return COARSE_STEPS if self.problem.rounds_on_the_way else FINE_STEPS if method.stepwise else STEPS

    def slopes(
        self, method: Method, direction: np.ndarray, steps: np.ndarray, setting: np.ndarray | None = None
    ) -> Slopes:
        runs = np.stack([self.run(method, direction, step, setting)[0] for step in steps], axis=1)
        centre, sides = runs[0, 0], (runs[1:] - runs[0]) / steps[:, None]
        frozen = (sides[3] - sides[2]) / 2 if method.stepwise else None
        return Slopes(steps, -sides[0], sides[1], self.epsilon * np.abs(centre), frozen)

    def run(
        self, method: Method, direction: np.ndarray, step: float, setting: np.ndarray | None
    ) -> tuple[np.ndarray, PyTree]:
        """A row of outputs for each lane, and the notes that were kept on the way."""
        moves, compiled = self.problem.inputs.unpack(direction), self._compiled(method.stepwise)
        outs, notes = compiled(self.problem.ins, moves, step, method.unsure_stops, setting)
        lanes = [self.problem.outputs.pack([out[lane] for out in outs]) for lane in range(len(outs[0]))]
        return np.stack(lanes), notes

    def _compile(self, stepwise: bool) -> Callable[..., tuple[Arrays, PyTree]]:
        problem, whole = self.problem, (self.suspects or self.problem).program

        def function(
            ins: Values, moves: Values, step: jax.Array, unsure_stops: jax.Array, setting: jax.Array
        ) -> tuple[Values, PyTree]:
            def lane(offset: ArrayLike) -> tuple[Values, PyTree]:
                given = self.plan, setting, self.suspects, dict.fromkeys(problem.unsure_stops, unsure_stops)
                lanes = _RescaledLanes(step, _largest(moves), *given) if stepwise else _Lanes(*given)
                moved = [ins[i] + offset * step * x for i, x in zip(problem.varied, moves, strict=True)]
                outs = precision.stage_wide(whole, problem.with_varied(ins, moved), lanes.bind, lanes)
                return outs, jax.tree.map(at_the_point, lanes.notes)

            offsets = _OFFSETS if stepwise else _OFFSETS[:_FREE]
            return jax.vmap(lane, out_axes=(0, None), axis_name=LANES)(offsets)

        report_progress(f"compiling {whole.size:,} operations")
        return precision.compiled(function)


class _Lanes(Swapper, Lanes):
    """`stops` has a flag for each `stop_gradient` that may not count."""

    def __init__(
        self, plan: Choice | Focus, setting: jax.Array, suspects: Suspects | None, stops: dict[Op, jax.Array]
    ) -> None:
        super().__init__(plan, setting, self.usual, self.frozen)
        self._suspects, self._stops = suspects, stops

    def free(self, op: Op, ins: Values) -> Values:
        if isinstance(op, program.Rule):
            return precision.stage_wide(op.primal, ins, self.free, Lanes())
        if op.name == program.STOP:
            return [jnp.where(self._stops.get(op, True), at_the_point(ins[0]), ins[0])]
        return precision.bind_wide(op, ins)

    def usual(self, op: Op, ins: Values) -> Values:
        return self.free(op, ins)

    def frozen(self, op: Op, ins: Values) -> Values:
        assert self._suspects is not None
        return self._suspects.frozen(op, ins, self.free)


class _RescaledLanes(_Lanes):
    """Keeps a chaotic loop's lanes close together, as in Benettin's method, and notes how fast they part."""

    def __init__(self, step: jax.Array, size: jax.Array, *given: Any) -> None:
        super().__init__(*given)
        self._step, self._size, self._ops = step, size, set(self._suspects.ops if self._suspects else ())
        self.notes |= {"log_growth": jnp.float64(0), "steps": jnp.int64(0)}

    def usual(self, op: Op, ins: Values) -> Values:
        if op not in self._ops:
            return self.free(op, ins)
        pairs = zip(self.free(op, ins), self.frozen(op, ins), strict=True)
        return [jnp.where(lax.axis_index(LANES) < _FREE, free, frozen) for free, frozen in pairs]

    def carried(self, carry: Values) -> Values:
        point = {i: at_the_point(x) for i, x in enumerate(carry) if is_float(x.dtype)}
        size = _largest([self._size, *point.values()])
        strayed = lax.all_gather(_largest([carry[i] - x for i, x in point.items()]), LANES).max()
        growth = jnp.maximum(strayed / (_STRAY * self._step * size), 1)
        self.notes = self.notes | {
            "log_growth": self.notes["log_growth"] + jnp.log(growth),
            "steps": self.notes["steps"] + (len(self.steps) == 1),
        }
        near = {
            i: jnp.where(jnp.isfinite(x), x + (carry[i] - x) / growth, carry[i]) for i, x in point.items()
        }
        return [near.get(i, x) for i, x in enumerate(carry)]


def _largest(arrays: Values) -> jax.Array:
    sizes = [jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max(initial=0) for x in arrays]
    return jnp.array(sizes).max(initial=0)
