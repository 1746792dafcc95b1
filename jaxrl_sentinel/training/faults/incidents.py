"""An incident: a fault's report, and the last good state to replay it from."""

import dataclasses
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

import jax

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.sentinel import processes
from jaxrl_sentinel.sentinel.audit import remote
from jaxrl_sentinel.training.faults import env_steps, outcomes
from jaxrl_sentinel.training.faults.detection import Fault
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.storage import store
from jaxrl_sentinel.training.storage.checkpoints import numbered
from jaxrl_sentinel.training.storage.durable import put_in_place
from jaxrl_sentinel.training.storage.run_folder import RunFolder, read_json, write_json

KEPT = 10
"""The first, which often set off the others, and the newest."""


class TrainingFault(FloatingPointError):
    """Training stopped at a non-finite update, a divergence, or too many quarantines.

    The run's last good state is saved, and the message holds the diagnosis.

    Args:
        message: what happened, followed by the diagnosis.
        incident: the incident's folder, which `jaxrl-sentinel explain` takes.
        diagnosis: what the replay found, such as the line that made a NaN.

    Example:
        >>> import jaxrl_sentinel as js
        >>> def train_or_explain(env):
        ...     try:
        ...         return js.train(env)
        ...     except js.TrainingFault as fault:
        ...         print(fault.diagnosis, fault.incident)
    """

    def __init__(self, message: str, incident: Path | None = None, diagnosis: str = "") -> None:
        super().__init__(message)
        self.incident = incident
        self.diagnosis = diagnosis


@dataclasses.dataclass(frozen=True)
class Incident:
    path: Path

    @classmethod
    def record(cls, folder: RunFolder, report: dict[str, Any], trees: dict[str, store.Leaves]) -> Self:
        earlier = numbered(folder.incidents)
        draft = cls(folder.incidents / "partial")  # renamed once it is whole
        shutil.rmtree(draft.path, ignore_errors=True)
        draft.path.mkdir(parents=True)
        write_json(draft.report, report)
        for name, leaves in trees.items():
            store.save(draft.path / name, leaves)
        incident = cls(
            put_in_place(draft.path, folder.incidents / str(int(earlier[-1].name) + 1 if earlier else 1))
        )
        for old in numbered(folder.incidents)[1 : 1 - KEPT]:
            shutil.rmtree(old)
        return incident

    @property
    def report(self) -> Path:
        return self.path / "report.json"

    def read(self) -> dict[str, Any]:
        return read_json(self.report)

    def amend(self, findings: dict[str, Any]) -> None:
        write_json(self.report, self.read() | findings)

    def load(self, name: str, template: Any) -> Any:
        """The stored "state" or "batch", or None if there is none."""
        leaves = self._leaves(name)
        return None if leaves is None else store.rebuild(template, leaves)

    def load_break(self) -> env_steps.Break | None:
        """The steps that one of its quarantined episodes kept, if the environments run in JAX."""
        leaves = self._leaves("steps")
        return None if leaves is None else env_steps.Break(*leaves.values())

    def _leaves(self, name: str) -> store.Leaves | None:
        if not (self.path / name).exists():
            return None
        try:
            return store.load(self.path / name)
        except store.DamagedError as error:
            raise UsageError(f"{self.path / name} is damaged ({error}).") from error


def describe(fault: Fault, job: Job) -> dict[str, Any]:
    """The contents of `report.json`. Every process must call this."""
    suspects = {leaf.path for leaf in fault.report.leaves if leaf.verdict == "diverged"}
    return {
        "kind": fault.kind,
        "update": fault.update,
        "halted": fault.halts,
        "devices": [processes.name(device) for device in job.mesh.devices],
        "message": str(fault),
        "audit": fault.report.to_dict(),
        "replica_digests": replica_digests(fault.suspect, suspects),
        "recorded": outcomes.record(fault, job),
        "locate": None,
        "replay": None,
        "diagnosis": None,
    }


def evidence(fault: Fault) -> dict[str, store.Leaves]:
    """Every process must call this."""
    if (attempt := fault.replay) is None:
        return {}
    broke = env_steps.first_break(attempt.state, attempt.result) if fault.kind == "quarantine" else None
    trees = {"state": attempt.state, "batch": attempt.batch, "steps": broke}
    return {name: store.flatten(tree) for name, tree in trees.items() if tree is not None}


def replica_digests(state: State | None, paths: Collection[str]) -> dict[str, list[str]]:
    """A short digest of each replica of these leaves. A replay can then tell which of two was wrong."""
    return {
        path: [store.digest({"": copy.values})[:16] for copy in remote.groups(leaf, False)[0]]
        for keys, leaf in jax.tree.leaves_with_path(state)
        if (path := jax.tree_util.keystr(keys)) in paths
    }
