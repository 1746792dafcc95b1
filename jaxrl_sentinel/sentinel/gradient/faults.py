"""Looks for outputs and inputs for which JAX's derivative is not the slope, and narrows them to one each."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np

from jaxrl_sentinel.sentinel.gradient.derivatives import Derivative, Mode
from jaxrl_sentinel.sentinel.gradient.differences import Differences, Method, Slopes
from jaxrl_sentinel.sentinel.gradient.problem import random_factors

TOLERANCE = 1e-3
"""A derivative may be off by this share of the slope, as one from an iterative solver is."""
_MARGIN = 10  # times the doubt in the slope
_DIRECTIONS, _MOST_PROBES = 2, 16


@dataclasses.dataclass(frozen=True)
class Fault:
    """It shows in the weighted sum of the outputs, in this direction, at these steps."""

    kind: Literal["wrong", "kink"]
    mode: Mode
    method: Method
    direction: np.ndarray
    weights: np.ndarray
    slopes: Slopes  # of every output
    needs_a_cause: bool = False  # if no operation explains it, it was only rounding or fine detail

    @functools.cached_property
    def summed(self) -> Slopes:
        return self.slopes.weighted(self.weights)

    @functools.cached_property
    def derivative(self) -> float:
        return float(np.ravel(self.mode.along(self.direction, self.weights, self.slopes).value)[-1])

    @functools.cached_property
    def size(self) -> float:
        """How far apart the slopes, or the slope and the derivative, clearly are."""
        if self.kind == "kink":
            return float(self.summed.kink[0])
        miss = abs(self.derivative - self.summed.central[-1, 0])
        return miss if miss > _MARGIN / 2 * self.summed.doubt[-1, 0] else 0.0


class Probe:
    """The slopes of all outputs in one direction."""

    def __init__(self, differences: Differences, method: Method, direction: np.ndarray) -> None:
        problem, self.method, self.direction = differences.problem, method, direction
        self.slopes = slopes = differences.slopes(method, direction, differences.steps(method))
        self.tolerance = max(TOLERANCE * (10 if problem.rounds_on_the_way else 1), 2 * problem.epsilon)
        best = slopes.doubt.argmin(0)[None]
        doubt, self._slope = (np.take_along_axis(x, best, 0)[0] for x in (slopes.doubt, slopes.central[1:]))
        self.counts = np.isfinite(slopes.rounding)
        self.value = problem.outputs.typical(slopes.rounding / differences.epsilon, self.counts)
        self._floor = problem.epsilon * self.value
        scale = problem.outputs.typical(self._slope, doubt < 0.01 * np.abs(self._slope))
        self._allowed = self.tolerance * scale + self._floor
        self.is_smooth = self.counts & (doubt <= self._allowed)
        self.is_kinked = ~self.is_smooth & (slopes.kink > self._allowed)
        # Each leaf gets the same say, however large its slopes are.
        sizes = np.where(self._allowed > 0, self._allowed, self._allowed.max() or 1) / self.tolerance
        factors = random_factors(np.random.default_rng(1), len(sizes))
        self.weights = np.where(self.is_smooth, factors / sizes, 0)

    @property
    def is_unclear(self) -> np.ndarray:
        """The outputs whose slopes depend on the step, other than those that are nothing but rounding."""
        is_noise = self.value < 1e-9 * np.abs(self.direction).max()
        return self.counts & ~(self.is_smooth | self.is_kinked | is_noise)

    def derivative(self, mode: Mode) -> Derivative:
        return mode.along(self.direction, self.weights, self.slopes)

    def wrong(self, mode: Mode, tolerance: float) -> Fault | None:
        """The largest step that gives a clear answer decides."""
        derivative, summed = self.derivative(mode), self.slopes.weighted(self.weights)
        used = self.is_smooth
        size = max(derivative.size, float(np.linalg.norm(self.weights[used] * self._slope[used])))
        floor = self.weights[used] * (self._floor[used] + 1e-13 * np.abs(self.direction).max())
        allowed, doubt = tolerance * size + np.linalg.norm(floor), summed.doubt[:, 0]
        miss = np.abs(derivative.value - summed.central[:, 0])[1:]
        agrees, differs = miss + doubt <= allowed, miss > _MARGIN * doubt + allowed
        clear = int(np.argmax(agrees | differs))
        if not differs[clear]:
            return None
        slopes = _rows(self.slopes, slice(clear, clear + 2))
        return Fault("wrong", mode, self.method, self.direction, self.weights, slopes, bool(agrees.any()))

    def kink(self, mode: Mode) -> Fault | None:
        if not self.is_kinked.any():
            return None
        sharpness = self.slopes.kink / (self._allowed + 1e-6 * self.slopes.kink.max())
        weights = np.zeros_like(self.weights)
        weights[np.argmax(np.where(self.is_kinked, sharpness, 0))] = 1
        slopes = _rows(self.slopes, slice(-3, None))
        return Fault("kink", mode, self.method, self.direction, weights, slopes, needs_a_cause=True)


class Search:
    """Probes in a few random directions. Their number does not depend on the size of the inputs."""

    def __init__(self, differences: Differences, method: Method) -> None:
        self._differences, self.method, rng = differences, method, np.random.default_rng(0)
        directions = [differences.problem.direction(rng) for _ in range(_DIRECTIONS)]
        self.probes = [Probe(differences, method, direction) for direction in directions]

    def wrong(self, mode: Mode) -> Fault | None:
        """A leaf's fault can hide behind another's larger slope or kink, so any sign of one splits them."""
        leaves = list(self._differences.problem.inputs.leaves())
        queue, made = collections.deque((probe, leaves) for probe in self.probes), 0
        while queue:
            probe, leaves = queue.popleft()
            fault = probe.wrong(mode, probe.tolerance)
            if fault:
                return fault
            has_signs = probe.is_kinked.any() or probe.wrong(mode, probe.tolerance**2)
            if has_signs and len(leaves) > 1 and made < _MOST_PROBES and probe not in self.probes[1:]:
                for half in (leaves[: len(leaves) // 2], leaves[len(leaves) // 2 :]):
                    direction = _only(probe.direction, np.arange(half[0].start, half[-1].stop))
                    queue.append((Probe(self._differences, self.method, direction), half))
                    made += 1
        return None

    def kinks(self, mode: Mode) -> Iterator[Fault]:
        return filter(None, (probe.kink(mode) for probe in self.probes))


def narrowed(fault: Fault, differences: Differences) -> Fault:
    """The fault in one output element and one input element, or in as few as still show it."""

    def weighted(fault: Fault, weights: np.ndarray) -> Fault:
        return dataclasses.replace(fault, weights=weights)

    def directed(fault: Fault, direction: np.ndarray) -> Fault:
        slopes = differences.slopes(fault.method, direction, fault.slopes.steps)
        return dataclasses.replace(fault, direction=direction, slopes=slopes)

    fault = _halved(fault, fault.weights, weighted)
    return _halved(fault, fault.direction, directed)


def _halved(fault: Fault, vector: np.ndarray, change: Callable[[Fault, np.ndarray], Fault]) -> Fault:
    positions = np.flatnonzero(vector)
    while len(positions) > 1:
        best, kept = None, positions
        for half in np.array_split(positions, 2):
            trial = change(fault, _only(vector, half))
            if trial.size > (best.size if best else fault.size / 4):
                best, kept = trial, half
            if best and best.size > fault.size / 2:
                break
        if best is None:
            break
        fault, positions = best, kept
    return fault


def _only(vector: np.ndarray, positions: np.ndarray) -> np.ndarray:
    kept = np.zeros_like(vector)
    kept[positions] = vector[positions]
    return kept


def _rows(slopes: Slopes, rows: slice) -> Slopes:
    frozen = None if slopes.frozen is None else slopes.frozen[rows]
    return Slopes(slopes.steps[rows], slopes.left[rows], slopes.right[rows], slopes.rounding, frozen)
