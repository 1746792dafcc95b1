"""An incident: what went wrong, the last good state to replay it from, and what the replay found.

Only this module reads or writes an incident's folder, apart from its `repro` script.
"""

import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.sentinel.audit import AuditReport
from jaxrl_sentinel.sentinel.divergence import DivergenceReport
from jaxrl_sentinel.sentinel.locate import Diagnosis
from jaxrl_sentinel.sentinel.report import from_json, to_json
from jaxrl_sentinel.training.storage import store
from jaxrl_sentinel.training.storage.checkpoints import numbered
from jaxrl_sentinel.training.storage.durable import put_in_place
from jaxrl_sentinel.training.storage.run_folder import RunFolder, read_json, write_json

KEPT = 10
"""The first, which often set off the others, and the newest."""
_REPORT = "report.json"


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


class Break(NamedTuple):
    """The steps that one quarantined episode kept: its environment's row of `KeptSteps`, on the host."""

    steps: np.ndarray
    start_key: np.ndarray
    environment: np.ndarray


class Evidence(NamedTuple):
    """What a replay starts from."""

    state: State
    """The last good one."""
    batch: PyTree
    """The update's, if the environments run on the host."""
    steps: Break | None
    """For a quarantine of environments that run in JAX."""


@dataclasses.dataclass(frozen=True)
class Recorded:
    """What an update gave, and what it ran on, so that a replay can be held to both."""

    digests: dict[str, str]
    setup: dict[str, object]
    changed_replicas: tuple[int, ...] = ()
    """Those that changed after they had passed the update's check."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replay:
    """What running the update again showed, and how far that can be trusted."""

    recurs: bool
    """Whether any of the runs had the fault."""
    exact: bool | None = None
    """Whether every run gave the recorded update, bit for bit. None if the incident has no such record."""
    differs: tuple[str, ...] = ()
    """The parts of the update in which some run did not."""
    repeats: bool
    """Whether the runs gave the same bits as each other."""
    deterministic: bool
    """Whether the devices promise that, in training and now."""
    changes: tuple[str, ...] = ()
    """How the setup differs from that of training."""
    suspect: Literal["program", "machine"] | None = None
    stage: str | None = None
    """If a divergence recurs: the first stage whose result differs between replicas."""
    replicas: tuple[int, ...] = ()
    """If it does not: the replicas that held another value."""
    devices: tuple[str, ...] = ()
    one_step: bool = False
    """Whether one step of one environment was replayed, and not the whole update."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Incident:
    """One fault. Detection gives the first fields, recording its `path`, and a replay the rest."""

    kind: str
    """One of "nonfinite", "diverged", "quarantine", "debug_nans", or a kind in `Algorithm.tolerates`."""
    update: int
    """Counted from 1."""
    halted: bool
    devices: tuple[str, ...]
    headline: str
    details: str
    """The other lines of its `message`."""
    audit: AuditReport
    replica_digests: Mapping[str, list[str]]
    """Of each replica of each diverged leaf. A replay can then tell which of two was wrong."""
    recorded: Recorded | None
    evidence: Evidence | None = dataclasses.field(default=None, repr=False)
    """None if there is no good state, or it has not been loaded."""
    counts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """What the run had set aside by the end of the update. It is for the summary, and is not stored here."""

    path: Path = Path()

    locate: Diagnosis | DivergenceReport | None = None
    replay: Replay | None = None
    diagnosis: str | None = None

    @property
    def message(self) -> str:
        return f"{self.headline}\n{self.details}" if self.details else self.headline

    @property
    def how_to_ask(self) -> str:
        return f"To find the cause, run: jaxrl-sentinel explain {self.path}"

    def to_dict(self) -> dict[str, Any]:
        """The contents of `report.json`."""
        return {
            "kind": self.kind,
            "update": self.update,
            "halted": self.halted,
            "devices": list(self.devices),
            "message": self.message,
            "audit": self.audit.to_dict(),
            "replica_digests": dict(self.replica_digests),
            "recorded": to_json(self.recorded),
            "locate": to_json(self.locate),
            "replay": to_json(self.replay),
            "diagnosis": self.diagnosis,
        }

    @classmethod
    def read(cls, path: Path) -> Self:
        """The incident in this folder, of any release, without its evidence."""
        told = read_json(path / _REPORT)
        try:
            headline, _, details = told["message"].partition("\n")
            recorded, found, replay = (told.get(key) or None for key in ("recorded", "locate", "replay"))
            finding: type[Diagnosis | DivergenceReport]
            finding = DivergenceReport if told["kind"] == "diverged" else Diagnosis
            return cls(
                kind=told["kind"],
                update=told["update"],
                halted=told["halted"],
                devices=tuple(told["devices"]),
                headline=headline,
                details=details,
                audit=from_json(AuditReport, told["audit"]),
                replica_digests=told["replica_digests"],
                recorded=recorded and from_json(Recorded, recorded),
                path=path,
                locate=found and from_json(finding, found),
                replay=replay and from_json(Replay, replay),
                diagnosis=told.get("diagnosis"),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{path / _REPORT} is damaged ({error!r}).") from error

    def amended(self, **findings: Any) -> Self:
        """A copy with these fields changed, which is written to its folder."""
        incident = dataclasses.replace(self, **findings)
        incident._write(incident.path)
        return incident

    def _write(self, folder: Path) -> None:
        write_json(folder / _REPORT, self.to_dict())

    def record(self, folder: RunFolder, arrays: Mapping[str, store.Leaves]) -> Path:
        """Makes its folder, with the `arrays` of its evidence, and removes those that are too many."""
        earlier = numbered(folder.incidents)
        draft = folder.incidents / "partial"  # renamed once it is whole
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        self._write(draft)
        for name, leaves in arrays.items():
            store.save(draft / name, leaves)
        number = int(earlier[-1].name) + 1 if earlier else 1
        path = put_in_place(draft, folder.incidents / str(number))
        for old in numbered(folder.incidents)[1 : 1 - KEPT]:
            shutil.rmtree(old)
        return path

    def arrays(self) -> dict[str, store.Leaves]:
        """Its evidence, on the host. Every process must call this."""
        trees = self.evidence._asdict() if self.evidence else {}
        return {name: store.flatten(tree) for name, tree in trees.items() if tree is not None}

    def load_evidence(self, state_template: State, batch_template: PyTree) -> Evidence | None:
        """From its folder, onto the devices that the templates name. None if there was no good state."""
        state, batch, steps = map(self._leaves, Evidence._fields)
        if state is None:
            return None
        return Evidence(
            store.rebuild(state_template, state),
            None if batch is None else store.rebuild(batch_template, batch),
            None if steps is None else Break(*steps.values()),
        )

    def _leaves(self, name: str) -> store.Leaves | None:
        if not (self.path / name).exists():
            return None
        try:
            return store.load(self.path / name)
        except store.DamagedError as error:
            raise UsageError(f"{self.path / name} is damaged ({error}).") from error


def is_incident(path: Path) -> bool:
    """Whether the folder holds one. Later incidents may have pushed it out."""
    return (path / _REPORT).is_file()
