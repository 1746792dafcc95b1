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
    def __init__(self, folder: RunFolder, env_steps: int, writes: bool = True) -> None:
        """Continues from `env_steps`. Later rows, left by a killed run, are about to be written again."""
        from jaxrl_sentinel.training.events import Events  # slow to import

        self.rows = [row for row in read(folder) if env_steps and row["env_steps"] <= env_steps]
        self._folder, self._events = folder, None
        if writes:
            with folder.writing():
                write_atomically(folder.metrics, "".join(map(_line, self.rows)))
                self._events = Events(folder.tensorboard, first_step=env_steps + bool(env_steps))

    def write(self, row: Row) -> None:
        self.rows.append(row)
        if self._events is not None:
            with self._folder.writing(), self._folder.metrics.open("a") as file:
                file.write(_line(row))
                self._events.add(row["env_steps"], {name: row[name] for name in row if name != "env_steps"})

    def latest(self, name: str) -> Row:
        """The last row that has `name`."""
        return next((row for row in reversed(self.rows) if name in row), {})

    def close(self) -> None:
        if self._events is not None:
            with contextlib.suppress(OSError):  # the write that failed has been reported
                self._events.close()


def _line(row: Row) -> str:
    return json.dumps(row, allow_nan=False) + "\n"


def read(folder: RunFolder) -> list[Row]:
    rows = []
    for line in folder.metrics.read_bytes().splitlines() if folder.metrics.exists() else []:
        with contextlib.suppress(ValueError):  # a line torn by a kill
            rows.append(json.loads(line))
    return rows
