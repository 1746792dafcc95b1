"""How training tells its caller what is happening."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

ProgressFn = Callable[[int, dict[str, Any]], Any]


class Observer:
    """Silent but for warnings. The command line overrides every method."""

    def __init__(self, progress_fn: ProgressFn | None = None) -> None:
        self._progress_fn = progress_fn

    def started(self, description: str, run_dir: Path, env_steps: int, total_steps: int) -> None:
        """The run folder exists, and compiling comes next."""

    def phase(self, name: str) -> None:
        """What is being done from now on, such as "compiling" or "training"."""

    def row(self, row: dict[str, Any]) -> None:
        """A row was logged. As in Brax, `progress_fn` hears only of those with an evaluation."""
        if self._progress_fn is not None and "eval/episodes" in row:
            self._progress_fn(row["env_steps"], dict(row))

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)

    def halted(self, message: str) -> None:
        """A fault stopped the run. Its incident is saved, and the replay comes next."""
