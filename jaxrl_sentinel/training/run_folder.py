"""The layout of a run folder, and its two small files: `config.toml` and `summary.json`."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

import filelock
import tomli_w

from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training import config_file, versions
from jaxrl_sentinel.training.checkpoints import Checkpoints
from jaxrl_sentinel.training.settings import OWN_PARTS, Settings

FORMAT_VERSION = 1

Status = Literal["finished", "interrupted", "fault", "stalled"]


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def write_json(path: Path, data: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(data, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.toml"
        self.summary = self.path / "summary.json"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.incidents = self.path / "incidents"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._lock = self.path / ".lock"

    @classmethod
    def unused(cls, path: str | os.PathLike[str] | None, env: str) -> Self:
        """A folder for a new run. Nothing is written until it is `claimed`."""
        if path is None:
            name = re.sub(r"\W", "", env.rpartition(":")[2])
            path = stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
            while Path(path).exists():
                path = f"{stem}-{os.urandom(2).hex()}"
        folder = cls(path)
        folder.require_empty()
        return folder

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Self:
        folder = cls(path)
        version = folder.read_summary().get("format_version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise UsageError(
                f"{folder.path} has format_version {version}, and this release reads {FORMAT_VERSION}. "
                "Upgrade jaxrl-sentinel."
            )
        if not folder.config.is_file():
            raise UsageError(f"{folder.path} is not a run folder: it has no config.toml.")
        return folder

    def require_empty(self) -> None:
        if self.config.exists():
            raise UsageError(
                f"{self.path} already holds a run. Choose another folder, or continue it with: "
                f"jaxrl-sentinel resume {self.path}"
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

    def read_settings(self, **changes: Any) -> Settings:
        """Changes that are None are not made."""
        made = {name: value for name, value in changes.items() if value is not None}
        stored = config_file.read(self.config)
        for name in made.keys() & OWN_PARTS:
            if not re.search("[:<]", str(stored.get(name))):
                raise UsageError(f"{name} cannot change: this run did not have one of your own.")
        return Settings.parse(stored | made)

    def begin(self, settings: Settings, spec: Spec) -> None:
        """From here until the run says otherwise, the summary is that of an interrupted run."""
        write_atomically(self.config, tomli_w.dumps(settings.to_dict()))
        untrained = {"env_steps": 0, "quarantined": 0, "eval/episode_reward": None, "state_digest": None}
        self.update_summary("interrupted", untrained | self.read_summary() | {"spec": spec._asdict()})

    def read_spec(self) -> Spec:
        spec = read_json(self.summary)["spec"]
        return Spec(**spec | {"observation_shape": tuple(spec["observation_shape"])})

    def read_summary(self) -> dict[str, Any]:
        """Empty if the file is missing or damaged. Resuming writes it again."""
        try:
            return read_json(self.summary)
        except UsageError:
            return {}

    def update_summary(self, status: Status, facts: dict[str, Any]) -> None:
        header = {"format_version": FORMAT_VERSION, "status": status}
        write_json(
            self.summary, header | self.read_summary() | facts | header | {"versions": versions.installed()}
        )
