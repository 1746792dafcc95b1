"""What differs between two setups: settings, versions, hardware and lines of code. None means unknown."""

import dataclasses
import difflib
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple

from jaxrl_sentinel import tables
from jaxrl_sentinel.training.storage import sources
from jaxrl_sentinel.training.storage.setups import Setup
from jaxrl_sentinel.viewing import comparison

Pairs = dict[str, tuple[Any, Any]]
"""The two values of each name at which they differ."""

_ALIKE = 0.5
"""The share of their lines that two files of different names must have in common to be taken for one."""


@dataclasses.dataclass(frozen=True)
class FileChange:
    kind: Literal["changed", "added", "removed", "elsewhere"]
    a: str | None
    b: str | None
    lines: tuple[str, ...] | None
    """A unified diff, without its header."""

    def __str__(self) -> str:
        if self.kind == "elsewhere":
            return (
                "Your files are the same, but the traced update is not. Look for a change in a notebook,\n"
                "a constructor's argument, a data file, an installed package or one of JAX's options."
            )
        names = " -> ".join(dict.fromkeys(filter(None, (self.a, self.b))))
        if self.lines is None:
            return f"{names}: {self.kind}, but its text was not kept, so the lines are unknown"
        return "\n".join([f"{names}: {self.kind}", *self.lines])


@dataclasses.dataclass(frozen=True)
class Changes:
    settings: Pairs
    versions: Pairs | None
    hardware: Pairs | None
    code: tuple[FileChange, ...] | None

    def parts(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def rows(self) -> Iterator[tuple[str, str]]:
        for name, found in self.parts().items():
            if isinstance(found, dict):
                found = [f"{key}: {_shown(a)} -> {_shown(b)}" for key, (a, b) in found.items()]
            yield name, "unknown" if found is None else "\n".join(map(str, found)) or "same"


def _shown(value: object) -> str:
    return "(none)" if value is None or value == "" else str(value)


def between(a: Setup, b: Setup, a_dir: Path, b_dir: Path) -> Changes:
    # The summary has what the settings leave to the library, whose defaults an upgrade may change.
    in_both = [name for name in ("env_config", "lanes") if name in a.summary and name in b.summary]
    settings = (
        comparison.complete(each.settings) | tables.flattened({name: each.summary[name] for name in in_both})
        for each in (a, b)
    )
    versions, hardware = (
        _pairs(a.summary[name], b.summary[name]) if a.summary.get(name) and b.summary.get(name) else None
        for name in ("versions", "hardware")
    )
    found = Changes(_pairs(*settings), versions, hardware, None)
    if a.sources is None or b.sources is None:
        return found
    code = tuple(_code(_files(a.sources, a_dir), _files(b.sources, b_dir)))
    # The digest of the traced update tells of code that is in no file, if nothing else can have moved it.
    is_explained = (
        sorted(x.sha256 for x in a.sources) != sorted(x.sha256 for x in b.sources)
        or found.settings.keys() - {*comparison.NO_EFFECT}
        or versions
        or (hardware or {}).keys() & {"devices", "device_kind"}
    )
    if _program(a) and _program(b) and _program(a) != _program(b) and not is_explained:
        code = (FileChange("elsewhere", None, None, None),)
    return dataclasses.replace(found, code=code)


def may_hide_code(a: Setup, b: Setup) -> bool:
    """Whether a run was given an object, and the traced updates do not show that both had the same."""
    values = [str(value) for setup in (a, b) for value in setup.settings.values()]
    is_same = _program(a) and _program(a) == _program(b)
    return not is_same and any(value.startswith(("<", "__main__:")) for value in values)


def _program(setup: Setup) -> list[str]:
    return setup.summary.get("code_digests", [])[-1:]


def _pairs(a: Mapping[str, Any], b: Mapping[str, Any]) -> Pairs:
    return {name: (a.get(name), b.get(name)) for name in {**a, **b} if a.get(name) != b.get(name)}


class _File(NamedTuple):
    path: PurePath
    name: str
    sha256: str
    lines: list[str] | None


def _files(entries: Sequence[sources.Source], run_dir: Path) -> list[_File]:
    """Each is named by as little of its path as tells it from the others."""
    paths = [PurePath(entry.absolute) for entry in entries]
    files = []
    for path, entry in zip(paths, entries, strict=True):
        depth = 1 + max((_shared(path, other) for other in paths if other != path), default=0)
        text = sources.text(run_dir, entry)
        # Not `splitlines`, which also breaks at a form feed, and would number the lines unlike Python.
        lines = None if text is None else text.rstrip("\n").split("\n")
        files.append(_File(path, "/".join(path.parts[-depth:]), entry.sha256, lines))
    return files


def _code(old: list[_File], new: list[_File]) -> Iterator[FileChange]:
    for a, b in sorted(itertools.product(old, new), key=lambda pair: _likeness(*pair), reverse=True):
        if a not in old or b not in new or _likeness(a, b) < (0, _ALIKE):
            continue
        old.remove(a)
        new.remove(b)
        lines = _lines(a.lines, b.lines)
        if a.sha256 != b.sha256 and lines != ():
            yield FileChange("changed", a.name, b.name, lines)
    yield from (FileChange("removed", a.name, None, _lines(a.lines, [])) for a in old)
    yield from (FileChange("added", None, b.name, _lines([], b.lines)) for b in new)


def _likeness(a: _File, b: _File) -> tuple[int, float]:
    """By their paths, and then by the share of their lines that are the same."""
    parts = _shared(a.path, b.path)
    if a.sha256 == b.sha256 or a.lines is None or b.lines is None:
        return parts, float(a.sha256 == b.sha256)
    first, second = set(a.lines), set(b.lines)
    return parts, 2 * len(first & second) / (len(first) + len(second))


def _shared(a: PurePath, b: PurePath) -> int:
    """How many of their last parts are the same."""
    return sum(itertools.takewhile(bool, map(operator.eq, a.parts[::-1], b.parts[::-1])))


def _lines(a: list[str] | None, b: list[str] | None) -> tuple[str, ...] | None:
    return None if a is None or b is None else tuple(difflib.unified_diff(a, b, n=2, lineterm=""))[2:]
