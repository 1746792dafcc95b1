"""Runs an incident's update again, and holds the result to what was recorded in training.

Every process must make the same calls.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping

import jax
import numpy as np

from jaxrl_sentinel.algorithms.state import State, Update
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.audit import AuditReport, fingerprint, replicas
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.faults.incidents import Evidence, Incident, Recorded, Replay
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.storage import store, versions

RUNS = 3

_DOCTOR = "`jaxrl-sentinel doctor` tests whether this machine's kernels repeat."
_FLAG = f"To make a GPU repeat itself, set XLA_FLAGS={devices.DETERMINISM_FLAG} for training and for explain."


def record(job: Job, result: State, update: Update, report: AuditReport, suspect: State | None) -> Recorded:
    """Of the update that an incident replays. `report` is the audit of `suspect`, if there is one."""
    return Recorded(_digests(result, update), _setup(job), _changed_replicas(update, report, suspect))


def run(job: Job, incident: Incident, evidence: Evidence) -> Replay:
    """Runs the very program that training ran. For a divergence, it also finds the stage or the replicas."""
    seen, recurs = [], False
    for _ in range(RUNS):
        result, update = job.step(evidence.state, evidence.batch)
        job.wait_for(update.nonfinite_sum, "replaying an update")
        seen.append(_digests(result, update))
        recurs |= _has_fault(incident.kind, job, result, update)
        result = result.replicated  # so that its buffer does not stand beside the next run's
    recorded, now = incident.recorded or _guessed(incident), _setup(job)
    then, digests = recorded.setup, recorded.digests
    differs = tuple(part for part in digests if any(own[part] != digests[part] for own in seen))
    replay = Replay(
        recurs=recurs,
        exact=not differs if digests else None,
        differs=differs,
        repeats=all(own == seen[0] for own in seen),
        deterministic=bool(then["deterministic"] and now["deterministic"]),
        changes=_changes(then, now),
    )
    diverged = incident.kind == "diverged"
    if recurs:
        stage = _parting_stage(job, evidence) if diverged else None
        return dataclasses.replace(replay, suspect="program", stage=stage)
    # An exact replay without the fault shows that the update was sound, and its result was damaged later.
    # That does not hold for debug_nans, whose record is of a second run.
    damaged = replay.exact and incident.kind != "debug_nans"
    if damaged or recorded.changed_replicas or not _doubt(replay):
        replay = dataclasses.replace(replay, suspect="machine")
    if not diverged:
        return replay
    wrong = recorded.changed_replicas or tuple(sorted(_unlike(result, incident) or _outvoted(incident)))
    return dataclasses.replace(replay, replicas=wrong, devices=tuple(incident.devices[i] for i in wrong))


def describe(replay: Replay) -> str:
    """Whether it was exact, and if not, why and what to do."""
    if replay.exact:
        return "The replay was exact: it gave the recorded update, bit for bit."
    if replay.exact is None:
        text = "The incident does not record its update, so the replay may be inexact."
    else:
        *others, last = (f"the {part}" for part in replay.differs)
        parts = f"{', '.join(others)} and {last}" if others else last
        text = f"The replay was inexact: it differs from the recorded update in {parts}."
    doubt = _doubt(replay)
    if doubt:
        text += f" {doubt}"
    if not replay.repeats:
        return f"{text}\n{_FLAG} {_DOCTOR}"
    return text if replay.deterministic else f"{text}\n{_FLAG}"


def replica_digests(state: State | None, paths: Collection[str]) -> dict[str, list[str]]:
    """A short digest of each replica of these leaves."""
    return {path: [store.digest({"": x})[:16] for x in held] for path, held in _replicas_at(state, paths)}


def _doubt(replay: Replay) -> str | None:
    """Why a sound machine might not give what it gave in training."""
    if not replay.repeats:
        return f"The update does not repeat: {RUNS} runs from the same state did not agree."
    if replay.changes:
        return f"The setup has changed: {'; '.join(replay.changes)}."
    return None if replay.deterministic else "A GPU's kernels need not repeat."


def _digests(result: State, update: Update) -> dict[str, str]:
    """The step's own check stands for the learner, since it has a fingerprint of each replica as proposed."""
    parts = {
        "learner": update.after.table,
        "environments": (result.local, update.environment.table),
        "metrics": (update.metrics, update.tally),
    }
    return {name: _digest(tree) for name, tree in parts.items()}


def _setup(job: Job) -> dict[str, object]:
    """What else than the state and the code decides an update's bits."""
    device = job.mesh.local_devices[0]
    return {
        "devices": job.mesh.size,
        "seeds_at_once": job.seeds_at_once,
        "device_kind": device.device_kind,
        "deterministic": devices.is_deterministic(device),
        "lanes": job.uses_lanes,
        "matmul_precision": job.settings.run.matmul_precision,
    } | versions.installed()


def _digest(tree: PyTree) -> str:
    """All NaNs count alike, since their bits vary by operation."""
    leaves = {
        path: np.where(np.isnan(x), np.array(np.nan, x.dtype), x) if is_float(x.dtype) else x
        for path, x in store.flatten(jax.tree.leaves(tree)).items()
    }
    return store.digest(leaves)[:16]


def _has_fault(kind: str, job: Job, result: State, update: Update) -> bool:
    """All processes get the same answer."""
    if kind == "diverged":  # the step checks the counters only before an update
        return "diverged" in (update.after.report().verdict, job.audit(result).verdict)
    if kind == "debug_nans":
        return any(job.processes.share(_holds_nan(result.local)))
    checks = {"nonfinite": update.after, "quarantine": update.environment} | update.left_out
    return checks[kind].report().verdict != "healthy"


def _holds_nan(tree: PyTree) -> bool:
    """On this process's devices."""
    floats = (leaf for leaf in jax.tree.leaves(tree) if is_float(leaf.dtype))
    return any(np.isnan(np.asarray(shard.data)).any() for leaf in floats for shard in leaf.addressable_shards)


def _guessed(incident: Incident) -> Recorded:
    """Format 1 may lack the record, and then only the names of the devices are known."""
    on_gpus = any(re.match("cuda|rocm|gpu", name) for name in incident.devices)
    return Recorded({}, {"devices": len(incident.devices), "deterministic": not on_gpus})


def _changes(then: Mapping[str, object], now: Mapping[str, object]) -> tuple[str, ...]:
    shared = (name for name in then if name in now and name != "deterministic")
    return tuple(f"{name} was {then[name]}, and is {now[name]}" for name in shared if then[name] != now[name])


def _replicas_at(state: State | None, paths: Collection[str]) -> Iterator[tuple[str, list[np.ndarray]]]:
    for keys, leaf in jax.tree.leaves_with_path(state):
        path = jax.tree_util.keystr(keys)
        if path in paths:
            yield path, replicas(leaf)


def _changed_replicas(update: Update, report: AuditReport, suspect: State | None) -> tuple[int, ...]:
    """Those whose learner no longer has the fingerprints with which it passed the check of `update`.

    No kernel ran on it in between, so this needs neither a majority nor a replay that repeats.
    """
    if suspect is None or report.verdict != "diverged" or update.after.report().verdict == "diverged":
        return ()
    check = update.after if update.after.ok else update.before
    passed = dict(zip(check.paths, np.asarray(check.table)[0, :, 0].tolist(), strict=True))
    differing = {leaf.path for leaf in report.leaves if leaf.path.startswith(".learner")}
    changed = {
        replica
        for path, held in _replicas_at(suspect, differing)
        for replica, values in enumerate(held)
        if int(fingerprint(values)) != passed[path]
    }
    # If all did, the state may come from a second run of the update, after a rollback.
    return tuple(sorted(changed)) if len(changed) < len(check.table) else ()


def _unlike(result: State, incident: Incident) -> set[int]:
    """The replicas that held something else than the replay gives, where another held just that."""
    right = replica_digests(result.replicated, incident.replica_digests)
    return {
        replica
        for path, digests in incident.replica_digests.items()
        if right[path][0] in digests
        for replica, digest in enumerate(digests)
        if digest != right[path][0]
    }


def _outvoted(incident: Incident) -> set[int]:
    return {i for leaf in incident.audit.leaves if leaf.verdict == "diverged" for i in leaf.replicas}


def _parting_stage(job: Job, evidence: Evidence) -> str:
    """Stages repeat for each minibatch, so the earliest repeat decides, and then the order of the stages."""
    inspect = job.inspector(lambda proposal: proposal.diagnostics.fingerprints)
    found = jax.device_get(devices.gathered(inspect(evidence.state, evidence.batch)))
    partings = {}
    for stage, fingerprints in found.items():
        differs = np.atleast_1d((fingerprints != fingerprints[0]).any(axis=0))
        if differs.any():
            partings[stage] = differs.argmax()
    return min(partings, key=partings.__getitem__, default="the new learner state")
