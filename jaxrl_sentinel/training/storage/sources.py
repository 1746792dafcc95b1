"""`sources.json`: where a run's own code lies, seen from the run folder, and a digest of each file."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxrl_sentinel import user_code
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage.durable import write_atomically

_FILE = "sources.json"

Digests = dict[Path, str]


def digests(files: Iterable[Path]) -> Digests:
    return {file: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def record(run_dir: Path, files: Digests) -> None:
    entries = [
        {"path": os.path.relpath(file, run_dir.absolute()), "absolute": str(file), "sha256": digest}
        for file, digest in files.items()
    ]
    write_atomically(run_dir / _FILE, json.dumps(entries, indent=2) + "\n")


def relocated(run_dir: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, naming any files that were moved or copied along with the run folder.

    The run folder's path is taken as it is written, since a project's `runs` may be a link to another disk.
    """
    moved = {
        entry["absolute"]: Path(os.path.normpath(run_dir.absolute() / entry["path"]))
        for entry in _read(run_dir) or ()
    }

    def found(value: Any) -> Any:
        file, _, name = value.rpartition(":") if user_code.names_code(value) else ("", "", "")
        return f"{moved[file]}:{name}" if file in moved and moved[file].is_file() else value

    return {name: found(value) for name, value in settings.items()}


def warn_of_changes(run_dir: Path, files: Digests, sink: Sink) -> None:
    """A run from an earlier release has no digests, so nothing can be said of it."""
    if (entries := _read(run_dir)) is not None:
        known = {entry["sha256"] for entry in entries}
        for file in (file for file, digest in files.items() if digest not in known):
            sink.warning(
                "code",
                f"{file} has changed since the run last trained (its SHA-256 now starts {files[file][:8]}). "
                "The new code is in use.",
            )


def _read(run_dir: Path) -> list[dict[str, str]] | None:
    try:
        entries = json.loads((run_dir / _FILE).read_bytes())
        return [{key: str(entry[key]) for key in ("path", "absolute", "sha256")} for entry in entries]
    except (KeyError, OSError, TypeError, ValueError):
        return None
