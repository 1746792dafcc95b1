"""One HTML file for a run. It has no scripts, and loads nothing."""

import importlib.resources
import itertools
import linecache
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training.faults.incidents import Incident
from jaxrl_sentinel.training.settings import config_file
from jaxrl_sentinel.training.sinks.base import Row
from jaxrl_sentinel.training.storage.checkpoints import numbered
from jaxrl_sentinel.training.storage.run_folder import RunFolder, write_atomically
from jaxrl_sentinel.viewing import charts

_CONTEXT = 3
_PARTS = ("environments", "inference", "transfer", "learning", "waiting")


def report(run_dir: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Writes a run's curves, settings and incidents to one HTML file, which needs no network.

    Args:
        run_dir: the run folder.
        out: the file to write. By default `report.html` in the run folder.

    Returns:
        The file's path.

    Example:
        >>> import jaxrl_sentinel as js
        >>> js.report("runs/fast").name  # from js.train("fast", out="runs/fast")
        'report.html'
    """
    folder = RunFolder.existing(run_dir)
    rows, path = folder.read_rows(), Path(out).expanduser() if out else folder.path / "report.html"
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file, as in {path / 'report.html'}.")
    template = (
        importlib.resources.files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    )
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        name=folder.path.resolve().name,
        settings=config_file.read(folder.config),
        summary=folder.read_summary(),
        latest={name: value for row in rows for name, value in row.items()},
        charts=list(charts.draw(rows)),
        shares=_time_shares(rows),
        incidents=[_incident(Incident(each)) for each in numbered(folder.incidents)],
    )
    try:
        write_atomically(path, page)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another file with --out.") from error
    return path


def _time_shares(rows: Sequence[Row]) -> dict[str, float]:
    """Over the whole run. Each row counts by its training time."""
    seconds = dict.fromkeys(_PARTS, 0.0)
    for before, row in itertools.pairwise([{}, *rows]):
        elapsed = row.get("training/walltime", 0) - before.get("training/walltime", 0)
        for part in _PARTS:
            seconds[part] += elapsed * row.get(f"time/{part}", 0)
    whole = seconds["learning"] + seconds["waiting"]
    return {part: spent / whole for part, spent in seconds.items()} if whole else {}


def _incident(incident: Incident) -> dict[str, Any]:
    try:
        return {"number": incident.path.name} | _illustrated(incident.read())
    except (UsageError, KeyError, TypeError) as error:
        return {
            "number": incident.path.name,
            "kind": "unreadable",
            "message": f"Its report is damaged: {error}",
        }


def _illustrated(told: dict[str, Any]) -> dict[str, Any]:
    origin = (told["locate"] or {}).get("origin") or {}
    frames = origin.get("frames", [])
    callers = [frame for frame in frames[1:] if "jaxrl_sentinel" not in Path(frame["file"]).parts]
    devices = range(len(told["devices"]))
    return told | {
        "excerpts": [_excerpt(frame) for frame in frames[:1] + callers[:1]],
        "map": [(leaf["path"], [_health(leaf, n) for n in devices]) for leaf in told["audit"]["leaves"]],
    }


def _excerpt(frame: dict[str, Any]) -> dict[str, Any]:
    """The lines around the fault, if the file still has that line; otherwise the line as it was recorded."""
    file, line = frame["file"], frame["line"]
    linecache.checkcache(file)
    source = linecache.getlines(file) if file.endswith(".py") else []
    if frame["code"] and 0 < line <= len(source) and source[line - 1].strip() == frame["code"].strip():
        numbers = range(max(line - _CONTEXT, 1), min(line + _CONTEXT, len(source)) + 1)
        return frame | {"lines": [(number, source[number - 1].rstrip()) for number in numbers]}
    return frame | {"lines": [(line, frame["code"])]}


def _health(leaf: dict[str, Any], replica: int) -> str:
    if replica in leaf["nonfinite_replicas"]:
        return "non-finite"
    return "differs" if replica in leaf["replicas"] else "ok"
