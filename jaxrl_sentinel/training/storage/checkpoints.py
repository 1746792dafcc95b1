"""A run's checkpoints: one folder each, named by its environment steps."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage import store

KEPT = 3


def numbered(parent: Path) -> list[Path]:
    """The subfolders that are named by a number, lowest first."""
    return sorted(
        (path for path in parent.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name)
    )


class Checkpoint(NamedTuple):
    path: Path
    leaves: store.Leaves


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, env_steps: int, leaves: store.Leaves) -> Path:
        """Earlier ones are pruned only once this one has been read back."""
        target = self.folder / str(env_steps)
        if not target.exists():
            store.save(target, leaves)
        for old in [*numbered(self.folder)[:-KEPT], *self.folder.glob("*.partial")]:
            shutil.rmtree(old)
        return target

    def newest(self, sink: Sink) -> Checkpoint | None:
        """The newest checkpoint that is intact, or None if none was ever written."""
        paths = numbered(self.folder)
        for path in reversed(paths):
            try:
                return Checkpoint(path, store.load(path))
            except store.DamagedError as error:
                sink.warning("checkpoint", f"Checkpoint {path} is damaged ({error}), and is passed over.")
        if paths:
            raise UsageError(f"Every checkpoint in {self.folder} is damaged.")
        return None

    def require_newest(self, sink: Sink) -> Checkpoint:
        found = self.newest(sink)
        if found is None:
            raise UsageError(f"There is no checkpoint in {self.folder} yet.")
        return found

    def set_aside_after(self, env_steps: int) -> None:
        """Renames the damaged checkpoints that a resumed run is about to write again."""
        for path in numbered(self.folder):
            if int(path.name) > env_steps:
                path.rename(Path(tempfile.mkdtemp(prefix="damaged-", dir=self.folder)) / path.name)
