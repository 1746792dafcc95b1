"""One HTML file for a run, or for several. It has no scripts, and loads nothing."""

import functools
import itertools
import linecache
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.sentinel.audit import LeafFinding
from jaxrl_sentinel.sentinel.locate import Frame
from jaxrl_sentinel.training.evaluation import nonfinite_share
from jaxrl_sentinel.training.faults.incidents import Incident
from jaxrl_sentinel.training.sinks.base import Caller, Row
from jaxrl_sentinel.training.storage.checkpoints import numbered
from jaxrl_sentinel.training.storage.run_folder import PathLike, RunFolder, output_file, write_output
from jaxrl_sentinel.viewing import charts, comparison

_CONTEXT = 3
_PARTS = ("environments", "inference", "transfer", "learning", "waiting")


def report(run_dir: PathLike, *others: PathLike | None, out: PathLike | None = None) -> Path:
    """Writes one HTML file, which needs no network: a run's curves and incidents, or a comparison of runs.

    A comparison groups the runs that have the same settings and code, and lists what differs.

    Args:
        run_dir: a run folder, or a folder of seeds from `js.train_seeds`.
        *others: more of them, to compare. If there is only one and it is not a folder, it is `out`.
        out: the file to write. By default `report.html` in the folder, or `comparison.html` in the first of
            several.

    Returns:
        The file's path.

    Example:
        >>> import jaxrl_sentinel as js
        >>> js.report("runs/fast").name  # from js.train("fast", out="runs/fast")
        'report.html'
    """
    if out is None and len(others) == 1 and not (others[0] and Path(others[0]).expanduser().is_dir()):
        out, others = others[0], ()
        if out and Path(out).suffix.lower() not in (".html", ".htm"):
            Caller().warning(
                "report", f"There is no folder {out} to compare with, so the report gets that name."
            )
    return write([run_dir, *filter(None, others)], out)


def write(given: Sequence[PathLike], out: PathLike | None) -> Path:
    if not given:
        raise UsageError("Name the run folder, or several to compare.")
    named = (path for each in given for path in RunFolder(each).seeds_within() or [RunFolder(each).path])
    folders = [RunFolder.existing(path) for path in {path.resolve(): path for path in named}.values()]
    path = output_file(out, RunFolder(given[0]).path / ("comparison.html" if given[1:] else "report.html"))
    kind, shown = (
        ("comparison", comparison.compare(folders)) if folders[1:] else ("report", _of_one(*folders))
    )
    write_output(path, page(kind, shown))
    return path


def page(kind: str, shown: Mapping[str, object]) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return pages.get_template(f"{kind}.html.jinja").render(shown)


def _of_one(folder: RunFolder) -> dict[str, Any]:
    rows = folder.read_rows()
    latest = {name: value for row in rows for name, value in row.items()}
    return {
        "name": folder.path.resolve().name,
        "settings": folder.stored_settings(),
        "summary": folder.read_summary(),
        "latest": latest,
        "nonfinite": nonfinite_share(latest),
        "sections": charts.sections(rows, functools.partial(charts.of_one_run, rows)),
        "shares": _time_shares(rows),
        "incidents": [_incident(each) for each in numbered(folder.incidents)],
    }


def _time_shares(rows: Sequence[Row]) -> dict[str, float]:
    """Over the whole run. Each row counts by its training time."""
    seconds = dict.fromkeys(_PARTS, 0.0)
    for before, row in itertools.pairwise([{}, *rows]):
        elapsed = row.get("training/walltime", 0) - before.get("training/walltime", 0)
        for part in _PARTS:
            seconds[part] += elapsed * row.get(f"time/{part}", 0)
    whole = seconds["learning"] + seconds["waiting"]
    return {part: spent / whole for part, spent in seconds.items()} if whole else {}


def _incident(path: Path) -> dict[str, Any]:
    try:
        return {"number": path.name} | _illustrated(Incident.read(path))
    except (UsageError, KeyError, TypeError) as error:
        return {
            "number": path.name,
            "kind": "unreadable",
            "message": f"Its report is damaged: {error}",
        }


def _illustrated(incident: Incident) -> dict[str, Any]:
    frames = incident.locate.origin.frames if incident.locate and incident.locate.origin else ()
    callers = [frame for frame in frames[1:] if "jaxrl_sentinel" not in Path(frame.file).parts]
    devices = range(len(incident.devices))
    return incident.to_dict() | {
        "excerpts": [_excerpt(frame) for frame in [*frames[:1], *callers[:1]]],
        "map": [(leaf.path, [_health(leaf, n) for n in devices]) for leaf in incident.audit.leaves],
    }


def _excerpt(frame: Frame) -> dict[str, Any]:
    """The lines around the fault, if the file still has that line; otherwise the line as it was recorded."""
    file, line = frame.file, frame.line
    linecache.checkcache(file)
    source = linecache.getlines(file) if file.endswith(".py") else []
    if frame.code and 0 < line <= len(source) and source[line - 1].strip() == frame.code.strip():
        numbers = range(max(line - _CONTEXT, 1), min(line + _CONTEXT, len(source)) + 1)
        return vars(frame) | {"lines": [(number, source[number - 1].rstrip()) for number in numbers]}
    return vars(frame) | {"lines": [(line, frame.code)]}


def _health(leaf: LeafFinding, replica: int) -> str:
    if replica in leaf.nonfinite_replicas:
        return "non-finite"
    return "differs" if replica in leaf.replicas else "ok"
