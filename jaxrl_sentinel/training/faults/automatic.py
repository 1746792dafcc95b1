"""Diagnoses the faults that a run survives, without being asked and without holding training up.

A quarantine needs one step of one environment, which a thread replays while training goes on. Any other
fault needs the whole update and all the devices, so it waits until training has ended.
"""

import collections
import contextlib
import dataclasses
import functools
import time
from typing import Any

import jax

from jaxrl_sentinel import upstream
from jaxrl_sentinel.background import Background
from jaxrl_sentinel.sentinel.replay.source import Frame
from jaxrl_sentinel.training.faults import env_steps, explain
from jaxrl_sentinel.training.faults.detection import Attempt, Fault
from jaxrl_sentinel.training.faults.env_steps import Break, Finding, StepReplay
from jaxrl_sentinel.training.faults.incidents import Incident
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage.run_folder import RunFolder

# After the first, quarantined episodes are replayed for this long, and then for this share of the run's time.
_SECONDS, _SHARE = 5.0, 0.02
_MOST_WAITING = 64
_Replaying = Background[Finding | None]


class Diagnoses:
    """Every process makes the same calls. Process 0 alone replays steps, and only its own devices'."""

    def __init__(self, job: Job, folder: RunFolder, sink: Sink) -> None:
        self._job, self._folder, self._sink = job, folder, sink
        self._wanted = job.settings.run.diagnose
        self._replay: StepReplay | None = None
        self._waiting: collections.deque[tuple[_Replaying, Incident | None]] = collections.deque()
        self._first: dict[str, tuple[Fault, Incident]] = {}
        self._lines = {_key(line): line for line in folder.read_summary().get("fault_lines", [])}
        self._began = time.monotonic()
        self._shown: set[str] = set()
        self._spent: float | None = None

    def take_up(self, fault: Fault, incident: Incident) -> bool:
        """Whether the incident will be diagnosed, as the first of each kind is."""
        if not self._wanted or fault.replay is None or fault.kind in self._first:
            return False
        start = fault.replay._replace(result=fault.replay.state, update=None)  # type: ignore[arg-type]
        self._first[fault.kind] = dataclasses.replace(fault, replay=start, suspect=None), incident
        if self._job.processes.is_first:
            self._submit(incident.load_break(), incident)
        return True

    def after_update(self, attempt: Attempt) -> None:
        """Takes up the update's quarantined episodes, and reports the replays that have ended."""
        if (
            self._wanted
            and attempt.update.tally.quarantined
            and self._job.processes.is_first
            and self._has_time
        ):
            incident = self._first.get("quarantine")
            counted = (
                incident
                and incident[0].update == int(attempt.result.counters.updates)
                and incident[1].load_break()
            )
            for broke in env_steps.local_breaks(
                attempt.state, attempt.result, _MOST_WAITING - len(self._waiting)
            ):
                if not (counted and broke.environment == counted.environment):
                    self._submit(broke, None)
        while self._waiting and self._waiting[0][0].has_ended():
            self._report(*self._waiting.popleft())

    def finish(self) -> None:
        """Diagnoses what is left, and lists the lines."""
        if self._waiting:
            self._sink.phase("replaying")
        while self._waiting:
            self._waiting[0][0].result()  # it stays in the queue, so that Ctrl-C here cancels it
            self._report(*self._waiting.popleft())
        for fault, incident in [self._first.pop(kind) for kind in list(self._first)]:
            if self._job.processes.on_first(lambda incident=incident: _is_open(incident)):  # type: ignore[misc]
                self._show(fault.kind, explain.in_training(self._job, fault, incident, self._sink), incident)
        if (episodes := sum(line["episodes"] for line in self._lines.values())) > 1:
            ranked = sorted(self._lines.values(), key=lambda line: -line["episodes"])
            rows = (f"{line['episodes']:7,}  {line['position']}: {line['code']}" for line in ranked)
            heading = f"The lines behind the {episodes:,} quarantined episodes that were replayed:"
            self._sink.warning("diagnosis", "\n".join([heading, *rows]))

    def close(self) -> None:
        """A replay that is under way stops at its next stage."""
        for replay, _ in self._waiting:
            replay.cancel()
        if self._job.processes.is_first:
            self._save_lines()
            for _, incident in self._first.values():  # if the run was stopped before they were replayed
                if incident.report.exists() and incident.read()["diagnosis"] is None:
                    self._sink.warning("diagnosis", explain.how_to_ask(incident))

    def _save_lines(self) -> None:
        if self._lines:
            with contextlib.suppress(OSError):  # the next checkpoint reports a full disk, in every process
                self._folder.add_to_summary({"fault_lines": list(self._lines.values())})

    @property
    def _has_time(self) -> bool:
        return (self._spent or 0.0) < _SECONDS + _SHARE * (time.monotonic() - self._began)

    def _submit(self, broke: Break | None, incident: Incident | None) -> None:
        if broke is not None:
            work = functools.partial(self._explain, broke, required=incident is not None)
            last = self._waiting[-1][0] if self._waiting else None
            self._waiting.append((Background("the diagnosis", work, after=last), incident))

    def _explain(self, broke: Break, required: bool) -> Finding | None:
        if not (required or self._has_time):
            return None
        began = time.monotonic()
        self._replay = self._replay or StepReplay(self._job)
        try:
            with jax.default_device(upstream.device_with_own_threads()):
                return self._replay.explain(broke)
        except Exception:  # the replay of the whole update, at the end, reports what goes wrong
            return None
        finally:  # the first replay pays for compiling, and is not charged
            self._spent = 0.0 if self._spent is None else self._spent + time.monotonic() - began

    def _report(self, replay: _Replaying, incident: Incident | None) -> None:
        if (finding := replay.result()) is None:
            return
        is_new = _key(line := _line_of(finding)) not in self._lines
        self._lines.setdefault(_key(line), line | {"episodes": 0})["episodes"] += 1
        if is_new:
            self._save_lines()
        if incident is not None:
            with contextlib.suppress(OSError):  # the incident then stays open, and is tried again at the end
                self._show("quarantine", explain.file_finding(self._job, incident, finding), incident)
        elif is_new:
            self._sink.warning("diagnosis", f"Episodes break at this line:\n{finding.diagnosis}")

    def _show(self, kind: str, diagnosis: str, incident: Incident) -> None:
        if diagnosis not in self._shown:
            self._shown.add(diagnosis)
            self._sink.warning(
                "diagnosis", f"The cause of incident {incident.path.name} ({kind}):\n{diagnosis}"
            )


def _is_open(incident: Incident) -> bool:
    """Later incidents may have pushed it out of the folder."""
    return incident.report.exists() and explain.is_open(incident.read())


def _key(line: dict[str, Any]) -> tuple[str, int]:
    return line["file"], line["line"]


def _line_of(finding: Finding) -> dict[str, Any]:
    assert finding.diagnosis.origin is not None
    frame = next(iter(finding.diagnosis.origin.frames), Frame("unknown", 0, "", ""))
    return dataclasses.asdict(frame) | {"position": frame.position, "cause": finding.diagnosis.cause}
