"""`locate_divergence` runs a mapped function, and reports on the first leaf that diverged."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import is_array, is_float
from jaxrl_sentinel.sentinel.divergence.entry import Entry, Replay
from jaxrl_sentinel.sentinel.divergence.leaves import Leaf, Leaves, Source, copies_differ, source_of
from jaxrl_sentinel.sentinel.replay import text
from jaxrl_sentinel.sentinel.replay.build import Builder, host_inputs
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import replaying, report_progress
from jaxrl_sentinel.sentinel.replay.operations import Operation
from jaxrl_sentinel.sentinel.replay.program import Block
from jaxrl_sentinel.sentinel.replay.source import Frame, Site
from jaxrl_sentinel.sentinel.report import MOST_SHOWN, Place, Report, Row


@dataclasses.dataclass(frozen=True, repr=False)
class DivergenceReport(Report):
    """Why the replicas of a mapped function's output differ. Print it, or call `to_dict()`."""

    verdict: Literal["clean", "located"]
    origin: Operation | None = None
    output: Place | None = None  # the leaf that `origin` makes differ
    input: Place | None = None  # the argument that the per-device value came from
    computed_at: Frame | None = None  # the line that computed that value, if it is another
    leaves: tuple[str, ...] = ()  # every leaf that diverged
    origins: tuple[Operation, ...] = ()  # `origin`, and the lines where other leaves diverged
    remedy: str | None = None
    note: str | None = None

    @property
    def headline(self) -> str:
        if self.verdict == "clean":
            return "clean: every leaf that went in the same on all devices came out the same"
        where = f"at {self.origin.primitive}{text.at(self.origin)}" if self.origin else "somewhere"
        return f"located: a per-device value enters {self.output} {where}"

    def rows(self) -> Iterator[Row]:
        if self.verdict == "clean":
            return
        yield from text.origin_rows(self.origin)
        yield "value of", text.frame(self.computed_at) if self.computed_at else None
        yield "comes from", str(self.input) if self.input else None
        if len(self.leaves) > 1:
            yield "diverged", "\n".join(self.leaves[:MOST_SHOWN])
        if len(self.leaves) > MOST_SHOWN:
            yield "", f"and {len(self.leaves) - MOST_SHOWN:,} more"
        yield "note", self.note
        yield "remedy", self.remedy
        for other in self.origins[1:]:
            own = [frame for frame in other.frames if not frame.library_path] or other.frames
            yield "also", text.frame(own[0]) if own else other.primitive


def locate_divergence(fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> DivergenceReport:
    """Names the line at which the replicas of a mapped function's output part.

    A leaf has diverged if it went in the same on every device and came out different, or if it is declared
    replicated and is not. State that differs between devices from the start, as keys and data do, may go on
    doing so.

    Args:
        fn: A function that calls `jax.pmap` or `jax.shard_map`, or that they returned.
        *args: Positional arguments for `fn`, as it is called in training. At least one must hold floats.
        **kwargs: Keyword arguments for `fn`.

    Returns:
        A report to print, or to read with `to_dict()`. Its `verdict` is `"clean"` or `"located"`. `origin`
        names the operation where a per-device value entered the leaf, `input.path` the argument that the
        value came from, and `remedy` the collective that is missing.

    Raises:
        TypeError: `fn` is not mapped over devices, cannot be traced, or is given no floats.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> def step(mean, batch):
        ...     return 0.9 * mean + 0.1 * batch.mean(0)
        >>> devices = jax.local_device_count()
        >>> batch = jnp.arange(devices * 6.0).reshape(devices, 2, 3)
        >>> report = js.locate_divergence(jax.pmap(step, "i"), jnp.zeros((devices, 3)), batch)
        >>> report.verdict == ("located" if devices > 1 else "clean")
        True
    """
    with replaying("locate_divergence"):
        return diagnose(Call.of(fn, args, kwargs))


_NOT_MAPPED = (
    "locate_divergence needs a function that is mapped over devices, and this one calls neither pmap nor "
    'shard_map. Pass the mapped function: locate_divergence(jax.pmap(step, "i"), state, batch).'
)
_UNREPRODUCED = (
    "The replicas stay the same when the function is replayed on one device. Suspect a kernel that does not "
    "repeat, a callback, or a device."
)
_ALREADY = "The copies of {path} differed before the call. Check the step that made it."
_REMEDIES = {
    "gradient": (
        "This device's own gradient is applied here. Average it before it is used: "
        "`grads = jax.lax.pmean(grads, {axis})`."
    ),
    "value": (
        "Average the per-device value before it is used here, with `jax.lax.pmean(x, {axis})`. If it is a "
        "sum over the batch, use `jax.lax.psum`."
    ),
    "count": "Add the count up over the devices before it is used here: `jax.lax.psum(n, {axis})`.",
    "condition": (
        "Each device decides for itself here. Let them decide together, with `jax.lax.pmin(ok, {axis})`, or "
        "by taking the `pmean` of the value that the condition tests."
    ),
    "max": "Take the largest over all devices before it is used here: `jax.lax.pmax(x, {axis})`.",
    "min": "Take the smallest over all devices before it is used here: `jax.lax.pmin(x, {axis})`.",
    "random": (
        "Each device draws its own random numbers for this leaf. Draw them from a key that all devices "
        "share, or average them with `jax.lax.pmean(x, {axis})`."
    ),
    "index": (
        "The value depends on `jax.lax.axis_index`. Keep what is per-device out of this leaf, or average it "
        "with `jax.lax.pmean(x, {axis})`."
    ),
}


def diagnose(call: Call) -> DivergenceReport:
    call = dataclasses.replace(call, is_output=is_array)
    report_progress("tracing the function")
    closed, given, paths = call.trace_with_variables()
    program = Builder.build(closed)
    if not any(op.name == "unshard" for op in program.walk()):
        raise TypeError(_NOT_MAPPED)
    report_progress("running the function")
    leaves = Leaves(program, given, dict(zip(paths, call.run().values(), strict=True)))
    diverged = list(leaves.diverged())
    if not diverged:
        return DivergenceReport("clean")

    report_progress(f"replaying {program.size:,} operations")
    replay = functools.cache(functools.partial(Replay, program, host_inputs(program, given)))
    searched = ((replay(leaf.axes).entry(leaf), leaf) for leaf in diverged)
    entries = [(entry, leaf) for entry, leaf in searched if entry]
    names = tuple(paths[leaf.output] for leaf in diverged)
    if not entries:
        bad = next((path for path, leaf in given.items() if copies_differ(leaf)), None)
        note = _UNREPRODUCED if bad is None else _ALREADY.format(path=bad)
        return DivergenceReport(
            "located", None, Place(names[0]), Place(bad) if bad else None, leaves=names, note=note
        )
    entries.sort(key=lambda each: each[0].path)
    report = _explained(program, *entries[0], leaves, list(given), paths)
    lines = {_own_line(entry.op.site): entry.operation for entry, _ in reversed(entries)}
    origins = dict.fromkeys(entry.operation for entry, _ in entries if entry.operation in lines.values())
    return dataclasses.replace(report, leaves=names, origins=tuple(origins))


def _explained(
    program: Block, entry: Entry, leaf: Leaf, leaves: Leaves, arguments: Sequence[str], outputs: Sequence[str]
) -> DivergenceReport:
    found = source_of(program, entry.value, leaves.per_device(leaf.axes), leaf.axes)
    axis = ", ".join(f'"{name}"' for name in sorted(leaf.axes))
    return DivergenceReport(
        "located",
        entry.operation,
        Place(outputs[leaf.output]),
        None if found.argument is None else Place(arguments[found.argument]),
        _computed_at(entry),
        remedy=_REMEDIES[_kind(entry, found)].format(axis=f"({axis})" if len(leaf.axes) > 1 else axis),
    )


def _kind(entry: Entry, found: Source) -> str:
    if entry.op.name in ("cond", "select_n") and entry.value is entry.op.ins[0]:
        return "condition"
    if entry.op.name in ("max", "min"):
        return entry.op.name
    if found.is_gradient:
        return "gradient"
    if found.is_random or found.is_axis_index or entry.value is None:
        return "random" if found.is_random else "index"
    return "value" if is_float(entry.value.dtype) else "count"


def _computed_at(entry: Entry) -> Frame | None:
    """The nearest other line of the user's that the per-device value passed."""
    var, here = entry.value, _own_line(entry.op.site)
    while var is not None and var.producer is not None and var.producer.name != "shard":
        op = var.producer
        line = _own_line(op.site)
        if line != here:
            return None if op.site.backward else line
        var = max(
            (x for x in op.ins if x.value is None), key=lambda x: x.shape == op.outs[0].shape, default=None
        )
    return None


def _own_line(site: Site) -> Frame | None:
    frames = site.frames()
    return next((frame for frame in frames if not frame.library_path), next(iter(frames), None))
