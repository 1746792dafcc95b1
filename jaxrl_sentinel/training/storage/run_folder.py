"""The layout of a run folder, and its small files: `config.toml`, `summary.json` and `metrics.jsonl`."""

import contextlib
import json
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import filelock
import tomli_w

from jaxrl_sentinel import user_code
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training.settings import config_file
from jaxrl_sentinel.training.sinks.base import Row
from jaxrl_sentinel.training.storage import format_1, trust, versions
from jaxrl_sentinel.training.storage.checkpoints import Checkpoints
from jaxrl_sentinel.training.storage.durable import write_atomically

FORMAT_VERSION = 2
_SEED = "seed-"

PathLike = str | os.PathLike[str]
Status = Literal["finished", "interrupted", "fault", "stalled"]


def output_file(given: PathLike | None, default: Path) -> Path:
    """Where a command should write its result."""
    path = Path(given).expanduser() if given else default
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file, as in {path / default.name}.")
    return path


def write_output(path: Path, contents: str | bytes, flag: str = "--out") -> None:
    try:
        write_atomically(path, contents)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another file with {flag}.") from error


def write_json(path: Path, data: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(data, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error


def _new_path(env: str) -> str:
    name = re.sub(r"\W", "", env.rpartition(":")[2])
    path = stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    while Path(path).exists():
        path = f"{stem}-{os.urandom(2).hex()}"
    return path


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.toml"
        self.summary = self.path / "summary.json"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.incidents = self.path / "incidents"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._lock = self.path / ".lock"

    @classmethod
    def unused(cls, path: PathLike | None, env: str) -> Self:
        """A folder for a new run. Nothing is written until it is `claimed`."""
        folder = cls(path or _new_path(env))
        folder.require_empty()
        return folder

    @classmethod
    def unused_for_seeds(cls, path: PathLike | None, env: str, seeds: Iterable[int]) -> list[Self]:
        """Likewise, one within `path` for each seed. Other seeds may be there already."""
        parent = cls(path or _new_path(env))
        if parent.config.exists():
            parent.require_empty()
        return [cls.unused(parent.of_seed(seed).path, env) for seed in seeds]

    def of_seed(self, seed: int) -> Self:
        return type(self)(self.path / f"{_SEED}{seed}")

    @property
    def is_sweep(self) -> bool:
        return not self.config.exists() and bool(self.seeds_within())

    @property
    def is_one_seed(self) -> bool:
        return bool(re.fullmatch(rf"{_SEED}\d+", self.path.resolve().name))

    def seeds_within(self) -> list[Path]:
        """The runs that `--seeds` made in this folder."""
        found = (config.parent for config in self.path.glob(f"{_SEED}*/{self.config.name}"))
        return sorted(found, key=lambda path: (len(path.name), path.name))

    @classmethod
    def existing(cls, path: PathLike) -> Self:
        folder = cls(path)
        version = folder.read_summary().get("format_version", FORMAT_VERSION)
        if version not in range(1, FORMAT_VERSION + 1):
            raise UsageError(
                f"{folder.path} has format_version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade jaxrl-sentinel."
            )
        if not folder.config.is_file():
            hint = "".join(f" Name one of its seeds, such as {one}." for one in folder.seeds_within()[:1])
            raise UsageError(f"{folder.path} is not a run folder: it has no config.toml.{hint}")
        return folder

    def require_empty(self) -> None:
        if self.config.exists():
            raise UsageError(
                f"{self.path} already holds a run. Choose another folder, or continue it with: "
                f"jaxrl-sentinel resume {self.path.parent if self.is_one_seed else self.path}"
            )
        if self.path.exists() and (not self.path.is_dir() or set(self.path.iterdir()) - {self._lock}):
            raise UsageError(f"{self.path} exists and is not an empty folder. Choose another.")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out. The system drops the lock if the process is killed."""
        lock = filelock.FileLock(self._lock, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise UsageError(f"Another process is training in {self.path}.") from error
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"Cannot write to {self.path}: {error.strerror or error}. Earlier checkpoints are intact. "
                f"Once the folder can be written to, run: jaxrl-sentinel resume {self.path}"
            ) from error

    def stored_settings(self) -> dict[str, Any]:
        """To show or to compare. To load the code that they name, use `read_settings`."""
        return format_1.migrated(config_file.read(self.config), self.read_summary())

    def vetted(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return trust.vetted(self.path, stored, self.path.resolve().parent if self.is_one_seed else self.path)

    def read_settings(self, changes: Mapping[str, Any], may_change: Collection[str] = ()) -> dict[str, Any]:
        """The stored settings, with the changes that are not None. A user's own code can be given again."""
        stored = self.vetted(self.stored_settings())
        made = {name: value for name, value in changes.items() if value is not None}
        allowed = [*may_change, *(name for name, value in stored.items() if user_code.names_code(value))]
        fixed = sorted(made.keys() - allowed)
        if fixed:
            others = f" These can: {', '.join(allowed)}." if allowed else ""
            raise UsageError(f"{', '.join(fixed)} cannot change once a run has started.{others}")
        return stored | made

    def begin(self, settings: dict[str, Any], facts: dict[str, Any]) -> None:
        """From here until the run says otherwise, the summary is that of an interrupted run."""
        write_atomically(self.config, tomli_w.dumps(settings))
        untrained = {"env_steps": 0, "quarantined": 0, "eval/episode_reward": None, "state_digest": None}
        self.update_summary("interrupted", untrained | {"warnings": []} | self.read_summary() | facts)

    def read_rows(self) -> list[Row]:
        rows = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(ValueError):  # a line torn by a kill
                rows.append(json.loads(line))
        return rows

    def rows_up_to(self, env_steps: int) -> list[Row]:
        """The rows that still hold for a run which continues from `env_steps`."""
        return [row for row in self.read_rows() if env_steps and row["env_steps"] <= env_steps]

    def read_spec(self) -> Spec:
        spec = read_json(self.summary).get("spec")
        if spec is None:
            raise UsageError(f"{self.summary} has lost its spec. `jaxrl-sentinel resume` writes it again.")
        shapes = (name for name in ("observation_shape", "action_size") if isinstance(spec[name], list))
        return Spec(**spec | {name: tuple(spec[name]) for name in shapes})

    def read_summary(self) -> dict[str, Any]:
        """Empty if the file is missing or damaged. Resuming writes it again."""
        try:
            return read_json(self.summary)
        except UsageError:
            return {}

    def add_to_summary(self, facts: dict[str, Any]) -> None:
        write_json(self.summary, self.read_summary() | facts)

    def update_summary(self, status: Status, facts: dict[str, Any]) -> None:
        header = {"format_version": FORMAT_VERSION, "status": status}
        write_json(
            self.summary, header | self.read_summary() | facts | header | {"versions": versions.installed()}
        )
