"""What a Python caller hears of a run. The command line has a display in its place."""

import itertools
import sys
import warnings
from collections.abc import Callable
from traceback import walk_stack
from typing import Any

from jaxrl_sentinel.training.sinks.base import Row, RunInfo, Sink

ProgressFn = Callable[[int, Row], Any]


class Caller(Sink):
    """As in Brax, `progress_fn` hears only of evaluations, and an error in it ends the run."""

    def __init__(self, progress_fn: ProgressFn | None = None) -> None:
        self._progress_fn = progress_fn

    def start(self, run: RunInfo) -> None:
        for note in run.notes:
            print(f"jaxrl-sentinel: {note}", file=sys.stderr)

    def write(self, env_steps: int, row: Row) -> None:
        if self._progress_fn is not None and "eval/episodes" in row:
            self._progress_fn(env_steps, row)

    def warning(self, topic: str, message: str) -> None:
        """It points at the caller's own line, which is the first frame outside the package."""
        ours = (
            frame.f_globals.get("__name__", "").startswith("jaxrl_sentinel.")
            for frame, _ in walk_stack(sys._getframe())
        )
        warnings.warn(message, stacklevel=1 + sum(itertools.takewhile(bool, ours)))
