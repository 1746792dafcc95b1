"""An incident: a fault's report, and the last good state to replay it from."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any, Self

import jax

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.sentinel import copies
from jaxrl_sentinel.training import store
from jaxrl_sentinel.training.checkpoints import numbered
from jaxrl_sentinel.training.faults import Fault
from jaxrl_sentinel.training.run_folder import RunFolder, read_json, write_json


class TrainingFault(FloatingPointError):
    """Training stopped at a non-finite update, a divergence, or too many quarantines."""

    def __init__(self, message: str, incident: Path | None = None, diagnosis: str = "") -> None:
        super().__init__(message)
        self.incident = incident
        """The incident's folder."""
        self.diagnosis = diagnosis
        """What the replay found. The message ends with it."""


@dataclasses.dataclass(frozen=True)
class Incident:
    path: Path

    @classmethod
    def record(cls, folder: RunFolder, fault: Fault, mesh: jax.sharding.Mesh) -> Self:
        earlier = numbered(folder.incidents)
        incident = cls(folder.incidents / "partial")  # renamed once it is whole
        shutil.rmtree(incident.path, ignore_errors=True)
        incident.path.mkdir(parents=True)
        suspects = {leaf.path for leaf in fault.report.leaves if leaf.verdict == "diverged"}
        report = {
            "kind": fault.kind,
            "update": fault.update,
            "halted": fault.halts,
            "devices": [str(device) for device in mesh.devices],
            "message": str(fault),
            "audit": fault.report.to_dict(),
            "replica_digests": {p: d for p, d in replica_digests(fault.suspect).items() if p in suspects},
            "locate": None,
            "replay": None,
        }
        write_json(incident.report, report)
        if fault.replay is not None:
            store.save(incident.path / "state", fault.replay.state)
            if fault.replay.batch is not None:
                store.save(incident.path / "batch", fault.replay.batch)
        return cls(incident.path.rename(folder.incidents / str(int(earlier[-1].name) + 1 if earlier else 1)))

    @property
    def report(self) -> Path:
        return self.path / "report.json"

    def read(self) -> dict[str, Any]:
        return read_json(self.report)

    def amend(self, findings: dict[str, Any]) -> None:
        write_json(self.report, self.read() | findings)

    def load(self, name: str, template: Any) -> Any:
        """The stored "state" or "batch", or None if there is none."""
        if not (self.path / name).exists():
            return None
        try:
            return store.rebuild(template, store.load(self.path / name))
        except store.DamagedError as error:
            raise UsageError(f"{self.path / name} is damaged ({error}).") from error


def replica_digests(state: State | None) -> dict[str, list[str]]:
    """A short digest of each replica of each leaf. A replay can then tell which of two replicas was wrong."""
    return {
        jax.tree_util.keystr(keys): [
            store.digest({"": copy.values})[:16] for copy in copies.groups(leaf, False)[0]
        ]
        for keys, leaf in jax.tree.leaves_with_path(state)
    }
