"""What a run does about an incident: it records it, then goes on, rolls back or halts.

The incidents that it survives are diagnosed without being asked, and without holding training up. A
quarantine needs one step of one environment, which a thread replays while training goes on. Any other fault
needs the whole update and all the devices, so it waits until training has ended.
"""

import collections
import contextlib
import dataclasses
import functools
import time
from pathlib import Path
from typing import NoReturn

import jax

from jaxrl_sentinel import upstream
from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.background import Background
from jaxrl_sentinel.sentinel.locate import Frame
from jaxrl_sentinel.sentinel.report import from_json
from jaxrl_sentinel.training.attempts import Attempt
from jaxrl_sentinel.training.faults import env_steps, explain
from jaxrl_sentinel.training.faults.env_steps import Finding, StepReplay
from jaxrl_sentinel.training.faults.incidents import Break, Incident, is_incident
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage.recorder import Recorder
from jaxrl_sentinel.training.storage.run_folder import RunFolder

RECURRENCE = 100
"""A divergence within this many updates of a rollback has recurred."""
# After the first, quarantined episodes are replayed for this long, and then for this share of the run's time.
_SECONDS, _SHARE = 5.0, 0.02
_MOST_WAITING = 64


@dataclasses.dataclass
class Halted(Exception):
    incident: Incident


class Recovery:
    """Every process makes the same calls, and process 0 writes."""

    def __init__(
        self, job: Job, folder: RunFolder, recorder: Recorder, diagnoses: "Diagnoses", sink: Sink
    ) -> None:
        self._job, self._folder, self._recorder = job, folder, recorder
        self._diagnoses, self._sink = diagnoses, sink
        self._rolled_back: int | None = None

    def note(self, incident: Incident) -> None:
        incident = self._record(incident)
        if self._diagnoses.take_up(incident):
            advice = f"The cause will be printed, and saved in {incident.path}"
        else:
            advice = incident.how_to_ask
        self._sink.warning(incident.kind, f"{incident.headline} {advice}")

    def roll_back_or_halt(self, incident: Incident) -> State:
        """The state from which to make the faulty update again."""
        run, good = self._job.settings.run, incident.evidence
        # Memory that failed once may have failed twice.
        if good is None or self._job.audit(good.state).verdict != "healthy":
            self._halt(dataclasses.replace(incident, evidence=None, recorded=None))
        if incident.kind != "diverged" or run.on_fault == "halt" or run.debug_nans:
            self._halt(incident)
        if self._rolled_back is not None and incident.update <= self._rolled_back + RECURRENCE:
            again = f"{incident.headline} This recurs after the rollback at update {self._rolled_back}."
            self._halt(dataclasses.replace(incident, headline=again))
        going_on = f"{incident.headline} Rolled back to the last state that the replicas agreed on."
        self.note(dataclasses.replace(incident, headline=going_on, halted=False))
        self._rolled_back = incident.update
        if int(good.state.counters.updates) == incident.update - 1:
            return good.state
        return self._job.step(good.state, good.batch)[0]  # a sound update, whose result was damaged later

    def _halt(self, incident: Incident) -> NoReturn:
        incident = self._record(incident)
        if incident.evidence is None:
            self._recorder.status("fault")
        else:
            self._recorder.checkpoint("fault", incident.evidence.state, **incident.counts)
        raise Halted(incident)

    def _record(self, incident: Incident) -> Incident:
        arrays = incident.arrays()
        write = self._folder.writing()(lambda: str(incident.record(self._folder, arrays)))
        incident = dataclasses.replace(incident, path=Path(self._job.processes.on_first(write)))
        self._sink.incident(incident.path, incident.to_dict())
        return incident


@dataclasses.dataclass
class _FaultLine:
    """A line at which episodes break: one of the `fault_lines` in the summary."""

    file: str
    line: int
    function: str
    code: str
    position: str
    cause: str | None
    episodes: int = 0

    @classmethod
    def of(cls, finding: Finding) -> "_FaultLine":
        assert finding.diagnosis.origin is not None
        frame = next(iter(finding.diagnosis.origin.frames), Frame("unknown", 0, "", ""))
        return cls(
            frame.file, frame.line, frame.function, frame.code, frame.position, finding.diagnosis.cause
        )


class Diagnoses:
    """Every process makes the same calls. Process 0 alone replays steps, and only its own devices'."""

    def __init__(self, job: Job, folder: RunFolder, sink: Sink) -> None:
        self._job, self._folder, self._sink = job, folder, sink
        self._wanted = job.settings.run.diagnose
        self._replay: StepReplay | None = None
        self._first: dict[str, Incident] = {}
        # Each replay of a step, with the incident that it is for, if any.
        self._waiting: collections.deque[tuple[Background[Finding | None], Incident | None]] = (
            collections.deque()
        )
        earlier = (from_json(_FaultLine, line) for line in folder.read_summary().get("fault_lines", []))
        self._lines = {(line.file, line.line): line for line in earlier}
        self._began = time.monotonic()
        self._shown: set[str] = set()
        self._spent: float | None = None

    def take_up(self, incident: Incident) -> bool:
        """Whether the incident will be diagnosed, as the first of each kind is."""
        if not self._wanted or incident.evidence is None or incident.kind in self._first:
            return False
        self._first[incident.kind] = incident
        if self._job.processes.is_first and incident.evidence.steps is not None:
            self._submit(incident.evidence.steps, incident)
        return True

    def after_update(self, attempt: Attempt) -> None:
        """Takes up the update's quarantined episodes, and reports the replays that have ended."""
        is_wanted = self._wanted and attempt.update.tally.quarantined
        if is_wanted and self._job.processes.is_first and self._has_time:
            first, taken_up = self._first.get("quarantine"), None
            if first and first.evidence and first.update == int(attempt.counters.updates):
                taken_up = first.evidence.steps
            room = _MOST_WAITING - len(self._waiting)
            for broke in env_steps.local_breaks(*attempt.before_and_after, room):
                if taken_up is None or broke.environment != taken_up.environment:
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
        left, self._first = self._first, {}
        for incident in left.values():
            if self._job.processes.on_first(functools.partial(_is_due, incident)):
                self._show(incident, explain.in_training(self._job, incident, self._sink))
        episodes = sum(line.episodes for line in self._lines.values())
        if episodes > 1:
            ranked = sorted(self._lines.values(), key=lambda line: -line.episodes)
            rows = (f"{line.episodes:7,}  {line.position}: {line.code}" for line in ranked)
            heading = f"The lines behind the {episodes:,} quarantined episodes that were replayed:"
            self._sink.warning("diagnosis", "\n".join([heading, *rows]))

    def close(self) -> None:
        """A replay that is under way stops at its next stage."""
        for replay, _ in self._waiting:
            replay.cancel()
        if self._job.processes.is_first:
            self._save_lines()
            for incident in self._first.values():  # if the run was stopped before they were replayed
                if is_incident(incident.path) and incident.diagnosis is None:
                    self._sink.warning("diagnosis", incident.how_to_ask)

    def _save_lines(self) -> None:
        if self._lines:
            with contextlib.suppress(OSError):  # the next checkpoint reports a full disk, in every process
                self._folder.add_to_summary(
                    {"fault_lines": list(map(dataclasses.asdict, self._lines.values()))}
                )

    @property
    def _has_time(self) -> bool:
        return (self._spent or 0.0) < _SECONDS + _SHARE * (time.monotonic() - self._began)

    def _submit(self, broke: Break, incident: Incident | None) -> None:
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

    def _report(self, replay: Background[Finding | None], incident: Incident | None) -> None:
        finding = replay.result()
        if finding is None:
            return
        line = _FaultLine.of(finding)
        is_new = (line.file, line.line) not in self._lines
        self._lines.setdefault((line.file, line.line), line).episodes += 1
        if is_new:
            self._save_lines()
        if incident is not None:
            with contextlib.suppress(OSError):  # the incident then stays open, and is tried again at the end
                incident, _ = explain.with_finding(self._job, incident, finding)
                # Its evidence is a whole state on the devices, which only a further replay needs.
                evidence = incident.evidence if explain.is_open(incident) else None
                self._first[incident.kind] = dataclasses.replace(incident, evidence=evidence)
                self._show(incident, str(incident.diagnosis))
        elif is_new:
            self._sink.warning("diagnosis", f"Episodes break at this line:\n{finding.diagnosis}")

    def _show(self, incident: Incident, diagnosis: str) -> None:
        if diagnosis not in self._shown:
            self._shown.add(diagnosis)
            heading = f"The cause of incident {incident.path.name} ({incident.kind}):"
            self._sink.warning("diagnosis", f"{heading}\n{diagnosis}")


def _is_due(incident: Incident) -> bool:
    return is_incident(incident.path) and explain.is_open(incident)
