"""Warnings as the list `warnings` in `summary.json`."""

import contextlib

from jaxrl_sentinel.training.sinks.base import RunInfo, Sink
from jaxrl_sentinel.training.storage.run_folder import RunFolder


class SavedWarnings(Sink):
    def start(self, run: RunInfo) -> None:
        self._folder = RunFolder(run.run_dir)
        self._all = self._folder.read_summary().get("warnings", [])

    def warning(self, topic: str, message: str) -> None:
        if (entry := {"topic": topic, "message": message}) not in self._all:
            self._all.append(entry)
            with contextlib.suppress(OSError):  # the next checkpoint reports a full disk, in every process
                self._folder.add_to_summary({"warnings": self._all})
