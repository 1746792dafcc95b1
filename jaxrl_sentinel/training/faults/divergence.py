"""Tells a program that makes replicas part from a machine that did so once."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.sentinel.audit.report import name_replicas
from jaxrl_sentinel.sentinel.report import Report
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.faults.incidents import replica_digests
from jaxrl_sentinel.training.job import Job


@dataclasses.dataclass(frozen=True, repr=False)
class Replay(Report):
    recurs: bool
    stage: str | None = None
    """If it recurs: the first stage whose result differs between replicas."""
    replicas: tuple[int, ...] = ()
    """If it does not: the replicas that held something else than the replay gives."""
    devices: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.recurs:
            return (
                "The divergence recurs on replay, so suspect the program. "
                f"Replicas first part at: {self.stage}.\n"
                "Look there for a value from one device that is used without a pmean or psum."
            )
        return (
            "The divergence does not recur on replay, so suspect the machine: "
            f"{name_replicas(self.replicas)} ({', '.join(self.devices)}) held a wrong value.\n"
            "Resume the run. If the same device is named again, "
            "run `jaxrl-sentinel doctor` there, and stop using it."
        )


def replay(job: Job, state: State, batch: Any, report: dict[str, Any]) -> Replay:
    """Runs the very program that training ran, so a sound machine gives the same bits."""
    result, update = job.step(state, batch)
    if update.after.report().verdict == "diverged":
        return Replay(recurs=True, stage=_parting_stage(job, state, batch))
    right = replica_digests(result.replicated, report["replica_digests"])
    wrong = {
        replica
        for path, digests in report["replica_digests"].items()
        if right[path][0] in digests  # or else the kernels are not deterministic, and only the vote counts
        for replica, digest in enumerate(digests)
        if digest != right[path][0]
    }
    outvoted = {
        i for leaf in report["audit"]["leaves"] if leaf["verdict"] == "diverged" for i in leaf["replicas"]
    }
    replicas = tuple(sorted(wrong or outvoted))
    return Replay(recurs=False, replicas=replicas, devices=tuple(report["devices"][i] for i in replicas))


def _parting_stage(job: Job, state: State, batch: Any) -> str:
    """Stages repeat for each minibatch, so the earliest repeat decides, and then the order of the stages."""
    stages = jax.device_get(
        devices.gathered(job.inspector(lambda proposal: proposal.diagnostics.fingerprints)(state, batch))
    )
    partings = {}
    for stage, fingerprints in stages.items():
        differs = np.atleast_1d((fingerprints != fingerprints[0]).any(axis=0))
        if differs.any():
            partings[stage] = differs.argmax()
    return min(partings, key=partings.__getitem__, default="the new learner state")
