"""One-sided slopes at several step sizes, and what they show when they are read together."""

import dataclasses
import functools

import numpy as np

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
        """For each output, the size of a gap that stays as the step shrinks, or grows as a jump's does."""
        gaps = (self.right - self.left)[-3:]
        ratios = gaps[1:] / gaps[:-1]
        stays = ((ratios > 0.7) & (ratios < 1.4)).all(0)
        jumps = (np.abs(ratios / RATIO - 1) < 0.01).all(0)
        is_clear = np.abs(gaps[-1]) > 1e3 * self.rounding / self.steps[-1]
        return np.where((stays | jumps) & is_clear, np.abs(gaps[-1]), 0)

    def weighted(self, weights: np.ndarray) -> "Slopes":
        """Those of one output, which is the weighted sum of these."""
        used = np.flatnonzero(weights)
        left, right = (side[:, used] @ weights[used, None] for side in (self.left, self.right))
        return Slopes(
            self.steps, left, right, np.array([np.linalg.norm(self.rounding[used] * weights[used])])
        )
