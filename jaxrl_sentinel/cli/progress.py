"""Shows a run on standard error: a live bar on a terminal, and plain lines anywhere else."""

import datetime
import sys
import time
from pathlib import Path
from typing import Any, Self

from rich import progress
from rich.console import Console

from jaxrl_sentinel.training.evaluation import nonfinite_share
from jaxrl_sentinel.training.metrics import SET_ASIDE
from jaxrl_sentinel.training.sinks.base import Row, RunInfo, Sink

_SECONDS_BETWEEN_LINES = 10.0


class Display(Sink):
    def __init__(self) -> None:
        self.run_dir: Path | None = None
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.fields[figures]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("starting", total=None, figures="")
        self._figures: dict[str, Any] = {}
        self._phases: set[str] = set()
        self._last_line = time.monotonic()
        self._total_steps = 0
        self._began: tuple[float, int] | None = None

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def start(self, run: RunInfo) -> None:
        self._figures, self._began = {"env_steps": run.env_steps}, None
        self._total_steps, self.run_dir = run.total_steps, run.run_dir
        self.say(
            f"{run.description}, in {run.run_dir}"
            + (f", from step {run.env_steps:,}" if run.env_steps else "")
        )
        for note in run.notes:
            self.say(f"note: {note}")

    def phase(self, name: str) -> None:
        if name == "training" and self._began is None:
            self._began = time.monotonic(), self._figures["env_steps"]
        self._bar.update(self._task, description=name)
        if self._bar.disable and name not in self._phases:
            self.say(f"{name}...")
        self._phases.add(name)

    def write(self, env_steps: int, row: Row) -> None:
        self._figures |= row
        figures = self._describe()
        self._bar.update(self._task, total=self._total_steps, completed=env_steps, figures=figures)
        if "eval/episodes" in row:
            self.say(f"step {env_steps:,}: {describe_evaluation(row)}")
        elif self._bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self.say(figures)

    def warning(self, topic: str, message: str) -> None:
        self.say(f"warning: {message}", style="yellow")

    def incident(self, path: Path, report: dict[str, Any]) -> None:
        if report["halted"]:  # any other comes with a warning
            self._bar.reset(self._task, figures="")
            self._bar.tasks[0].total = None
            self.say(f"{report['message']}\nThe last good state and the report are in {path}", style="red")

    def say(self, message: str, style: str | None = None) -> None:
        self._last_line = time.monotonic()
        self._console.print(message, style=style)

    def _describe(self) -> str:
        """A figure that does not exist yet is left out."""
        figures, steps = self._figures, self._figures["env_steps"]
        parts = [f"{steps / self._total_steps:.0%} of {self._total_steps:,}"]
        if "training/sps" in figures:
            parts.append(f"{figures['training/sps']:,.0f} steps/s")
        if "eval/episode_reward" in figures:
            parts.append(f"return {_amount(figures['eval/episode_reward'])}{_nonfinite(figures)}")
        parts += [f"{figures[name]:,} {name}" for name in SET_ASIDE if figures.get(name)]
        if self._began is not None and steps > self._began[1]:
            pace = (time.monotonic() - self._began[0]) / (steps - self._began[1])
            parts.append(f"{datetime.timedelta(seconds=round(pace * (self._total_steps - steps)))} left")
        return "  ".join(parts)


def describe_evaluation(row: dict[str, Any]) -> str:
    if "eval/episode_reward" not in row:
        return "no return: every episode went non-finite" if nonfinite_share(row) else "not evaluated"
    mean, spread = _amount(row["eval/episode_reward"]), _amount(row["eval/episode_reward_std"])
    return f"return {mean} ± {spread} over {row['eval/episodes']} episodes{_nonfinite(row)}"


def _nonfinite(row: dict[str, Any]) -> str:
    share = nonfinite_share(row)
    return f" ({100 * share:.3g}% went non-finite)" if share else ""


def _amount(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"
