"""Rows of metrics as `metrics.jsonl`."""

import json

from jaxrl_sentinel.training.sinks.base import Row, RunInfo, Sink
from jaxrl_sentinel.training.storage.durable import write_atomically
from jaxrl_sentinel.training.storage.run_folder import RunFolder


class JsonLines(Sink):
    def start(self, run: RunInfo) -> None:
        """Drops the rows after `run.env_steps`, which a killed run left. They are about to come again."""
        self._folder = RunFolder(run.run_dir)
        with self._folder.writing():
            write_atomically(
                self._folder.metrics, "".join(map(_line, self._folder.rows_up_to(run.env_steps)))
            )

    def write(self, env_steps: int, row: Row) -> None:
        with self._folder.writing(), self._folder.metrics.open("a") as file:
            file.write(_line(row))


def _line(row: Row) -> str:
    return json.dumps(row, allow_nan=False) + "\n"
