"""Passes each event on to all of a run's sinks, and keeps a failing logger from ending the run."""

import contextlib
import copy
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training.sinks.base import Row, RunInfo, Sink
from jaxrl_sentinel.training.sinks.wandb import WandB
from jaxrl_sentinel.training.storage.durable import write_atomically
from jaxrl_sentinel.training.storage.run_folder import RunFolder

Sinks = Iterable[Sink | Callable[[int, Row], object]]


class Broadcast(Sink):
    """The `console` hears of everything, in every process. The others hear from `open` on, in process 0."""

    def __init__(self, console: Sink, own: Sinks | None = None) -> None:
        listed = [] if own is None else list(own) if isinstance(own, Iterable) else [own]
        self._given = [_as_sink(each) for each in listed]
        self._console, self._open = console, [console]
        self._may_fail: list[Sink] = []
        self._failed: set[int] = set()
        self._early_warnings: list[tuple[str, str]] = []
        self._is_open = False

    def open(self, run: RunInfo, is_first: bool) -> None:
        from jaxrl_sentinel.training.sinks.tensorboard import TensorBoard  # slow to import

        self._console.start(run)
        project = run.settings.get("wandb")
        self._may_fail = [WandB(project)] if project else []
        self._may_fail += self._given
        self._is_open, self._failed = True, set()
        for sink in [JsonLines(), SavedWarnings(), TensorBoard(), *self._may_fail] if is_first else []:
            self._call(sink, "start", run._replace(settings=copy.deepcopy(run.settings)))
            if id(sink) not in self._failed:
                self._open.insert(-1, sink)  # the console is last, since its `progress_fn` may end the run
                for warning in self._early_warnings:
                    self._call(sink, "warning", *warning)

    def write(self, env_steps: int, row: Row) -> None:
        self._tell_all("write", env_steps, row)

    def policy(self, env_steps: int, policy: Policy) -> None:
        self._tell_all("policy", env_steps, policy)

    def incident(self, path: Path, report: dict[str, Any]) -> None:
        self._tell_all("incident", path, report)

    def warning(self, topic: str, message: str) -> None:
        if not self._is_open:
            self._early_warnings.append((topic, message))
        self._tell_all("warning", topic, message)

    def phase(self, name: str) -> None:
        self._tell_all("phase", name)

    def close(self) -> None:
        """It can be opened again, for another run."""
        self._tell_all("close")
        self._open, self._is_open = [self._console], False

    def _tell_all(self, event: str, *arguments: Any) -> None:
        for sink in list(self._open):
            self._call(sink, event, *arguments)

    def _call(self, sink: Sink, event: str, *arguments: Any) -> None:
        copied = copy.copy if event == "write" else copy.deepcopy  # a row is flat, and comes often
        try:
            getattr(sink, event)(*(copied(x) if isinstance(x, dict) else x for x in arguments))
        except Exception as error:
            if not any(sink is own for own in self._may_fail):
                raise
            if id(sink) not in self._failed:
                self._failed.add(id(sink))
                failure = user_code.describe_failure(f"The sink {user_code.label(sink)}", error)
                self.warning(
                    "sink", f"{failure}\nTraining goes on. Further errors of this sink are not shown."
                )


class _Function(Sink):
    def __init__(self, fn: Callable[[int, Row], object]) -> None:
        self._fn, self.__name__ = fn, user_code.label(fn)

    def write(self, env_steps: int, row: Row) -> None:
        self._fn(env_steps, row)


def _as_sink(given: object) -> Sink:
    if isinstance(given, Sink):
        return given
    if isinstance(given, type) and issubclass(given, Sink):
        raise UsageError(f"A sink must be an instance. Pass {given.__name__}() in place of the class.")
    if not callable(given):
        raise UsageError(f"A sink must be a js.Sink, or a function of (env_steps, row), not {given!r}.")
    return _Function(given)


class JsonLines(Sink):
    """Rows of metrics as `metrics.jsonl`."""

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


class SavedWarnings(Sink):
    """Warnings as the list `warnings` in `summary.json`."""

    def start(self, run: RunInfo) -> None:
        self._folder = RunFolder(run.run_dir)
        self._all = self._folder.read_summary().get("warnings", [])

    def warning(self, topic: str, message: str) -> None:
        entry = {"topic": topic, "message": message}
        if entry not in self._all:
            self._all.append(entry)
            with contextlib.suppress(OSError):  # the next checkpoint reports a full disk, in every process
                self._folder.add_to_summary({"warnings": self._all})
