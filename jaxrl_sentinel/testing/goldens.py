"""One test's golden files: their names, and writing them or comparing with them."""

import contextlib
import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.sentinel.audit import audit
from jaxrl_sentinel.sentinel.compare import compare
from jaxrl_sentinel.sentinel.versions import Recording, RecordingError, record
from jaxrl_sentinel.testing import snapshot
from jaxrl_sentinel.testing.compare import Tolerance, differences
from jaxrl_sentinel.testing.snapshot import Snapshot

__tracebackhide__ = True

_UPDATE = "run pytest with --numerics-update"


class Goldens:
    def __init__(self, folder: Path, test: str, update: bool) -> None:
        self._folder, self._test, self._update = folder, test, update
        self._names: list[str | None] = []

    def check(self, series: list[Snapshot], name: str | None, tolerance: Tolerance, stepped: bool) -> None:
        path = self._path(name)
        if self._update:
            nans = _first_difference(series, series, tolerance, stepped)
            if nans:
                raise AssertionError(f"{nans}\nTo store a NaN, pass allow_nan=True.")
            if not _file_matches(path, series):  # so that version control shows only what changed
                snapshot.write(path, series)
            return
        if not path.exists():
            raise AssertionError(f"There is no golden file {path}. To make it, {_UPDATE}.")
        try:
            golden, written_by = snapshot.read(path)
        except snapshot.UnreadableError as error:
            raise AssertionError(f"{error} To write it again, {_UPDATE}.") from None
        found = _first_difference(series, golden, tolerance, stepped)
        if found:
            raise AssertionError(
                f"{found}\nGolden file: {path}\nWritten by:  {written_by}\n"
                f"This run:    {snapshot.versions()}\nIf the change is intended, {_UPDATE}."
            )

    def check_call(self, fn: Callable[..., PyTree], args: tuple[PyTree, ...], name: str | None) -> None:
        path = self._path(name).with_suffix(".rec")
        if self._update:
            self._record(record(fn, *args), path)
            return
        if not path.exists():
            raise AssertionError(f"There is no golden file {path}. To make it, {_UPDATE}.")
        try:
            golden = Recording.open(path)
            golden.require_signature(args, {})
            report = compare(fn, *args, against=golden)
        except RecordingError as error:
            raise AssertionError(f"{error.problem} To write it again, {_UPDATE}.") from None
        if report.verdict != "agrees":
            raise AssertionError(f"{report}\nIf the change is intended, {_UPDATE}.")

    def _record(self, recording: Recording, path: Path) -> None:
        nans = [name for name, x in recording.outputs.items() if (x != x).any()]
        if nans:
            raise AssertionError(
                f"{nans[0]} holds a NaN. `js.locate(fn, *args)` names the line that made it."
            )
        with contextlib.suppress(RecordingError):
            if Recording.open(path).has_the_values_of(recording):
                return
        recording.save(path)

    def _path(self, name: str | None) -> Path:
        name = None if name is None else str(name)
        if name is not None and name in self._names:
            raise ValueError(f"This test already has a check named {name!r}.")
        self._names.append(name)
        number = self._names.count(None)
        if name is not None:
            label = f"{self._test}.{name}"
        else:
            label = f"{self._test}#{number}" if number > 1 else self._test
        # Names that differ only in case, or in what is replaced here, must not share a file.
        safe = re.sub(r"[^a-z0-9_.#\[\]-]", "_", label.lower())[:100]
        if safe != label:
            safe += "-" + hashlib.sha256(label.encode()).hexdigest()[:8]
        return self._folder / f"{safe}.npz"


def snapshot_of(tree: PyTree, when: str = "") -> Snapshot:
    """A snapshot reads only the first copy of a replicated array, so the copies are compared first."""
    report = audit(tree, stacked=False)
    if report.verdict == "diverged":
        raise AssertionError(f"{when}{report}")
    taken = Snapshot.of(tree)
    if not taken.leaves:
        raise ValueError("The tree has no leaves, so there is nothing to check.")
    return taken


def _first_difference(
    series: list[Snapshot], golden: list[Snapshot], tolerance: Tolerance, stepped: bool
) -> str:
    for number, (actual, expected) in enumerate(zip(series, golden, strict=False), start=1):
        found = differences(actual, expected, tolerance)
        if found:
            return f"First at step {number} of {len(series)}: {found}" if stepped else found
    return (
        "" if len(series) == len(golden) else f"There are {len(series)} steps, and there were {len(golden)}."
    )


def _file_matches(path: Path, series: list[Snapshot]) -> bool:
    try:
        return not _first_difference(
            series, snapshot.read(path)[0], Tolerance(0, 0, allow_nan=True), stepped=False
        )
    except snapshot.UnreadableError:
        return False
