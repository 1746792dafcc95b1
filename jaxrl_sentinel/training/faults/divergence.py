"""Tells a program that makes replicas part from a machine that did so once."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl_sentinel.algorithms.state import AXIS, Proposal, State
from jaxrl_sentinel.sentinel.audit.fingerprint import fingerprint
from jaxrl_sentinel.sentinel.audit.report import name_replicas
from jaxrl_sentinel.sentinel.divergence import DivergenceReport, locate_divergence
from jaxrl_sentinel.sentinel.report import Place
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.devices import BATCH, REPLICATED, STATE
from jaxrl_sentinel.training.faults import replays
from jaxrl_sentinel.training.faults.incidents import replica_digests
from jaxrl_sentinel.training.faults.replays import Replay
from jaxrl_sentinel.training.jobs.base import Job

_RESUME = (
    "Resume the run. If the same device is named again, run `jaxrl-sentinel doctor` there, and stop using it."
)


def explain(job: Job, state: State, batch: Any, report: Mapping[str, Any]) -> tuple[Replay, str]:
    """What the replay found, and the same as text. Every process must call this."""
    replay, result = replays.run(job, state, batch, report)
    if replay.recurs:
        replay = dataclasses.replace(replay, stage=_parting_stage(job, state, batch))
        return replay, f"{_of_the_program(replay)}\n{replay}"
    changed = (report.get("recorded") or {}).get("changed_replicas")
    replicas = tuple(changed or sorted(_unlike(result, report) or _outvoted(report)))
    replay = dataclasses.replace(
        replay,
        suspect="machine" if changed else replay.suspect,
        replicas=replicas,
        devices=tuple(report["devices"][i] for i in replicas),
    )
    return replay, f"{_of_the_replicas(replay, bool(changed))}\n{replay}"


def find_line(job: Job, state: State, batch: Any) -> DivergenceReport:
    """Where a per-device value enters the learner. `job` must be on this process's devices alone."""

    def update(state: State, batch: Any) -> State:
        return State(job.algorithm.propose(state, batch).learner, None, None)  # type: ignore[arg-type]

    report = locate_divergence(devices.mapped(update, job.mesh, (STATE, BATCH), REPLICATED), state, batch)
    path = report.input and report.input.path.replace("args[0]", "state").replace("args[1]", "batch")
    remedy = report.remedy and report.remedy.replace(f'"{AXIS}"', "js.AXIS")
    return dataclasses.replace(report, input=Place(path) if path else None, remedy=remedy)


def stages(proposal: Proposal) -> dict[str, Any]:
    """The fingerprints that every device should agree on."""
    return proposal.diagnostics.fingerprints | {"the new learner state": fingerprint(proposal.learner)}


def _of_the_program(replay: Replay) -> str:
    kernel = "" if replay.repeats and replay.deterministic else ", or for a kernel that does not repeat"
    return (
        f"The divergence recurs on replay, so suspect the program. Replicas first part at: {replay.stage}.\n"
        f"Look there for a value from one device that is used without a pmean or psum{kernel}."
    )


def _of_the_replicas(replay: Replay, changed: bool) -> str:
    named = f"{name_replicas(replay.replicas)} ({', '.join(replay.devices)})"
    if replay.suspect is None:
        return (
            "The divergence does not recur on replay, but that is no evidence against the machine.\n"
            f"In training, {named} differed. Rounding that varies between runs can do that."
        )
    reason = (
        "The state changed after it was checked" if changed else "The divergence does not recur on replay"
    )
    return f"{reason}, so suspect the machine: {named} held a wrong value.\n{_RESUME}"


def _unlike(result: State, report: Mapping[str, Any]) -> set[int]:
    """The replicas that held something else than the replay gives, where another held just that."""
    right = replica_digests(result.replicated, report["replica_digests"])
    return {
        replica
        for path, digests in report["replica_digests"].items()
        if right[path][0] in digests
        for replica, digest in enumerate(digests)
        if digest != right[path][0]
    }


def _outvoted(report: Mapping[str, Any]) -> set[int]:
    return {
        i for leaf in report["audit"]["leaves"] if leaf["verdict"] == "diverged" for i in leaf["replicas"]
    }


def _parting_stage(job: Job, state: State, batch: Any) -> str:
    """Stages repeat for each minibatch, so the earliest repeat decides, and then the order of the stages."""
    found = jax.device_get(
        devices.gathered(job.inspector(lambda proposal: proposal.diagnostics.fingerprints)(state, batch))
    )
    partings = {}
    for stage, fingerprints in found.items():
        differs = np.atleast_1d((fingerprints != fingerprints[0]).any(axis=0))
        if differs.any():
            partings[stage] = differs.argmax()
    return min(partings, key=partings.__getitem__, default="the new learner state")
