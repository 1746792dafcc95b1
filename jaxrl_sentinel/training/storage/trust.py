"""Finds the code that a run's settings name, and holds back any that may have come with its folder.

A run folder may be someone else's, so nothing in it can vouch for it. What vouches is a mark in the user's
cache folder, which training leaves. Without one, `sources.json` cannot lead an import to another file.
"""

import contextlib
import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl_sentinel import user_code
from jaxrl_sentinel.training.caller_state import cache_folder
from jaxrl_sentinel.training.storage import sources

_CALLED_WITH_ENV_CONFIG = ("env", "eval_env")


def remember(run_dir: Path, stored: Mapping[str, Any]) -> None:
    """Marks the code of a run that this user trains. A mark that is lost costs only a question."""
    with contextlib.suppress(OSError, RuntimeError):
        for name, value in stored.items():
            if _is_reference(value):
                mark = _mark(run_dir, stored, name)
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()


def vetted(run_dir: Path, stored: Mapping[str, Any], whole: Path) -> dict[str, Any]:
    """The settings, with files that moved along with the run, and with `user_code.unasked` where need be.

    `whole` is the folder that would be passed around: the run's own, or for one seed that of all seeds.
    """

    def vet(name: str) -> str:
        source, _, attribute = stored[name].rpartition(":")
        found = source
        entry = _entry(run_dir, source)
        if entry:
            # The folder's path is taken as it is written, since `runs` may be a link to another disk.
            beside = os.path.normpath(run_dir.absolute() / entry.path)
            found = beside if Path(beside).is_file() else source
        is_doubtful = (
            (found.endswith(".py") and not (Path(source).is_absolute() and _is_same(found, source)))
            or _lies_in(found, whole)
            or _holds(found, run_dir)
            or (name in _CALLED_WITH_ENV_CONFIG and "env_config" in stored and _is_installed(found))
        )
        if _lies_in(found, run_dir) or (is_doubtful and not _is_marked(run_dir, stored, name)):
            return user_code.unasked(f"{found}:{attribute}")
        return f"{found}:{attribute}"

    return {name: vet(name) if _is_reference(value) else value for name, value in stored.items()}


def _is_reference(value: object) -> bool:
    return isinstance(value, str) and ":" in value and not value.startswith("<")


def _entry(run_dir: Path, source: str) -> sources.Source | None:
    return next((entry for entry in sources.read(run_dir) or () if entry.absolute == source), None)


def _mark(run_dir: Path, stored: Mapping[str, Any], name: str) -> Path:
    entry = _entry(run_dir, stored[name].rpartition(":")[0])
    facts = json.dumps([stored[name], entry and entry.path, stored.get("env_config")], default=str)
    return cache_folder() / "trained" / hashlib.sha256(facts.encode()).hexdigest()


def _is_marked(run_dir: Path, stored: Mapping[str, Any], name: str) -> bool:
    with contextlib.suppress(OSError, RuntimeError):
        return _mark(run_dir, stored, name).exists()
    return False


def _is_same(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _lies_in(source: str, folder: Path) -> bool:
    """Whether importing this file or module could run a file in the folder."""
    if source.endswith(".py"):
        paths = [Path(source).expanduser()]
    else:
        names = source.split(".")
        stems = (Path(root, *names[: n + 1]) for root in (".", *sys.path) for n in range(len(names)))
        paths = [stem for stem in stems if stem.exists() or any(stem.parent.glob(f"{stem.name}.*"))]
    inside = folder.resolve()
    return any(x.resolve().is_relative_to(inside) or x.parent.resolve().is_relative_to(inside) for x in paths)


def _holds(source: str, folder: Path) -> bool:
    """Whether this module's package is a folder around the run, as someone's unpacked project would be."""
    package = source.partition(".")[0]
    return package.isidentifier() and folder.resolve().is_relative_to(Path(package).resolve())


def _is_installed(source: str) -> bool:
    """A library's function, called with arguments from the folder, could do anything: `subprocess:run`."""
    if source.endswith(".py"):
        return not user_code.is_users(os.path.realpath(source))
    package = source.partition(".")[0]
    if package == "__main__" or not package.isidentifier():
        return False
    spec = importlib.util.find_spec(package)  # which imports nothing, for a name without a dot
    if spec is None:
        return False
    places = spec.submodule_search_locations or [spec.origin or ""]
    return not all(Path(place).is_absolute() and user_code.is_users(place) for place in places)
