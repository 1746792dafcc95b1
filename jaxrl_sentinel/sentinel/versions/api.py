"""`record`, and the comparison of a function with an earlier version of it."""

import dataclasses
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.sentinel.replay.arrays import first_index, magnitude
from jaxrl_sentinel.sentinel.replay.context import replaying, report_progress
from jaxrl_sentinel.sentinel.report import MOST_SHOWN, Place
from jaxrl_sentinel.sentinel.versions.counterparts import Pool, Suspect
from jaxrl_sentinel.sentinel.versions.follow import Follower
from jaxrl_sentinel.sentinel.versions.recording import Recording, RecordingError
from jaxrl_sentinel.sentinel.versions.report import VersionComparison, origin_of
from jaxrl_sentinel.sentinel.versions.tape import PlainRunner, Taper
from jaxrl_sentinel.sentinel.versions.values import NOBODY, Rounding, Value, gaps
from jaxrl_sentinel.sentinel.versions.version import Outputs, Tape, Version, installed, paired

Old = Callable[..., PyTree] | Recording | str | os.PathLike[str]

_NOTABLE, _SMALL = 1e-4, 0.05  # gaps between outputs, as shares of their size

_GROWN = (
    "From the same operands, the versions differ only by rounding, which adds up to this. "
    "`js.compare(fn, *args)` says where."
)
_COMPILED = (
    "One operation at a time, the two versions compute the same, and rounding does not explain the gap. "
    'Suspect the compiler, or state that changes between calls: try `js.compare(fn, *args, against="eager")`.'
)
_NONFINITE = "Only rounding parts the versions, but one of them is not finite. `js.locate` names the line."
_OPAQUE = "To get a line within this loop, compare a shorter run of it, or its body alone."


def record(fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> Recording:
    """Records a call, to compare with after an upgrade or a rewrite.

    The recording holds the arguments, and every value that the call computes with its source line. It holds
    no code, so it opens under any version of JAX.

    Args:
        fn: Any function that `jax.jit` could trace. It may already be transformed, as `jax.grad(loss)` is.
        *args: Positional arguments for `fn`.
        **kwargs: Keyword arguments for `fn`.

    Returns:
        The recording. Its `save(path)` writes a file for `js.compare(fn, against=path)`.

    Raises:
        TypeError: `fn` cannot be traced, or returns no arrays.
        ValueError: The call runs over 500,000 operations, or computes over 128 MB of distinct values.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> path = js.record(lambda x: jnp.tanh(2 * x), jnp.array([0.3, 0.4])).save("march.rec")
        >>> report = js.compare(lambda x: jnp.tanh(3 * x), against="march.rec")
        >>> report.verdict, report.origin.primitive
        ('differs', 'mul')
    """
    with replaying("record"):
        return Recording.of(Version(fn, args, kwargs))


def compare_versions(
    fn: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree], against: Old
) -> VersionComparison:
    runner = PlainRunner()
    if callable(against):
        new, old = Version(fn, args, kwargs), Version(against, args, kwargs, "the old version")
        comparison = _Comparison(new, old.outputs, "the old version", runner)
        report = comparison.report(lambda: old.tape(Taper(runner)))
        # Only the new version's rounding was measured, and a rewrite may have cured the old one's.
        if _may_be_a_cure(report):
            partings, _ = _Comparison(old, new.outputs, "", runner).partings(new.tape(Taper(runner)))
            return report if partings else comparison.agreement()
        return report
    recording = against if isinstance(against, Recording) else Recording.open(against)
    new = Version(fn, *((args, kwargs) if args or kwargs else recording.arguments()))
    recording.require_signature(*new.arguments)
    _require_same_arguments(new, recording)
    report = _Comparison(new, recording.outputs, recording.name, runner).report(lambda: recording.tape)
    versions = {name: (then, installed(name)) for name, then in recording.versions.items()}
    return dataclasses.replace(
        report, versions={k: pair for k, pair in versions.items() if len(set(pair)) > 1}
    )


class _Parting(NamedTuple):
    """An output that differs."""

    number: int  # of its suspect
    place: Place
    suspect: Suspect | None


class _Comparison:
    def __init__(self, new: Version, old: Outputs, name: str, runner: PlainRunner) -> None:
        self._new, self._old, self._name, self._runner = new, old, name, runner
        self._pairs, self._changes = paired(new.outputs, old)

    def report(self, tape: Callable[[], Tape]) -> VersionComparison:
        new, rounding = self._new, Rounding()
        if not any(rounding.apart(Value(new.outputs[a]), self._old[b]).any() for a, b in self._pairs.items()):
            return self._with_changes(VersionComparison("agrees", self._name))
        partings, has_met_a_rewrite = self.partings(tape())
        if not partings:
            report = self.agreement()
            if report.output and np.isfinite(report.value or 0) != np.isfinite(report.reference or 0):
                report = dataclasses.replace(report, verdict="differs", note=_NONFINITE)
            elif not (has_met_a_rewrite or self._is_rounding(report)):
                report = dataclasses.replace(report, verdict="differs", note=_COMPILED)
            return self._with_changes(report)
        _, place, suspect = min(partings, key=lambda each: each.number)
        report = dataclasses.replace(self._at(place), verdict="differs")
        if suspect is not None:
            new.enter_custom_rule(suspect.execution.op.site)
            origin, old = origin_of(suspect)
            report = dataclasses.replace(
                report, origin=origin, old=old, note=_OPAQUE if origin.opaque else None
            )
        return self._with_changes(report)

    def partings(self, tape: Tape) -> tuple[list[_Parting], bool]:
        """The outputs that differ in the replay, and whether any operation at all had no counterpart."""
        (program, ins), follower = self._new.traced, Follower(self._runner, Rounding(tape.epsilon))
        report_progress("following the new version")
        pool = Pool(tape.scope, program)
        values = dict(
            zip(self._new.outputs, follower.block(program, list(map(Value, ins)), pool, ()), strict=True)
        )
        taped, found = dict(zip(self._old, tape.scope.outs, strict=True)), []
        for path, other in self._pairs.items():
            value, old = values[path], taped[other].x
            apart = follower.rounding.apart(value, old)
            if apart.any():
                first = int(value.blames[apart].min())
                gap = np.where(apart & (value.blames == first), gaps(value.x, old), 0)
                # If every value has a counterpart, an operation is missing after the last.
                last = value.made and Suspect(value.made._replace(out=value.x), apart, pool, old)
                suspect = last if first == NOBODY else follower.suspects[first]
                found.append(_Parting(first, Place(path, first_index(gap == gap.max())), suspect))
        return found, follower.has_met_a_rewrite

    def agreement(self) -> VersionComparison:
        """Where rounding has grown large, the report shows it."""
        report, largest = VersionComparison("agrees", self._name), _NOTABLE
        for path, other in self._pairs.items():
            a, b = self._new.outputs[path], self._old[other]
            gap = gaps(a, b) / (max(magnitude(a), magnitude(b)) or 1)
            if gap.max(initial=0) > largest:
                largest, place = gap.max(), Place(path, first_index(gap == gap.max()))
                report = dataclasses.replace(self._at(place), note=_GROWN)
        return report

    def _at(self, place: Place) -> VersionComparison:
        outputs = self._new.outputs[place.path], self._old[self._pairs[place.path]]
        value, reference = (x[place.index].item() for x in outputs)
        return VersionComparison("agrees", self._name, place, value, reference)

    def _with_changes(self, report: VersionComparison) -> VersionComparison:
        """Outputs that are new, gone, reshaped or retyped differ, whatever their values."""
        if not self._changes:
            return report
        more = len(self._changes) - MOST_SHOWN
        note = "; ".join(self._changes[:MOST_SHOWN]) + (f"; and {more} more." if more > 0 else ".")
        return dataclasses.replace(report, verdict="differs", note=note)

    def _is_rounding(self, report: VersionComparison) -> bool:
        """Whether the gap is small, or the arguments' last places move the output about as much."""
        if report.output is None or _has_a_small_gap(report):
            return True
        path = report.output.path
        given = self._new.outputs[path]
        gap = gaps(given, self._old[self._pairs[path]]).max()
        nudged = map(self._new.nudged, range(3))
        return any(outputs is None or 100 * gaps(outputs[path], given).max() >= gap for outputs in nudged)


def _has_a_small_gap(report: VersionComparison) -> bool:
    if report.value is None or report.reference is None:
        return False
    return abs(report.value - report.reference) <= _SMALL * min(abs(report.value), abs(report.reference))


def _may_be_a_cure(report: VersionComparison) -> bool:
    """An old operation with another result is an edit, and no rewrite."""
    if report.origin is None or report.note:
        return False
    return _has_a_small_gap(report) and (
        report.old is None or report.old.primitive != report.origin.primitive
    )


def _require_same_arguments(new: Version, recording: Recording) -> None:
    rounding = Rounding()
    for path, x in new.given.items():
        old = recording.given.get(path, x)
        if x.shape != old.shape or rounding.apart(Value(x), old).any():
            raise RecordingError(
                f"{path} is not what {recording.name} was made with.",
                "Give no arguments to use the recorded ones, or record a function that also makes them.",
            )
