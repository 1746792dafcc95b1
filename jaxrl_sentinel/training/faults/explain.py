"""Replays an incident from its last good state, to find its cause."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_sentinel.algorithms.state import Proposal
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.sentinel.audit.fingerprint import nonfinite_sum
from jaxrl_sentinel.sentinel.locate import locate, locate_progress
from jaxrl_sentinel.training import devices, launch
from jaxrl_sentinel.training.faults import divergence
from jaxrl_sentinel.training.faults.detection import Fault
from jaxrl_sentinel.training.faults.incidents import Incident, describe
from jaxrl_sentinel.training.job import Job
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage.checkpoints import numbered
from jaxrl_sentinel.training.storage.run_folder import RunFolder

_SUSPECTS: dict[str, Callable[[Proposal], Any]] = {
    "nonfinite": lambda proposal: proposal.diagnostics.stages | {"learner": nonfinite_sum(proposal.learner)},
    "quarantine": lambda proposal: proposal.environment,
    "dropped": lambda proposal: proposal.dropped,
    "debug_nans": lambda proposal: nonfinite_sum(proposal.local),
}
"""What to follow back for each kind of incident. A quarantined NaN is not the cause of a rejected update."""

_NO_STATE = "There is no good state to replay from: the earliest one at hand was already bad."
_CLEAN = (
    "The replay from the same state stayed finite. If the code and packages are as they were, suspect the "
    "machine, or a kernel that is not deterministic."
)
_ALONE = "Process 0 replayed the whole update on its own devices, so devices and elements are counted there."
_FROM_HOST = (
    "The environment itself gave {value} in {what}, at step {step} of trajectory {trajectory}, so the line "
    "is outside JAX. The incident's batch holds the observations and actions that led there."
)


def diagnose(job: Job, incident: Incident, sink: Sink) -> str:
    """Adds the findings to the incident's `report.json`, and returns them as text."""
    text = _diagnose(job, incident, sink)
    incident.amend({"diagnosis": text})
    return text


def _diagnose(job: Job, incident: Incident, sink: Sink) -> str:
    report, state = incident.read(), incident.load("state", job.template)
    if state is None:
        return _NO_STATE
    batch = incident.load("batch", job.batch_template)
    sink.phase("replaying")
    if report["kind"] == "diverged":
        finding = divergence.replay(job, state, batch, report)
        incident.amend({"replay": finding.to_dict()})
        return str(finding)
    with locate_progress(lambda activity: sink.phase(f"replaying: {activity}")):
        suspect = job.inspector(_SUSPECTS[report["kind"]])
        diagnosis = locate(suspect, state, batch)
        if diagnosis.verdict == "input" and report["kind"] == "nonfinite" and batch is not None:
            # The actor's policy made that input. The learner runs the same network, so it may do so again.
            again = locate(suspect, state, jax.tree.map(jnp.nan_to_num, batch))
            diagnosis = again if again.verdict == "located" else diagnosis
    incident.amend({"locate": diagnosis.to_dict()})
    if diagnosis.input is not None and report["kind"] == "quarantine" and batch is not None:
        step, trajectory = diagnosis.input.index[:2]
        what = "a reward" if "reward" in diagnosis.input.path else "an observation"
        return _FROM_HOST.format(value=diagnosis.input.value, what=what, step=step, trajectory=trajectory)
    if diagnosis.verdict != "clean":
        return str(diagnosis)
    if diagnosis.output is None:
        return _CLEAN
    return f"No operation overflowed. {diagnosis.note} Training needs a finite value there."


def after_halt(job: Job, fault: Fault, incident: Incident, sink: Sink) -> str:
    """As `diagnose`, but a replay that fails does not hide the fault that it was meant to explain."""

    def attempt(job: Job) -> str:
        try:
            return diagnose(job, incident, sink)
        except Exception as error:
            retry = f"To try again, run: jaxrl-sentinel explain {incident.path}"
            return f"The replay failed ({type(error).__name__}: {error}). {retry}"

    if job.processes.count == 1 or fault.replay is None:
        return attempt(job) if fault.replay else _NO_STATE
    if fault.kind != "diverged":
        return f"{job.processes.lead(lambda: attempt(job.alone()))}\n{_ALONE}"
    sink.phase("replaying")  # on every device, since any of them may be at fault
    finding = divergence.replay(job, fault.replay.state, fault.replay.batch, describe(fault, job.mesh))
    job.processes.lead(lambda: incident.amend({"replay": finding.to_dict(), "diagnosis": str(finding)}))
    return str(finding)


def later(
    path: str | os.PathLike[str], env: Any, own_code: Mapping[str, Any], sink: Sink
) -> tuple[Incident, str]:
    """Diagnoses the incident at `path`, or the newest one of the run at `path`."""
    incident = Incident(Path(path).expanduser())
    if incident.report.is_file():
        folder = RunFolder.existing(incident.path.resolve().parents[1])
    else:
        folder = RunFolder.existing(path)
        if not (found := numbered(folder.incidents)):
            raise UsageError(f"The run in {folder.path} has had no incident.")
        incident = Incident(found[-1])
    count = devices.up_to(len(incident.read()["devices"]))
    with launch.reopen(folder.read_settings(own_code) | {"devices": count}, env, sink) as job:
        return incident, diagnose(job, incident, sink)
