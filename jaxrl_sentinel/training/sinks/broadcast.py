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
from jaxrl_sentinel.training.sinks.base import Console, Row, RunInfo, Sink
from jaxrl_sentinel.training.sinks.wandb import WandB
from jaxrl_sentinel.training.storage.durable import write_atomically
from jaxrl_sentinel.training.storage.run_folder import RunFolder

Sinks = Iterable[Sink | Callable[[int, Row], object]]


class Broadcast(Sink):
    """The `console` hears of everything, in every process. The others hear from `open` on, in process 0."""

    def __init__(self, console: Console, own: Sinks | None = None) -> None:
        listed = [] if own is None else list(own) if isinstance(own, Iterable) else [own]
        self._given = [_as_sink(each) for each in listed]
        self._console, self._open = console, list[Sink]([console])
        self._may_fail: list[Sink] = []
        self._failed: dict[int, str] = {}  # the first event at which each did
        self._early_warnings: list[tuple[str, str]] = []
        self._is_open = False
        self._seed: int | None = None
        self._subject = ""
        self._held: list[tuple[Sink, str, tuple[Any, ...]]] | None = None

    def for_seed(self, seed: int | None, waits: bool) -> "Broadcast":
        """The sinks of a sweep's next run. The `seed` is given if others train at the same time.

        The user's own sinks follow one run at a time. So if this one `waits`, they hear of it as it closes.
        """
        own = Broadcast(self._console if seed is None else self._console.for_seed(seed), self._given)
        own._early_warnings, own._seed, own._held = [*self._early_warnings], seed, [] if waits else None
        return own

    def open(self, run: RunInfo, is_first: bool) -> None:
        from jaxrl_sentinel.training.sinks.tensorboard import TensorBoard  # slow to import

        self._console.start(run)
        project = run.settings.get("wandb")
        self._may_fail = [WandB(project)] if project else []
        self._may_fail += self._given
        self._is_open = True
        for sink in [JsonLines(), SavedWarnings(), TensorBoard(), *self._may_fail] if is_first else []:
            self._call(sink, "start", run._replace(settings=copy.deepcopy(run.settings)))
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
        for sink in list(self._open):
            self._call(sink, "warning", topic, self._subject + message if sink is self._console else message)

    def phase(self, name: str) -> None:
        if name == "training" and self._seed is not None:  # until then, warnings are of what all seeds share
            self._subject = f"Seed {self._seed}: "
        self._tell_all("phase", name)

    def close(self) -> None:
        held, self._held = self._held or [], None
        try:
            for sink, event, arguments in held:
                self._call(sink, event, *arguments)
        finally:
            self._tell_all("close")

    def _tell_all(self, event: str, *arguments: Any) -> None:
        for sink in list(self._open):
            self._call(sink, event, *arguments)

    def _call(self, sink: Sink, event: str, *arguments: Any) -> None:
        if self._held is not None and self._waits_its_turn(sink, event):
            self._held.append((sink, event, arguments))
            return
        if self._failed.get(id(sink)) == "start":
            return
        copied = copy.copy if event == "write" else copy.deepcopy  # a row is flat, and comes often
        try:
            getattr(sink, event)(*(copied(x) if isinstance(x, dict) else x for x in arguments))
        except Exception as error:
            if not any(sink is own for own in self._may_fail):
                raise
            if id(sink) not in self._failed:
                self._failed[id(sink)] = event
                failure = user_code.describe_failure(f"The sink {user_code.label(sink)}", error)
                self.warning(
                    "sink", f"{failure}\nTraining goes on. Further errors of this sink are not shown."
                )

    def _waits_its_turn(self, sink: Sink, event: str) -> bool:
        if sink is self._console:
            return event == "write" and self._console.waits_its_turn
        return any(sink is own for own in self._given)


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
