"""Replays an incident from its last good state, finds its cause, and adds that to the incident.

A quarantine is explained by one step of one environment, if it can be. Otherwise the whole update is
replayed. It runs on every device, since any may be at fault. The search for a line needs one process.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxrl_sentinel.algorithms.state import AXIS, Proposal, State
from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.sentinel.audit import fingerprint, name_replicas, nonfinite_sum
from jaxrl_sentinel.sentinel.divergence import DivergenceReport, locate_divergence
from jaxrl_sentinel.sentinel.locate import Diagnosis, locate, locate_known_fault, locate_progress
from jaxrl_sentinel.sentinel.report import Place
from jaxrl_sentinel.training import caller_state, devices, launch
from jaxrl_sentinel.training.devices import BATCH, REPLICATED, STATE
from jaxrl_sentinel.training.faults import replays, repro
from jaxrl_sentinel.training.faults.env_steps import Finding, StepReplay
from jaxrl_sentinel.training.faults.incidents import Evidence, Incident, Replay, is_incident
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage import sources
from jaxrl_sentinel.training.storage.checkpoints import numbered
from jaxrl_sentinel.training.storage.run_folder import RunFolder

_OVERFLOWS = ("exp_overflow", "float16_overflow", "overflow")
_NO_STATE = "There is no good state to replay from: the earliest one at hand was already bad."
_NO_LINE = "No line makes the replicas part when process 0 replays the update on its own devices."
_ALONE = "Process 0 searched the whole update on its own devices, so devices and elements are counted there."
_FINITE = "The replay from the same state stayed finite"
_FROM_HOST = (
    "The environment itself gave {value} in {what}, at step {step} of trajectory {trajectory}, so the line "
    "is outside JAX. The incident's batch holds the observations and actions that led there."
)
_ONLY_IN_THE_STEP = (
    "The fault recurs in the compiled step, but not in the program that looks for its line, which rounds "
    "differently. Suspect a value at the edge of its range, such as a root of nearly zero."
)
_UNSTEADY = "Since the update does not repeat, the fault may come and go by chance, and not by compiling."
_RESUME = (
    "Resume the run. If the same device is named again, run `jaxrl-sentinel doctor` there, and stop using it."
)


def in_training(job: Job, incident: Incident, sink: Sink) -> str:
    """The diagnosis. A replay that fails does not hide the fault that it was meant to explain."""
    if not job.settings.run.diagnose:
        return incident.how_to_ask
    if incident.evidence is None:
        return _NO_STATE
    inquiry = _Inquiry(job, incident, incident.evidence, sink)
    # Where the processes work together, an error may be the loss of one, which must end the others.
    return inquiry.guarded(inquiry.diagnose) if job.processes.count == 1 else inquiry.diagnose()


@caller_state.borrowed()
def later(
    path: str | os.PathLike[str], env: UserObject, own_code: Mapping[str, UserObject], sink: Sink
) -> tuple[Incident, str]:
    """Diagnoses the incident at `path`, or the newest one of the run at `path`."""
    folder, incident = _find(path)
    count = devices.up_to(len(incident.devices))
    with launch.reopen(folder.read_settings(own_code) | {"devices": count}, env, sink) as job:
        sources.warn_of_changes(folder.path, job.sources, sink)
        evidence = incident.load_evidence(job.template, job.batch_template)
        if evidence is None:
            if job.processes.is_first:
                incident = incident.amended(diagnosis=_NO_STATE)
            return incident, _NO_STATE
        inquiry = _Inquiry(job, incident, evidence, sink)
        diagnosis = inquiry.diagnose()
        return inquiry.incident, diagnosis


def with_finding(job: Job, incident: Incident, finding: Finding) -> tuple[Incident, str]:
    """Adds the replay of one step to the incident. Also returns what its diagnosis says of `repro.py`."""
    incident = incident.amended(locate=finding.diagnosis)  # in case the script is interrupted
    script = _scripted(lambda: repro.of_step(job, incident, finding.diagnosis, finding.arrays))
    deterministic = devices.is_deterministic(job.mesh.local_devices[0])
    replay = Replay(recurs=True, repeats=True, deterministic=deterministic, suspect="program", one_step=True)
    text = f"{finding.diagnosis}\n{finding.story}\n{script}"
    return incident.amended(replay=replay, diagnosis=text), script


def is_open(incident: Incident) -> bool:
    """Whether a replay of the whole update could say more. One step cannot show a growth over many."""
    if incident.diagnosis is None:
        return True
    is_of_one_step = incident.replay is not None and incident.replay.one_step
    return is_of_one_step and isinstance(incident.locate, Diagnosis) and incident.locate.cause in _OVERFLOWS


def _find(path: str | os.PathLike[str]) -> tuple[RunFolder, Incident]:
    own = Path(path).expanduser()
    if is_incident(own):
        return RunFolder.existing(own.resolve().parents[1]), Incident.read(own)
    folder = RunFolder.existing(path)
    found = numbered(folder.incidents)
    if not found:
        raise UsageError(f"The run in {folder.path} has had no incident.")
    return folder, Incident.read(found[-1])


class _Inquiry:
    """Every process calls `diagnose`, and gets the text. In process 0, `incident` gains the findings."""

    def __init__(self, job: Job, incident: Incident, evidence: Evidence, sink: Sink) -> None:
        self.incident, self._job, self._evidence, self._sink = incident, job, evidence, sink
        self._step_script: str | None = None  # once one step has shown the fault, the line about its script

    def diagnose(self) -> str:
        job, on_first = self._job, self._job.processes.on_first
        self._sink.phase("replaying")
        if self.incident.kind == "diverged":
            replay = replays.run(job, self.incident, self._evidence)
            return str(on_first(lambda: self._divergence(replay)))
        settled = on_first(self._one_step)
        if settled is not None:
            return str(settled)
        replay = replays.run(job, self.incident, self._evidence)
        if job.processes.count == 1:
            return self._nonfinite(job, self._evidence, replay)
        alone = on_first(lambda: self.guarded(lambda: self._nonfinite(*self._alone(), replay)))
        return f"{alone}\n{_ALONE}"

    def guarded(self, diagnose: Callable[[], str]) -> str:
        try:
            return diagnose()
        except Exception as error:
            retry = f"To try again, run: jaxrl-sentinel explain {self.incident.path}"
            return f"The replay failed ({type(error).__name__}: {error}). {retry}"

    def _one_step(self) -> str | None:
        """The diagnosis, if one step of one environment gives all of it."""
        if self._evidence.steps is None:
            return None
        try:
            with self._showing_progress():
                finding = StepReplay(self._job).explain(self._evidence.steps)
        except Exception:  # the whole update may still be replayed
            return None
        if finding is None:
            return None
        self.incident, self._step_script = with_finding(self._job, self.incident, finding)
        return None if is_open(self.incident) else self.incident.diagnosis

    def _nonfinite(self, job: Job, evidence: Evidence, replay: Replay) -> str:
        incident = self.incident
        with self._showing_progress():
            found = _follow_back(job, evidence, incident.kind, replay)
        if self._step_script is not None:  # the step's finding stands, with any growth that led up to it
            if found.growth is None:
                return str(incident.diagnosis)
            return self._file(f"{found}\n{self._step_script}", locate=found)
        if found.verdict != "clean":  # the search's own run of the update had the fault
            replay = dataclasses.replace(replay, recurs=True, suspect="program")

        def write_script() -> str:
            in_simulator = job.algorithm.differentiates_env and found.origin and not found.growth
            line = repro.of_gradient(job, incident, found, evidence.state) if in_simulator else None
            return line or repro.of_update(
                job, incident, functools.partial(_suspects, incident.kind), evidence
            )

        from_host = incident.kind == "quarantine" and evidence.batch is not None
        lines = [_describe_nonfinite(found, replay, from_host), replays.describe(replay)]
        self.incident = incident.amended(locate=found)  # in case the script is interrupted
        if replay.recurs:
            lines.append(_scripted(write_script))
        return self._file("\n".join(lines), replay=replay)

    def _divergence(self, replay: Replay) -> str:
        self.incident = dataclasses.replace(self.incident, locate=None)  # an earlier replay's
        job, incident = self._job, self.incident
        lines = [_describe_divergence(incident, replay), replays.describe(replay)]
        if replay.recurs:
            lines.append(self.guarded(self._parting_line))
        if replay.recurs and job.processes.count == 1:
            lines.append(_scripted(lambda: repro.of_update(job, incident, _stages, self._evidence)))
        return self._file("\n".join(lines), replay=replay)

    def _parting_line(self) -> str:
        with self._showing_progress():
            report = _locate_divergence(*self._alone())
        if report.origin is None:
            return _NO_LINE
        self.incident = self.incident.amended(locate=report)
        return str(report)

    def _alone(self) -> tuple[Job, Evidence]:
        """The job and the evidence on this process's own devices."""
        job = self._job.alone()
        evidence = self.incident.load_evidence(job.template, job.batch_template)
        assert evidence is not None
        return job, evidence

    def _file(self, diagnosis: str, **findings: object) -> str:
        self.incident = self.incident.amended(diagnosis=diagnosis, **findings)
        return diagnosis

    def _showing_progress(self) -> contextlib.AbstractContextManager[None]:
        return locate_progress(lambda activity: self._sink.phase(f"replaying: {activity}"))


def _suspects(kind: str, proposal: Proposal) -> PyTree:
    """What to follow back for a kind of incident. A quarantined NaN is not the cause of a rejected update."""
    if kind == "nonfinite":
        return proposal.diagnostics.stages | {"learner": nonfinite_sum(proposal.learner)}
    if kind == "debug_nans":
        return nonfinite_sum(proposal.local)
    return proposal.environment if kind == "quarantine" else proposal.left_out[kind]


def _follow_back(job: Job, evidence: Evidence, kind: str, replay: Replay) -> Diagnosis:
    """From a non-finite value in the update to the line that made it."""
    suspect, state, batch = job.inspector(functools.partial(_suspects, kind)), evidence.state, evidence.batch
    find = locate_known_fault if replay.recurs else locate  # which would compile the update again
    for _ in range(1 if replay.repeats else replays.RUNS):  # a fault that comes and goes gets more chances
        diagnosis = find(suspect, state, batch)
        if diagnosis.verdict in ("located", "input"):
            break
    if diagnosis.verdict == "input" and kind == "nonfinite" and batch is not None:
        # The actor's policy made that input. The learner runs the same network, so it may do so again.
        again = locate(suspect, state, jax.tree.map(jnp.nan_to_num, batch))
        return again if again.verdict == "located" else diagnosis
    return diagnosis


def _describe_nonfinite(diagnosis: Diagnosis, replay: Replay, from_host: bool) -> str:
    """`from_host` says that the incident is a quarantine of environments on the host."""
    if diagnosis.input is not None and from_host:
        step, trajectory = diagnosis.input.index[:2]
        what = "a reward" if "reward" in diagnosis.input.path else "an observation"
        return _FROM_HOST.format(value=diagnosis.input.value, what=what, step=step, trajectory=trajectory)
    if diagnosis.verdict == "unreproduced" and not replay.repeats:
        return f"{diagnosis}\n{_UNSTEADY}"
    if diagnosis.verdict != "clean":
        return str(diagnosis)
    if diagnosis.output is not None:
        return f"No operation overflowed. {diagnosis.note} Training needs a finite value there."
    if replay.recurs:
        return _ONLY_IN_THE_STEP
    if replay.suspect == "machine":
        return f"{_FINITE}. If the code is as it was, suspect the machine, and run `jaxrl-sentinel doctor`."
    return f"{_FINITE}, but that is no evidence against the machine."


def _stages(proposal: Proposal) -> dict[str, jax.Array]:
    """The fingerprints that every device should agree on."""
    return proposal.diagnostics.fingerprints | {"the new learner state": fingerprint(proposal.learner)}


def _locate_divergence(job: Job, evidence: Evidence) -> DivergenceReport:
    """Where a per-device value enters the learner. `job` must be on this process's devices alone."""

    def update(state: State, batch: PyTree) -> State:
        return State(job.algorithm.propose(state, batch).learner, None, None)  # type: ignore[arg-type]

    mapped = devices.mapped(update, job.mesh, (STATE, BATCH), REPLICATED)
    report = locate_divergence(mapped, evidence.state, evidence.batch)
    path = report.input and report.input.path.replace("args[0]", "state").replace("args[1]", "batch")
    remedy = report.remedy and report.remedy.replace(f'"{AXIS}"', "js.AXIS")
    return dataclasses.replace(report, input=Place(path) if path else None, remedy=remedy)


def _describe_divergence(incident: Incident, replay: Replay) -> str:
    """Tells a program that makes replicas part from a machine that did so once."""
    if replay.recurs:
        kernel = "" if replay.repeats and replay.deterministic else ", or for a kernel that does not repeat"
        return (
            "The divergence recurs on replay, so suspect the program. "
            f"Replicas first part at: {replay.stage}.\n"
            f"Look there for a value from one device that is used without a pmean or psum{kernel}."
        )
    named = f"{name_replicas(replay.replicas)} ({', '.join(replay.devices)})"
    if replay.suspect is None:
        return (
            "The divergence does not recur on replay, but that is no evidence against the machine.\n"
            f"In training, {named} differed. Rounding that varies between runs can do that."
        )
    if incident.recorded and incident.recorded.changed_replicas:
        reason = "The state changed after it was checked"
    else:
        reason = "The divergence does not recur on replay"
    return f"{reason}, so suspect the machine: {named} held a wrong value.\n{_RESUME}"


def _scripted(write: Callable[[], str]) -> str:
    """A line about `repro.py`. The diagnosis stands even if that cannot be written."""
    try:
        return write()
    except Exception as error:  # a program with a callback cannot be exported, for one
        return f"There is no repro.py: {repro.first_line(error)}"
