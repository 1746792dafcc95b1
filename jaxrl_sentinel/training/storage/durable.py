"""Writes that are whole or absent, even after a power cut."""

import contextlib
import os
from pathlib import Path


def write_atomically(path: Path, contents: str | bytes) -> None:
    draft = path.with_name(f"{path.name}.partial")
    try:
        draft.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        put_in_place(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def put_in_place(draft: Path, target: Path) -> Path:
    """Renames a file or a folder, once all of it is on the disk."""
    for path in [*(draft.rglob("*") if draft.is_dir() else ()), draft]:
        sync(path)
    draft.replace(target)
    sync(target.parent)
    return target


def sync(path: Path) -> None:
    # Some file systems cannot sync a folder.
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
