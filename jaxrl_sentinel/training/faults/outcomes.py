"""What an update gave, and what it ran on. An incident keeps both, so that a replay can be held to them."""

from typing import Any

import jax
import numpy as np

from jaxrl_sentinel.algorithms.state import State, Update
from jaxrl_sentinel.sentinel.audit import copies, remote
from jaxrl_sentinel.sentinel.audit.fingerprint import fingerprint
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.faults.detection import Fault
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.storage import store, versions


def record(fault: Fault, job: Job) -> dict[str, Any] | None:
    """Of the update that the incident replays. Every process must call this."""
    if fault.replay is None:
        return None
    return {
        "digests": digests(fault.replay.result, fault.replay.update),
        "setup": setup(job),
        "changed_replicas": _changed_replicas(fault, fault.replay.update),
    }


def digests(result: State, update: Update) -> dict[str, str]:
    """The step's own check stands for the learner, since it has a fingerprint of each replica as proposed."""
    parts = {
        "learner": update.after.table,
        "environments": (result.local, update.environment.table),
        "metrics": (update.metrics, update.tally),
    }
    return {name: _digest(tree) for name, tree in parts.items()}


def setup(job: Job) -> dict[str, Any]:
    """What else than the state and the code decides an update's bits."""
    device = job.mesh.local_devices[0]
    return {
        "devices": job.mesh.size,
        "device_kind": device.device_kind,
        "deterministic": devices.is_deterministic(device),
        "lanes": job.uses_lanes,
        "matmul_precision": job.settings.run.matmul_precision,
    } | versions.installed()


def _digest(tree: Any) -> str:
    """All NaNs count alike, since their bits vary by operation."""
    leaves = {
        path: np.where(np.isnan(x), np.array(np.nan, x.dtype), x) if copies.is_inexact(x) else x
        for path, x in store.flatten(jax.tree.leaves(tree)).items()
    }
    return store.digest(leaves)[:16]


def _changed_replicas(fault: Fault, update: Update) -> list[int]:
    """Those whose learner no longer has the fingerprints with which it passed the check of `update`.

    No kernel ran on it in between, so this needs neither a majority nor a replay that repeats.
    """
    if fault.kind != "diverged" or update.after.report().verdict == "diverged":
        return []
    check = update.after if update.after.ok else update.before
    passed = dict(zip(check.paths, np.asarray(check.table)[0, :, 0].tolist(), strict=True))
    differing = {leaf.path for leaf in fault.report.leaves if leaf.path.startswith(".learner")}
    changed = {
        copy.replica
        for keys, leaf in jax.tree.leaves_with_path(fault.suspect)
        if (path := jax.tree_util.keystr(keys)) in differing
        for copy in remote.groups(leaf, False)[0]
        if int(fingerprint(copy.values)) != passed[path]
    }
    # If all did, the state may come from a second run of the update, after a rollback.
    return sorted(changed) if len(changed) < len(check.table) else []
