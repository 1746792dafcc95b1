"""Shows a run on standard error: a live bar on a terminal, and plain lines anywhere else."""

import copy
import datetime
import sys
import time
from pathlib import Path
from typing import Any, Self

from rich import progress
from rich.console import Console as Terminal

from jaxrl_sentinel.training.evaluation import nonfinite_share
from jaxrl_sentinel.training.metrics import SET_ASIDE
from jaxrl_sentinel.training.sinks.base import Console, Row, RunInfo

_SECONDS_BETWEEN_LINES = 10.0


class Display(Console):
    def __init__(self) -> None:
        self.run_dirs: list[Path] = []
        """Of the runs that have started."""
        self._console = Terminal(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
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
        self._said: set[str] = set()
        self._label = ""
        self._seeds: list[Display] = []
        self._last_line = time.monotonic()
        self._total_steps = 0
        self._began: tuple[float, int] | None = None

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def for_seed(self, seed: int) -> "Display":
        """With a bar of its own, in place of the common one."""
        own = copy.copy(self)
        own._label, own._task = f"seed {seed}, ", self._bar.add_task(f"seed {seed}", total=None, figures="")
        self._seeds.append(own)
        self._bar.update(self._task, visible=False)
        return own

    def start(self, run: RunInfo) -> None:
        self._figures, self._began, self._total_steps = {"env_steps": run.env_steps}, None, run.total_steps
        self.run_dirs.append(run.run_dir)
        since = f", from step {run.env_steps:,}" if run.env_steps else ""
        if self._label:
            self._say_once(f"{run.description}, in {run.run_dir.parent}{since}")
        else:
            self.say(f"{run.description}, in {run.run_dir}{since}")
        for note in run.notes:
            self._say_once(f"note: {note}")

    def phase(self, name: str) -> None:
        if name == "training" and self._began is None:
            self._began = time.monotonic(), self._figures["env_steps"]
        self._bar.update(self._task, description=self._label + name, visible=True)
        if self._bar.disable:
            self._say_once(f"{name}...")

    def write(self, env_steps: int, row: Row) -> None:
        self._figures |= row
        figures = self._describe()
        self._bar.update(self._task, total=self._total_steps, completed=env_steps, figures=figures)
        is_due = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES * max(len(self._seeds), 1)
        if "eval/episodes" in row:
            self.say(f"{self._label}step {env_steps:,}: {describe_evaluation(row)}")
        elif self._bar.disable and is_due:
            self.say(self._label + figures)

    def warning(self, topic: str, message: str) -> None:
        (self._say_once if self._label else self.say)(f"warning: {message}", style="yellow")

    def close(self) -> None:
        if self in self._seeds:
            self._seeds.remove(self)
            self._bar.remove_task(self._task)

    def incident(self, path: Path, report: dict[str, Any]) -> None:
        if report["halted"]:  # any other comes with a warning
            self._bar.reset(self._task, figures="")
            next(task for task in self._bar.tasks if task.id == self._task).total = None
            where = f"The last good state and the report are in {path}"
            self.say(f"{self._label.capitalize().replace(',', ':')}{report['message']}\n{where}", style="red")

    def say(self, message: str, style: str | None = None) -> None:
        self._last_line = time.monotonic()
        self._console.print(message, style=style)

    def _say_once(self, message: str, style: str | None = None) -> None:
        if message not in self._said:
            self._said.add(message)
            self.say(message, style)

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
