"""Reads the checks that a step made on the devices, and decides what they mean for the run."""

import dataclasses
from typing import Any, NamedTuple

from jaxrl_sentinel.algorithms.state import Counters, State, Update
from jaxrl_sentinel.sentinel.audit import audit
from jaxrl_sentinel.sentinel.audit.report import AuditReport
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.settings.config import RunConfig


class Attempt(NamedTuple):
    """One call of the step. Holding on to its input is what lets the host look late."""

    state: State
    batch: Any
    result: State
    update: Update
    polled: Any = None
    """What `Stopper.poll` gave as the update started."""
    tripped: bool = False
    """`jax.debug_nans` raised."""


@dataclasses.dataclass(frozen=True)
class Fault:
    kind: str
    """One of "nonfinite", "diverged", "quarantine", "debug_nans", or a kind in `Algorithm.tolerates`."""
    update: int
    """Counted from 1."""
    message: str
    report: AuditReport
    halts: bool
    replay: Attempt | None
    """The attempt that starts from the last good state and leads to the fault, if there was one."""
    suspect: State | None = None
    """The state whose replicas differ."""

    def __str__(self) -> str:
        if self.kind == "quarantine":  # environments are not replicas, so there is no comparison to report
            return "\n  ".join([self.message, *map(str, self.report.leaves)])
        if self.kind in ("nonfinite", "diverged", "debug_nans"):
            return f"{self.message}\n{self.report}"
        return self.message


def corrupted(report: AuditReport, state: State, number: int, previous: Attempt | None) -> Fault:
    """The state passed when `previous` made it, but had gone bad before update `number`."""
    diverged = report.verdict == "diverged"
    message = f"{'Replicas had diverged' if diverged else 'The state was not finite'} before update {number}."
    return Fault(
        "diverged" if diverged else "nonfinite", number, message, report, True, previous, state.replicated
    )


def judge(attempt: Attempt, number: int, previous: Attempt | None, job: Job) -> list[Fault]:
    """The faults of update `number` that are the first of their kind, then those that stop the run."""
    update, counters, run = attempt.update, attempt.result.counters, job.settings.run
    if not update.before.ok:
        exact = audit(attempt.state.replicated, stacked=False)
        return [corrupted(_with_details(update.before.report(), exact), attempt.state, number, previous)]
    found = [
        None if update.after.ok else _rejected(attempt, number, counters, job),
        None if update.environment.ok else _quarantined(attempt, number, counters, run),
    ]
    if update.after.ok:
        found += [_left_out(kind, attempt, number, job) for kind in job.algorithm.tolerates]
    faults = sorted(filter(None, found), key=lambda fault: fault.halts)
    if attempt.tripped and not faults:
        message = f"jax.debug_nans found a NaN in the environments' state after update {number}."
        return [Fault("debug_nans", number, message, audit(attempt.result, stacked=False), True, attempt)]
    return faults


def _rejected(attempt: Attempt, number: int, counters: Counters, job: Job) -> Fault | None:
    run = job.settings.run
    proposed = attempt.state._replace(learner=attempt.update.learner).replicated
    report = _with_details(attempt.update.after.report(), audit(proposed, stacked=False))
    if report.verdict == "diverged":
        message = f"Replicas diverged in update {number}. It was not applied."
        return Fault("diverged", number, message, report, True, attempt, proposed)
    message = f"Update {number} was not finite, first in {report.leaves[0].path}. It was not applied."
    for kind, tolerance in job.algorithm.tolerates.items():
        count = int(attempt.update.tally.left_out[kind])
        if count and report.leaves[0].path.startswith(f"[{tolerance.stage!r}]"):
            message += f" {tolerance.subject(count)} not finite, which is more than {tolerance.limit} allows."
    if report.leaves[0].path == "['actions']":
        message += " The policy gave an action that was not finite. The environment never received it."
    if run.on_fault == "halt" or run.debug_nans:
        return Fault("nonfinite", number, message, report, True, attempt)
    if (streak := int(counters.skipped_in_a_row)) >= run.max_consecutive_skips:
        message += f" That makes {streak} in a row (max_consecutive_skips)."
        return Fault("nonfinite", number, message, report, True, attempt)
    if int(counters.skipped) == 1:
        return Fault(
            "nonfinite", number, f"{message} Further skips are only counted.", report, False, attempt
        )
    return None


def _quarantined(attempt: Attempt, number: int, counters: Counters, run: RunConfig) -> Fault | None:
    count, rate = int(attempt.update.tally.quarantined), float(counters.quarantine_rate)
    message = f"{count:,} episode{'s' * (count != 1)} went non-finite in update {number}."
    halts = run.debug_nans or rate > run.max_quarantine_rate
    if rate > run.max_quarantine_rate:
        message += (
            f" That makes {rate:.0%} of recent episodes; max_quarantine_rate is {run.max_quarantine_rate:g}."
        )
    elif not halts:
        if int(counters.quarantined) > count:
            return None
        message += " Such episodes are quarantined: reset, charged for the blow-up, and counted."
    return Fault("quarantine", number, message, attempt.update.environment.report(), halts, attempt)


def _left_out(kind: str, attempt: Attempt, number: int, job: Job) -> Fault | None:
    check, count = attempt.update.left_out[kind], int(attempt.update.tally.left_out[kind])
    if check.ok:
        return None
    tolerance, halts = job.algorithm.tolerates[kind], job.settings.run.debug_nans
    message = f"{tolerance.subject(count)} not finite in update {number}."
    if not halts:
        if int(attempt.result.counters.left_out[kind]) > count:
            return None
        message += f" {tolerance.handling}"
    return Fault(kind, number, message, check.report(), halts, attempt)


def _with_details(coarse: AuditReport, exact: AuditReport) -> AuditReport:
    """Where the host could examine a leaf itself, its finding replaces the fingerprint's."""
    details = {leaf.path: leaf for leaf in exact.leaves}
    return dataclasses.replace(coarse, leaves=tuple(details.get(leaf.path, leaf) for leaf in coarse.leaves))
