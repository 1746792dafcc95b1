"""`sources.json`: where a run's own code lies, seen from the run folder, and a digest of each file.

A copy of each is kept too, only to be read. It is named by its digest, and not as Python names a module.
"""

import contextlib
import importlib.util
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage.durable import write_atomically
from jaxrl_sentinel.user_files import File, Files

FILE, COPIES = "sources.json", "source-texts"


class Source(NamedTuple):
    path: str
    """From the run folder."""
    absolute: str
    sha256: str
    is_as_loaded: bool = True


def record(run_dir: Path, files: Files) -> None:
    entries = []
    for path, file in files.items():
        (run_dir / COPIES).mkdir(exist_ok=True)
        write_atomically(run_dir / COPIES / f"{file.sha256}.txt", file.contents)
        relative = os.path.relpath(path, run_dir.absolute())
        entries.append(Source(relative, str(path), file.sha256, file.is_as_loaded)._asdict())
    write_atomically(run_dir / FILE, json.dumps(entries, indent=2) + "\n")


def read(run_dir: Path) -> list[Source] | None:
    """None if the file is damaged, or the run is older than it."""
    try:
        return parse(json.loads((run_dir / FILE).read_bytes()))
    except (OSError, ValueError):
        return None


def parse(entries: Any) -> list[Source] | None:
    try:
        return [
            Source(str(x["path"]), str(x["absolute"]), str(x["sha256"]), x.get("is_as_loaded", True))
            for x in entries
        ]
    except (KeyError, TypeError):
        return None


def text(run_dir: Path, source: Source) -> str | None:
    """As Python decodes it. Where the run has no intact copy, the file itself serves if it is unchanged."""
    for path in (run_dir / COPIES / f"{source.sha256}.txt", run_dir / source.path, Path(source.absolute)):
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            file = File(path.read_bytes() if path.is_file() else b"")
            if file.sha256 == source.sha256:
                return importlib.util.decode_source(file.contents)
    return None


def changed(run_dir: Path, files: Files) -> list[Path]:
    """The files that are not as they were when the run last trained, as far as that is known."""
    entries = read(run_dir)
    if entries is None:
        return []
    known = {entry.sha256 for entry in entries}
    return [path for path, file in files.items() if file.sha256 not in known]


def warn_of_changes(run_dir: Path, files: Files, sink: Sink) -> None:
    for path in changed(run_dir, files):
        sink.warning(
            "code",
            f"{path} has changed since the run last trained (its SHA-256 now starts "
            f"{files[path].sha256[:8]}). The new code is in use.",
        )
