"""Runs an incident's update again, and finds how far the result can be trusted."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np

from jaxrl_sentinel.algorithms.state import State, Update
from jaxrl_sentinel.sentinel.audit import copies
from jaxrl_sentinel.sentinel.report import Report
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.faults import outcomes
from jaxrl_sentinel.training.jobs.base import Job

RUNS = 3

_DOCTOR = "`jaxrl-sentinel doctor` tests whether this machine's kernels repeat."
_FLAG = f"To make a GPU repeat itself, set XLA_FLAGS={devices.DETERMINISM_FLAG} for training and for explain."


@dataclasses.dataclass(frozen=True, repr=False)
class Replay(Report):
    recurs: bool
    """Whether any of the runs had the fault."""
    exact: bool | None
    """Whether every run gave the recorded update, bit for bit. None if the incident has no such record."""
    differs: tuple[str, ...]
    """The parts of the update in which some run did not."""
    repeats: bool
    """Whether the runs gave the same bits as each other."""
    deterministic: bool
    """Whether the devices promise that, in training and now."""
    changes: tuple[str, ...]
    """How the setup differs from that of training."""
    suspect: Literal["program", "machine"] | None = None
    stage: str | None = None
    """If a divergence recurs: the first stage whose result differs between replicas."""
    replicas: tuple[int, ...] = ()
    """If it does not: the replicas that held another value."""
    devices: tuple[str, ...] = ()
    one_step: bool = False
    """Whether one step of one environment was replayed, and not the whole update."""

    @property
    def doubt(self) -> str | None:
        """Why a sound machine might not give what it gave in training."""
        if not self.repeats:
            return f"the update does not repeat: {RUNS} runs from the same state did not agree"
        if self.changes:
            return f"the setup has changed: {'; '.join(self.changes)}"
        return None if self.deterministic else "a GPU's kernels need not repeat"

    def __str__(self) -> str:
        if self.exact:
            return "The replay was exact: it gave the recorded update, bit for bit."
        if self.exact is None:
            finding = "The incident does not record its update, so the replay may be inexact."
        else:
            finding = f"The replay was inexact: it differs from the recorded update in {self._parts()}."
        cause = f" {self.doubt[0].upper()}{self.doubt[1:]}." if self.doubt else ""
        return f"{finding}{cause}{self.advice}"

    @property
    def advice(self) -> str:
        if not self.repeats:
            return f"\n{_FLAG} {_DOCTOR}"
        return "" if self.deterministic else f"\n{_FLAG}"

    def _parts(self) -> str:
        *others, last = (f"the {part}" for part in self.differs)
        return f"{', '.join(others)} and {last}" if others else last


def run(job: Job, state: State, batch: Any, report: Mapping[str, Any]) -> tuple[Replay, State]:
    """Runs the very program that training ran, and also returns its result. Every process must call this."""
    seen, recurs = [], False
    for _ in range(RUNS):
        result, update = job.step(state, batch)
        job.wait_for(update.nonfinite_sum, "replaying an update")
        seen.append(outcomes.digests(result, update))
        recurs |= _has_fault(report["kind"], job, result, update)
    recorded, now = report.get("recorded") or _guessed(report), outcomes.setup(job)
    then, digests = recorded["setup"], recorded["digests"]
    differs = tuple(part for part in digests if any(own[part] != digests[part] for own in seen))
    replay = Replay(
        recurs=recurs,
        exact=not differs if digests else None,
        differs=differs,
        repeats=all(own == seen[0] for own in seen),
        deterministic=then["deterministic"] and now["deterministic"],
        changes=_changes(then, now),
    )
    # An exact replay without the fault shows that the update was sound, and its result was damaged later.
    # That does not hold for debug_nans, whose record is of a second run.
    damaged = replay.exact and report["kind"] != "debug_nans"
    suspect: Any = "program" if recurs else "machine" if damaged or not replay.doubt else None
    return dataclasses.replace(replay, suspect=suspect), result


def _has_fault(kind: str, job: Job, result: State, update: Update) -> bool:
    """All processes get the same answer."""
    if kind == "diverged":  # the step checks the counters only before an update
        return "diverged" in (update.after.report().verdict, job.audit(result).verdict)
    if kind == "debug_nans":
        return any(job.processes.share(_holds_nan(result.local)))
    checks = {"nonfinite": update.after, "quarantine": update.environment} | update.left_out
    return checks[kind].report().verdict != "healthy"


def _holds_nan(tree: Any) -> bool:
    held = (copy.values for leaf in jax.tree.leaves(tree) for copy in copies.local(leaf, stacked=False))
    return any(np.isnan(values).any() for values in held)


def _guessed(report: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 may lack the record, and then only the names of the devices are known."""
    on_gpus = any(re.match("cuda|rocm|gpu", name) for name in report["devices"])
    return {"digests": {}, "setup": {"devices": len(report["devices"]), "deterministic": not on_gpus}}


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> tuple[str, ...]:
    shared = (name for name in then if name in now and name != "deterministic")
    return tuple(f"{name} was {then[name]}, and is {now[name]}" for name in shared if then[name] != now[name])
