"""Turns updates into rows of metrics, and writes those to `metrics.jsonl` and TensorBoard."""

import contextlib
import json
import math
import time
from typing import Any

from jaxrl_sentinel.algorithms.state import Counters, Update
from jaxrl_sentinel.training.run_folder import RunFolder, write_atomically

Row = dict[str, Any]
"""Numbers by name. One that does not exist, or is not finite, has no entry."""

SET_ASIDE = ("quarantined", "skipped", "dropped")
"""The counts of non-finite episodes, updates and gradients."""


def counted(counters: Counters) -> Row:
    names = ("env_steps", "updates", *SET_ASIDE)
    return {name: int(count) for name in names if (count := getattr(counters, name)) is not None}


class Meter:
    """Accumulates the updates between two rows. Its clock runs only while training does."""

    def __init__(self, steps_per_update: int, walltime: float) -> None:
        self._steps_per_update, self._walltime = steps_per_update, walltime
        self._latest: Row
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
        if update.applied:
            self._latest = {f"training/{name}": float(value) for name, value in update.metrics.items()}

    def take(self) -> Row:
        self._walltime += self._seconds
        row = self._latest | {"training/walltime": self._walltime}
        if self._updates:
            row["training/sps"] = self._updates * self._steps_per_update / self._seconds
        if self._episodes:
            row["episode/sum_reward"] = self._reward / self._episodes
            row["episode/length"] = self._length / self._episodes
        self._clear()
        return {name: value for name, value in row.items() if math.isfinite(value)}

    def _clear(self) -> None:
        self._updates = self._episodes = 0
        self._seconds = self._reward = self._length = 0.0
        self._latest = {}


class MetricsLog:
    def __init__(self, folder: RunFolder, env_steps: int) -> None:
        """Continues from `env_steps`. Later rows, left by a killed run, are about to be written again."""
        from tensorboardX import SummaryWriter  # slow to import

        self.rows = [row for row in _read(folder) if env_steps and row["env_steps"] <= env_steps]
        write_atomically(folder.metrics, "".join(map(_line, self.rows)))
        self._file = folder.metrics.open("a", buffering=1)
        # An absolute path, because tensorboardX reads "name:" at the start of one as a cloud scheme.
        purge = env_steps + bool(env_steps) if folder.tensorboard.exists() else None
        self._board = SummaryWriter(str(folder.tensorboard.resolve()), purge_step=purge, flush_secs=10)

    def write(self, row: Row) -> None:
        self.rows.append(row)
        self._file.write(_line(row))
        for name, value in row.items():
            if name != "env_steps":
                self._board.add_scalar(name, value, row["env_steps"])

    def latest(self, name: str) -> Row:
        """The last row that has `name`."""
        return next((row for row in reversed(self.rows) if name in row), {})

    def close(self) -> None:
        self._file.close()
        self._board.close()


def _line(row: Row) -> str:
    return json.dumps(row, allow_nan=False) + "\n"


def _read(folder: RunFolder) -> list[Row]:
    rows = []
    for line in folder.metrics.read_bytes().splitlines() if folder.metrics.exists() else []:
        with contextlib.suppress(ValueError):  # a line torn by a kill
            rows.append(json.loads(line))
    return rows
