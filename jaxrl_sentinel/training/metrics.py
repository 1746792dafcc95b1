"""Turns updates into rows of metrics."""

import math
import time

import numpy as np

from jaxrl_sentinel.algorithms import registry
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.state import Counters, Update
from jaxrl_sentinel.training.sinks.base import Row

_TOLERATED = [kind for algorithm in registry.shipped().values() for kind in algorithm.tolerates]
SET_ASIDE = ("quarantined", "skipped", *_TOLERATED)
"""The counts of non-finite episodes, of such updates, and of what else an algorithm leaves out."""


def counted(counters: Counters) -> Row:
    usual = {name: getattr(counters, name) for name in ("env_steps", "updates", "quarantined", "skipped")}
    return {name: int(count) for name, count in (usual | counters.left_out).items()}


class Meter:
    """Accumulates the updates between two rows. Its clock runs only while training does."""

    def __init__(self, algorithm: Algorithm, walltime: float) -> None:
        self._steps_per_update, self._walltime = algorithm.steps_per_update, walltime
        self._names = algorithm.envs.env.metric_names if algorithm.envs else ()
        self._latest: Row
        self._own: np.ndarray
        self._clear()
        self.start_clock()

    def start_clock(self) -> None:
        self._since = time.perf_counter()

    def add(self, update: Update) -> None:
        self._seconds += time.perf_counter() - self._since
        self.start_clock()
        self._updates += 1
        self._episodes += int(update.tally.finished)
        self._reward += float(update.tally.total_reward)
        self._length += float(update.tally.total_length)
        if update.tally.metrics is not None:
            self._own += update.tally.metrics
        if update.applied:
            scalars = {name: x for name, x in update.signs.items() if getattr(x, "shape", None) == ()}
            self._latest = {f"training/{name}": float(x) for name, x in (update.metrics | scalars).items()}

    def take(self) -> Row:
        self._walltime += self._seconds
        row = self._latest | {"training/walltime": self._walltime}
        if self._updates:
            row["training/sps"] = self._updates * self._steps_per_update / self._seconds
        for name, total, count in zip(self._names, *self._own.tolist(), strict=True):
            if count and name != "reward":
                row[f"episode/{name}"] = total / count
        if self._episodes:
            row["training/finished_episodes"] = self._episodes
            row["episode/sum_reward"] = self._reward / self._episodes
            row["episode/length"] = self._length / self._episodes
        self._clear()
        return {name: value for name, value in row.items() if math.isfinite(value)}

    def _clear(self) -> None:
        self._updates = self._episodes = 0
        self._seconds = self._reward = self._length = 0.0
        self._latest, self._own = {}, np.zeros((2, len(self._names)))


class History:
    """The rows of a run so far, including those from before it was resumed."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def latest(self, name: str) -> Row:
        """The last row that has `name`."""
        return next((row for row in reversed(self.rows) if name in row), {})
