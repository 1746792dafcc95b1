"""Replays an incident from its last good state, to find its cause."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.sentinel.locate import locate_progress
from jaxrl_sentinel.training import caller_state, devices
from jaxrl_sentinel.training.faults import divergence, nonfinite, replays, repro
from jaxrl_sentinel.training.faults.detection import Fault
from jaxrl_sentinel.training.faults.env_steps import Finding, StepReplay
from jaxrl_sentinel.training.faults.incidents import Incident
from jaxrl_sentinel.training.faults.replays import Replay
from jaxrl_sentinel.training.jobs import launch
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage import sources
from jaxrl_sentinel.training.storage.checkpoints import numbered
from jaxrl_sentinel.training.storage.run_folder import RunFolder

_OVERFLOWS = ("exp_overflow", "float16_overflow", "overflow")
_NO_STATE = "There is no good state to replay from: the earliest one at hand was already bad."
_NO_LINE = "No line makes the replicas part when process 0 replays the update on its own devices."
_ALONE = "Process 0 searched the whole update on its own devices, so devices and elements are counted there."


def in_training(job: Job, fault: Fault, incident: Incident, sink: Sink) -> str:
    """The diagnosis. A replay that fails does not hide the fault that it was meant to explain."""
    if not job.settings.run.diagnose:
        return how_to_ask(incident)
    if (attempt := fault.replay) is None:
        return _NO_STATE
    diagnose = functools.partial(_diagnose, job, incident, attempt.state, attempt.batch, sink)
    # Where the processes work together, an error may be the loss of one, which must end the others.
    return _guarded(diagnose, incident) if job.processes.count == 1 else diagnose()


def how_to_ask(incident: Incident) -> str:
    return f"To find the cause, run: jaxrl-sentinel explain {incident.path}"


def is_open(report: Mapping[str, Any]) -> bool:
    """Whether a replay of the whole update could say more. One step cannot show a growth over many."""
    found = report["locate"] or {}
    return report["diagnosis"] is None or (_is_of_one_step(report) and found["cause"] in _OVERFLOWS)


def _is_of_one_step(report: Mapping[str, Any]) -> bool:
    return bool((report.get("replay") or {}).get("one_step"))


def file_finding(job: Job, incident: Incident, finding: Finding) -> str:
    """Adds the replay of one step to the incident, and returns it as text."""
    incident.amend({"locate": finding.diagnosis.to_dict()})
    script = _scripted(lambda: repro.of_step(job, incident, finding.diagnosis, finding.arrays), incident)
    replay = Replay(
        True,
        None,
        (),
        True,
        devices.is_deterministic(job.mesh.local_devices[0]),
        (),
        "program",
        one_step=True,
    )
    return _file(incident, replay, f"{finding.diagnosis}\n{finding.story}{script}")


@caller_state.borrowed()
def later(
    path: str | os.PathLike[str], env: Any, own_code: Mapping[str, Any], sink: Sink
) -> tuple[Incident, str]:
    """Diagnoses the incident at `path`, or the newest one of the run at `path`."""
    folder, incident = _find(path)
    count = devices.up_to(len(incident.read()["devices"]))
    with launch.reopen(folder.read_settings(own_code) | {"devices": count}, env, sink) as job:
        sources.warn_of_changes(folder.path, job.sources, sink)
        state, batch = _load(job, incident)
        if state is None:
            job.processes.on_first(lambda: incident.amend({"diagnosis": _NO_STATE}))
            return incident, _NO_STATE
        return incident, _diagnose(job, incident, state, batch, sink)


def _find(path: str | os.PathLike[str]) -> tuple[RunFolder, Incident]:
    incident = Incident(Path(path).expanduser())
    if incident.report.is_file():
        return RunFolder.existing(incident.path.resolve().parents[1]), incident
    folder = RunFolder.existing(path)
    if not (found := numbered(folder.incidents)):
        raise UsageError(f"The run in {folder.path} has had no incident.")
    return folder, Incident(found[-1])


def _load(job: Job, incident: Incident) -> tuple[Any, Any]:
    return incident.load("state", job.template), incident.load("batch", job.batch_template)


def _diagnose(job: Job, incident: Incident, state: Any, batch: Any, sink: Sink) -> str:
    """Adds the findings to the incident's `report.json`, and returns them as text.

    A quarantine is explained by one step of one environment, if it can be. Otherwise the whole update is
    replayed. It runs on every device, since any may be at fault. The search for a line needs one process.
    """
    on_first, report = job.processes.on_first, job.processes.on_first(incident.read)
    sink.phase("replaying")
    if report["kind"] == "diverged":
        replay, text = divergence.explain(job, state, batch, report)
        if replay.recurs:
            text += on_first(lambda: _parting_line(job, incident, sink))
        if replay.recurs and job.processes.count == 1:
            text += _scripted(
                lambda: repro.of_update(job, incident, divergence.stages, state, batch), incident
            )
        return str(on_first(lambda: _file(incident, replay, text)))
    if on_first(lambda: _from_one_step(job, incident, sink)) and not is_open(
        report := on_first(incident.read)
    ):
        return str(report["diagnosis"])
    replay, _ = replays.run(job, state, batch, report)
    if job.processes.count == 1:
        return _locate(job, incident, state, batch, replay, sink)

    def alone() -> str:
        own = job.alone()
        state, batch = _load(own, incident)
        return _locate(own, incident, state, batch, replay, sink)

    return f"{on_first(lambda: _guarded(alone, incident))}\n{_ALONE}"


def _parting_line(job: Job, incident: Incident, sink: Sink) -> str:
    def search() -> str:
        own = job.alone()
        with _showing_progress(sink):
            report = divergence.find_line(own, *_load(own, incident))
        if report.origin is None:
            return _NO_LINE
        incident.amend({"locate": report.to_dict()})
        return str(report)

    return f"\n{_guarded(search, incident)}"


def _from_one_step(job: Job, incident: Incident, sink: Sink) -> str | None:
    if (broke := incident.load_break()) is None:
        return None
    try:
        with _showing_progress(sink):
            finding = StepReplay(job).explain(broke)
    except Exception:  # the whole update may still be replayed
        return None
    return finding and file_finding(job, incident, finding)


def _locate(job: Job, incident: Incident, state: Any, batch: Any, replay: Replay, sink: Sink) -> str:
    kind = incident.read()["kind"]
    with _showing_progress(sink):
        diagnosis = nonfinite.search(job, state, batch, kind, replay)
    if _is_of_one_step(report := incident.read()):  # which stands, with any growth that led up to it
        if diagnosis.growth is not None:
            ending = report["diagnosis"].rpartition("\n")[2]
            incident.amend({"locate": diagnosis.to_dict(), "diagnosis": f"{diagnosis}\n{ending}"})
        return str(incident.read()["diagnosis"])
    if diagnosis.verdict != "clean":  # the search's own run of the update had the fault
        replay = dataclasses.replace(replay, recurs=True, suspect="program")
    incident.amend({"locate": diagnosis.to_dict()})
    text = nonfinite.describe(diagnosis, replay, from_host=kind == "quarantine" and batch is not None)

    def write_script() -> None:
        in_simulator = job.algorithm.differentiates_env and diagnosis.origin and not diagnosis.growth
        if not (in_simulator and repro.of_gradient(job, incident, diagnosis, state)):
            repro.of_update(job, incident, functools.partial(nonfinite.suspects, kind), state, batch)

    return _file(
        incident, replay, f"{text}\n{replay}{_scripted(write_script, incident) if replay.recurs else ''}"
    )


def _showing_progress(sink: Sink) -> contextlib.AbstractContextManager[None]:
    return locate_progress(lambda activity: sink.phase(f"replaying: {activity}"))


def _scripted(write: Callable[[], None], incident: Incident) -> str:
    """A line about `repro.py`. The diagnosis stands even if that cannot be written."""
    try:
        write()
    except Exception as error:  # a program with a callback cannot be exported, for one
        return f"\nThere is no repro.py: {str(error).partition(chr(10))[0]}"
    return f"\nTo see the fault without this package, run {incident.path / 'repro.py'}"


def _file(incident: Incident, replay: Replay, text: str) -> str:
    incident.amend({"replay": replay.to_dict(), "diagnosis": text})
    return text


def _guarded(diagnose: Callable[[], str], incident: Incident) -> str:
    try:
        return diagnose()
    except Exception as error:
        retry = f"To try again, run: jaxrl-sentinel explain {incident.path}"
        return f"The replay failed ({type(error).__name__}: {error}). {retry}"
