"""`sources.json`: where a run's own code lies, seen from the run folder, and a digest of each file."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage.durable import write_atomically

FILE = "sources.json"

Digests = dict[Path, str]


class Source(NamedTuple):
    path: str
    """From the run folder."""
    absolute: str
    sha256: str


def digests(files: Iterable[Path]) -> Digests:
    return {file: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def record(run_dir: Path, files: Digests) -> None:
    entries = [
        Source(os.path.relpath(file, run_dir.absolute()), str(file), digest)._asdict()
        for file, digest in files.items()
    ]
    write_atomically(run_dir / FILE, json.dumps(entries, indent=2) + "\n")


def read(run_dir: Path) -> list[Source] | None:
    """None if the file is damaged, or the run is older than it."""
    try:
        entries = json.loads((run_dir / FILE).read_bytes())
        return [Source(*(str(entry[key]) for key in Source._fields)) for entry in entries]
    except (KeyError, OSError, TypeError, ValueError):
        return None


def changed(run_dir: Path, files: Digests) -> list[Path]:
    """The files that are not as they were when the run last trained, as far as that is known."""
    entries = read(run_dir)
    if entries is None:
        return []
    known = {entry.sha256 for entry in entries}
    return [file for file, digest in files.items() if digest not in known]


def warn_of_changes(run_dir: Path, files: Digests, sink: Sink) -> None:
    for file in changed(run_dir, files):
        sink.warning(
            "code",
            f"{file} has changed since the run last trained (its SHA-256 now starts {files[file][:8]}). "
            "The new code is in use.",
        )
