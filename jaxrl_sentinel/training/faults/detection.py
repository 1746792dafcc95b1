"""Reads the checks that a step made on the devices, and decides what they mean for the run.

Every process must make the same calls, since describing an incident takes all of them.
"""

import dataclasses

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.sentinel import processes
from jaxrl_sentinel.sentinel.audit import AuditReport, audit
from jaxrl_sentinel.sentinel.report import plural
from jaxrl_sentinel.training.attempts import Attempt
from jaxrl_sentinel.training.faults import env_steps, replays
from jaxrl_sentinel.training.faults.incidents import Evidence, Incident
from jaxrl_sentinel.training.jobs import buffers
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.metrics import counted


def judge(attempt: Attempt, number: int, previous: Attempt | None, job: Job) -> list[Incident]:
    """The faults of update `number` that are the first of their kind, then those that stop the run."""
    update = attempt.update
    if not update.before.ok:
        report = _with_details(update.before.report(), attempt.state.replicated)
        return [corrupted(report, attempt.state, number, previous, job)]
    found = []
    if not update.after.ok:
        found.append(_rejected(attempt, number, job))
    if not update.environment.ok:
        found.append(_quarantined(attempt, number, job))
    if update.after.ok:
        found += [_left_out(kind, attempt, number, job) for kind in job.algorithm.tolerates]
    incidents = sorted(filter(None, found), key=lambda incident: incident.halted)
    if attempt.tripped and not incidents:
        headline = f"jax.debug_nans found a NaN in the environments' state after update {number}."
        report = audit(attempt.result, stacked=False)
        return [_incident("debug_nans", number, headline, report, attempt, job, halts=True)]
    return incidents


def corrupted(report: AuditReport, state: State, number: int, previous: Attempt | None, job: Job) -> Incident:
    """The state passed when `previous` made it, but had gone bad before update `number`."""
    if report.verdict == "diverged":
        kind, headline = "diverged", f"Replicas had diverged before update {number}."
    else:
        kind, headline = "nonfinite", f"The state was not finite before update {number}."
    return _incident(kind, number, headline, report, previous, job, halts=True, suspect=state.replicated)


def _rejected(attempt: Attempt, number: int, job: Job) -> Incident | None:
    run, counters = job.settings.run, attempt.counters
    proposed = attempt.state._replace(learner=attempt.proposed).replicated
    report = _with_details(attempt.update.after.report(), proposed)
    if report.verdict == "diverged":
        headline = f"Replicas diverged in update {number}. It was not applied."
        return _incident("diverged", number, headline, report, attempt, job, halts=True, suspect=proposed)
    first = report.leaves[0].path
    headline = f"Update {number} was not finite, first in {first}. It was not applied."
    for kind, tolerance in job.algorithm.tolerates.items():
        count = int(attempt.update.tally.left_out[kind])
        if count and first.startswith(f"[{tolerance.stage!r}]"):
            headline += (
                f" {tolerance.subject(count)} not finite, which is more than {tolerance.limit} allows."
            )
    if first == "['actions']":
        headline += " The policy gave an action that was not finite. The environment never received it."
    halts, streak = run.on_fault == "halt" or run.debug_nans, int(counters.skipped_in_a_row)
    if not halts and streak >= run.max_consecutive_skips:
        headline += f" That makes {streak} in a row (max_consecutive_skips)."
        halts = True
    elif not halts:
        if int(counters.skipped) != 1:
            return None
        headline += " Further skips are only counted."
    return _incident("nonfinite", number, headline, report, attempt, job, halts=halts)


def _quarantined(attempt: Attempt, number: int, job: Job) -> Incident | None:
    run, counters = job.settings.run, attempt.counters
    count, rate = int(attempt.update.tally.quarantined), float(counters.quarantine_rate)
    headline = f"{count:,} {plural('episode', count)} went non-finite in update {number}."
    halts = run.debug_nans or rate > run.max_quarantine_rate
    if rate > run.max_quarantine_rate:
        headline += (
            f" That makes {rate:.0%} of recent episodes; max_quarantine_rate is {run.max_quarantine_rate:g}."
        )
    elif not halts:
        if int(counters.quarantined) > count:
            return None
        headline += " Such episodes are quarantined: reset, charged for the blow-up, and counted."
    report = attempt.update.environment.report()
    return _incident("quarantine", number, headline, report, attempt, job, halts=halts)


def _left_out(kind: str, attempt: Attempt, number: int, job: Job) -> Incident | None:
    check, count = attempt.update.left_out[kind], int(attempt.update.tally.left_out[kind])
    if check.ok:
        return None
    tolerance, halts = job.algorithm.tolerates[kind], job.settings.run.debug_nans
    headline = f"{tolerance.subject(count)} not finite in update {number}."
    if not halts:
        if int(attempt.counters.left_out[kind]) > count:
            return None
        headline += f" {tolerance.handling}"
    return _incident(kind, number, headline, check.report(), attempt, job, halts=halts)


def _with_details(coarse: AuditReport, replicated: State) -> AuditReport:
    """Where the host can examine a leaf itself, its finding replaces the fingerprint's."""
    details = {leaf.path: leaf for leaf in audit(replicated, stacked=False).leaves}
    return dataclasses.replace(coarse, leaves=tuple(details.get(leaf.path, leaf) for leaf in coarse.leaves))


def _incident(
    kind: str,
    number: int,
    headline: str,
    report: AuditReport,
    attempt: Attempt | None,
    job: Job,
    *,
    halts: bool,
    suspect: State | None = None,
) -> Incident:
    """`attempt` starts from the last good state and leads to the fault. The replicas of `suspect` differ."""
    if kind == "quarantine":  # environments are not replicas, so there is no comparison to report
        details = "\n".join(f"  {leaf}" for leaf in report.leaves)
    else:
        details = "" if kind in job.algorithm.tolerates else str(report)
    diverged = {leaf.path for leaf in report.leaves if leaf.verdict == "diverged"}
    incident = Incident(
        kind=kind,
        update=number,
        halted=halts,
        devices=tuple(processes.name(device) for device in job.replica_devices),
        headline=headline,
        details=details,
        audit=report,
        replica_digests=replays.replica_digests(suspect, diverged),
        recorded=None,
    )
    if attempt is None:
        return incident
    steps = env_steps.first_break(attempt.state, attempt.result) if kind == "quarantine" else None
    counts = counted(attempt.counters)
    return dataclasses.replace(
        incident,
        recorded=replays.record(job, buffers.whole(attempt.result), attempt.update, report, suspect),
        evidence=Evidence(buffers.whole(attempt.state), attempt.batch, steps),
        counts={name: counts[name] for name in counts if name not in ("env_steps", "updates")},
    )
