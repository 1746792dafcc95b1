"""`record`, and the comparison of a function with an earlier version of it."""

import dataclasses
import functools
import importlib.metadata
import os
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import is_array, is_float, is_numeric
from jaxrl_sentinel.sentinel.replay import operations, text
from jaxrl_sentinel.sentinel.replay.arrays import first_index
from jaxrl_sentinel.sentinel.replay.build import Builder, host_inputs
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import replaying, report_progress, tool_name
from jaxrl_sentinel.sentinel.replay.devices import to_host
from jaxrl_sentinel.sentinel.replay.operations import Number, Operation
from jaxrl_sentinel.sentinel.replay.program import Block
from jaxrl_sentinel.sentinel.replay.runner import Runner
from jaxrl_sentinel.sentinel.replay.source import Frame
from jaxrl_sentinel.sentinel.report import MOST_SHOWN, Place, Report, Row
from jaxrl_sentinel.sentinel.versions.counterparts import Pool, Suspect
from jaxrl_sentinel.sentinel.versions.follow import Follower
from jaxrl_sentinel.sentinel.versions.recording import Past, Recording, WholeTaper
from jaxrl_sentinel.sentinel.versions.tape import RESHAPES, Entry, Known, Scope, Taper, key_of
from jaxrl_sentinel.sentinel.versions.values import NOBODY, Rounding, Value, gaps, sizes

Old = Callable[..., PyTree] | Recording | str | os.PathLike[str]

_NOTABLE, _SMALL = 1e-4, 0.05  # gaps between outputs, as shares of their size


@dataclasses.dataclass(frozen=True)
class Counterpart:
    """What the old version has in place of the origin's result."""

    value: Number
    primitive: str | None = None
    frames: tuple[Frame, ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class VersionComparison(Report):
    """Whether two versions of a function compute the same. Print it, or call `to_dict()`."""

    verdict: Literal["agrees", "differs"]
    against: str
    origin: Operation | None = None
    old: Counterpart | None = None
    output: Place | None = None
    value: Number | None = None
    reference: Number | None = None  # the old version's output there
    versions: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)  # old and new
    note: str | None = None

    @property
    def headline(self) -> str:
        if self.verdict == "agrees":
            return f"agrees: every output matches {self.against}, apart from rounding"
        if self.origin is None:
            return f"differs: the outputs are not those of {self.against}"
        return f"differs: {self.origin.primitive}{text.at(self.origin)} parts from {self.against}"

    def rows(self) -> Iterator[Row]:
        yield from text.origin_rows(self.origin)
        if self.old is not None:
            made = f", from {self.old.primitive}" if self.old.primitive else ""
            line = "".join(f" at {text.frame(frame)}" for frame in self.old.frames[:1])
            yield "was", f"{self._number(self.old.value)}{made}{line}"
        if self.output is not None and self.value is not None:
            numbers = f"{text.number(self.value)}, which was {text.number(self.reference)}"
            yield "reaches" if self.origin else "output", f"{self.output}: {numbers}"
        changed = [f"{name} {new}, which was {old}" for name, (old, new) in self.versions.items()]
        yield "versions", "\n".join(changed) or None
        yield "note", self.note

    def _number(self, old: Number) -> str:
        looks_same = self.origin and text.number(old) == text.number(self.origin.result.value)
        return str(old) if looks_same else text.number(old)


class _Version:
    """A function and its arguments. It is run and traced only when that is needed."""

    def __init__(
        self, fn: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> None:
        self.call = dataclasses.replace(Call.of(fn, args, kwargs), is_output=is_numeric)
        report_progress("running the function")
        self.outputs = {path: np.array(to_host(x)) for path, x in self.call.run().items()}
        if not self.outputs:
            raise TypeError(f"{tool_name()} needs a function that returns arrays, and this one returns none.")

    @property
    def given(self) -> dict[str, np.ndarray]:
        """The numbers among the arguments, by path."""
        leaves = self.call.select(is_numeric).items()
        return {path: to_host(x) for path, x in leaves if not path.startswith("fn")}

    @functools.cached_property
    def traced(self) -> tuple[Block, list[np.ndarray]]:
        report_progress("tracing the function")
        closed, given = self.call.trace(list(self.outputs))
        program = Builder.build(closed)
        return program, list(host_inputs(program, given))

    def tape(self, taper: Taper) -> tuple[Scope, float]:
        program, ins = self.traced
        dtypes = {var.dtype for op in program.walk() for var in op.outs}
        epsilon = max((float(jnp.finfo(dtype).eps) for dtype in dtypes if is_float(dtype)), default=0.0)
        report_progress("replaying the function")
        return taper.scope(program, list(map(Known.of, ins))), epsilon

    def as_past(self, runner: Runner) -> Past:
        return Past(self.outputs, lambda: self.tape(Taper(runner)))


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
        version, taper = _Version(fn, args, kwargs), WholeTaper(Runner(quick=True))
        scope, epsilon = version.tape(taper)
        facts = {"epsilon": epsilon, "versions": _versions(version.traced[0])}
        return Recording.of(taper.arrays, scope, (args, kwargs), version.given, version.outputs, facts)


def compare_versions(
    fn: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree], against: Old
) -> VersionComparison:
    runner = Runner(quick=True)
    if callable(against):
        new, old = _Version(fn, args, kwargs), _Version(against, args, kwargs)
        report = _compared(new, old.as_past(runner), runner, "the old version")
        # Only the new version's rounding was measured. A rewrite may have cured the old one's.
        if _may_be_a_cure(report) and _parting(old, new.as_past(runner), runner).output is None:
            return _agreement(new, old.outputs, report.against)
        return report
    recording = against if isinstance(against, Recording) else Recording.open(against)
    new = _Version(fn, *((args, kwargs) if args or kwargs else recording.arguments()))
    _require_same_arguments(new.given, recording)
    report = _compared(new, recording.past, runner, recording.name)
    now = {name: _version_of(name) for name in recording.versions}
    changed = {name: (old, now[name]) for name, old in recording.versions.items() if old != now[name]}
    return dataclasses.replace(report, versions=changed)


class _Parting(NamedTuple):
    output: Place | None  # None if the versions agree
    suspect: Suspect | None
    has_met_a_rewrite: bool


def _compared(new: _Version, past: Past, runner: Runner, name: str) -> VersionComparison:
    pairs = _paired(new.outputs, past.outputs)
    reshaped = _reshaped(new.outputs, past.outputs, pairs)
    exact = Rounding(0)
    alike = {path: old for path, old in pairs.items() if new.outputs[path].shape == past.outputs[old].shape}
    if not any(exact.apart(Value(new.outputs[p]), past.outputs[old]).any() for p, old in alike.items()):
        return VersionComparison("differs" if reshaped else "agrees", name, note=reshaped)
    output, suspect, has_met_a_rewrite = _parting(new, past, runner)
    if output is None:
        report = _agreement(new, past.outputs, name)
        if reshaped or (report.output and not has_met_a_rewrite and not _is_sensitive(new, report)):
            return dataclasses.replace(report, verdict="differs", note=reshaped or _COMPILED)
        return report
    numbers = (x[output.index].item() for x in (new.outputs[output.path], past.outputs[pairs[output.path]]))
    origin, old = _described(suspect) if suspect else (None, None)
    note = reshaped or (_OPAQUE if origin and origin.opaque else None)
    return VersionComparison("differs", name, origin, old, output, *numbers, note=note)


_COMPILED = (
    "One operation at a time, the two versions compute the same, and rounding does not explain the gap. "
    'Suspect the compiler, or state that changes between calls: try `js.compare(fn, *args, against="eager")`.'
)
_OPAQUE = "To get a line within this loop, compare a shorter run of it, or its body alone."


def _parting(new: _Version, past: Past, runner: Runner) -> _Parting:
    scope, epsilon = past.tape()
    (program, ins), follower = new.traced, Follower(runner, Rounding(epsilon))
    report_progress("following the new version")
    pool = Pool(scope, program)
    values = dict(zip(new.outputs, follower.block(program, list(map(Value, ins)), pool, ()), strict=True))
    taped = dict(zip(past.outputs, scope.outs, strict=True))
    found: list[tuple[int, Place, Suspect | None]] = []
    for path, old_path in _paired(new.outputs, past.outputs).items():
        value, old = values[path], taped[old_path].x
        apart = follower.rounding.apart(value, old) if value.x.shape == old.shape else np.False_
        if apart.any():
            first = int(value.blames[apart].min())
            gap = np.where(apart & (value.blames == first), gaps(value.x, old), 0)
            place = Place(path, first_index(gap == gap.max()))
            # If every value has a counterpart, an operation is missing after the last.
            last = value.made and Suspect(value.made._replace(out=value.x), apart, pool, old)
            found.append((first, place, last if first == NOBODY else follower.suspects[first]))
    _, output, suspect = min(found, key=lambda each: each[0], default=(0, None, None))
    return _Parting(output, suspect, follower.has_met_a_rewrite)


def _paired(new: dict[str, np.ndarray], old: dict[str, np.ndarray]) -> dict[str, str]:
    """The old path of each output. If none is the same, as when a tuple gets names, the order decides."""
    if len(new) == len(old) and new.keys().isdisjoint(old):
        return dict(zip(new, old, strict=True))
    return {path: path for path in new if path in old}


def _reshaped(new: dict[str, np.ndarray], old: dict[str, np.ndarray], pairs: dict[str, str]) -> str | None:
    """How the outputs differ in other ways than their values."""
    changes = [f"{path} is new" for path in new if path not in pairs]
    changes += [f"{path} is gone" for path in old if path not in pairs.values()]
    changes += [
        f"{path} has shape {new[path].shape}, and had {old[other].shape}"
        for path, other in pairs.items()
        if new[path].shape != old[other].shape
    ]
    more = f", and {len(changes) - MOST_SHOWN} more" if changes[MOST_SHOWN:] else ""
    return "; ".join(changes[:MOST_SHOWN]) + more + "." if changes else None


def _agreement(new: _Version, old: dict[str, np.ndarray], name: str) -> VersionComparison:
    """Where rounding has grown large, the report shows it."""
    report, largest = VersionComparison("agrees", name), _NOTABLE
    for path, other in _paired(new.outputs, old).items():
        a, b = new.outputs[path], old[other]
        if a.shape == b.shape and a.size:
            gap = gaps(a, b) / (max(sizes(a).max(), sizes(b).max()) or 1)
            if gap.max() > largest:
                largest, index = gap.max(), first_index(gap == gap.max())
                numbers = a[index].item(), b[index].item()
                report = VersionComparison(
                    "agrees", name, None, None, Place(path, index), *numbers, note=_GROWN
                )
    return report


_GROWN = (
    "From the same operands, the versions differ only by rounding, which the function then magnifies. "
    "`js.compare(fn, *args)` says where."
)


def _is_sensitive(new: _Version, report: VersionComparison) -> bool:
    """Whether the gap is small, or moving the arguments by their last places moves the output as much."""
    assert report.output and report.value is not None and report.reference is not None
    gap, rng = abs(report.value - report.reference), np.random.default_rng(0)

    def moved(x: PyTree) -> PyTree:
        if not (is_array(x) and is_float(x.dtype)):
            return x
        return x * (1 + 4 * float(jnp.finfo(x.dtype).eps) * rng.choice([-1, 1], x.shape)).astype(x.dtype)

    def swing() -> float:
        outputs = dataclasses.replace(new.call, leaves=list(map(moved, new.call.leaves))).run()
        path = report.output.path if report.output else ""
        return float(gaps(to_host(outputs[path]), new.outputs[path]).max())

    is_small = gap <= _SMALL * max(abs(report.value), abs(report.reference))
    has_floats = any(is_array(x) and is_float(x.dtype) and x.any() for x in new.call.leaves)
    return is_small or not has_floats or any(not 100 * swing() < gap for _ in range(3))


def _may_be_a_cure(report: VersionComparison) -> bool:
    """Whether the gap is small, and the origin is not an old operation with another result."""
    if report.origin is None or report.value is None or report.reference is None or report.note:
        return False
    is_edit = report.old is not None and report.old.primitive == report.origin.primitive
    return not is_edit and abs(report.value - report.reference) <= _SMALL * abs(report.value)


def _described(suspect: Suspect) -> tuple[Operation, Counterpart | None]:
    (op, steps, ins, out), where = suspect.execution, suspect.where
    rival = _rival(suspect)
    old = suspect.expected if rival is None else rival.result.x
    if old is not None:
        old = old.reshape(out.shape)
        gap = np.where(where, gaps(out, old), 0)
        where = gap > min(gap.max(), np.finfo(float).max) / 100 if gap.any() else where
    if op.blocks or out.shape not in [var.shape for var in op.outs]:
        ins = []
        op = dataclasses.replace(op, ins=[], axes=())
    origin = dataclasses.replace(operations.seen(op, steps, ins, out, where), opaque=bool(op.blocks))
    if old is None:
        return origin, None
    line = (rival.name, rival.frames()) if rival and rival.frames() else ()
    return origin, Counterpart(old[first_index(where)].item(), *line)


def _rival(suspect: Suspect) -> Entry | None:
    """The old result that is most likely to be in the suspect's place."""
    (op, _, ins, out), pool = suspect.execution, suspect.pool

    def made(key: int) -> Entry | None:
        return next((e for e in pool.entries if e.result.key == key and e.name not in RESHAPES), None)

    if suspect.expected is not None:
        return made(key_of(suspect.expected))
    keys = [key_of(x) for x, var in zip(ins, op.ins, strict=True) if var.value is None]
    code = [frame.code for frame in op.site.frames()[:1]]
    # An operation that is new has replaced its own operand.
    entries = [*pool.downstream(keys, 2), *filter(None, map(made, keys))]
    entries = [
        e
        for e in entries
        if e.result.x.size == out.size and (e.result.x.dtype == bool) == (out.dtype == bool)
    ]

    def likeness(entry: Entry) -> tuple[bool, float]:
        shared = {each.key for each in entry.operands}.intersection(map(key_of, ins))
        is_same_line = [frame.code for frame in entry.frames()[:1]] == code
        is_twin = (
            entry not in pool.claimed
            and bool(shared)
            and (entry.name == op.name or len(shared) == len(ins) > 1)
        )
        gap = np.minimum(gaps(out, entry.result.x.reshape(out.shape)), np.finfo(np.float32).max).sum()
        return is_twin, is_twin and is_same_line, -gap

    return max(entries, key=likeness, default=None)


def _require_same_arguments(given: dict[str, np.ndarray], recording: Recording) -> None:
    rounding = Rounding(0)
    for path in (path for path in given if path in recording.given):
        new, old = given[path], recording.given[path]
        if new.shape != old.shape or rounding.apart(Value(new), old).any():
            raise ValueError(
                f"{path} is not what {recording.name} was made with. Give no arguments to use the recorded "
                "ones, or record a function that also makes its arguments."
            )


def _versions(program: Block) -> dict[str, str]:
    """Those of JAX, and of each installed package that traced an operation."""
    files = {code.co_filename for op in program.walk() for code, _ in op.site.stack()}
    paths = filter(None, (Frame(file, 0, "", "").library_path for file in files))
    packages = importlib.metadata.packages_distributions() if any(files) else {}
    names = {name for path in paths for name in packages.get(path.parts[0], ())}
    return {name: _version_of(name) for name in sorted({"jax", "jaxlib", *names})}


def _version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
