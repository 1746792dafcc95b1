"""Finds lines that do not do what they say: an update or a draw that is lost, and an index past an end."""

import ast
import collections
from collections.abc import Callable, Iterable, Iterator

from jaxrl_sentinel.sentinel.logic import program
from jaxrl_sentinel.sentinel.logic.reach import OUTPUT, SIGNAL, USED
from jaxrl_sentinel.sentinel.logic.report import Finding, Origin
from jaxrl_sentinel.sentinel.logic.switches import Switches, assignment
from jaxrl_sentinel.sentinel.logic.traces import Flow
from jaxrl_sentinel.sentinel.replay.program import Op
from jaxrl_sentinel.sentinel.replay.source import Frame

_AT_METHODS = ("add", "apply", "divide", "max", "min", "mul", "multiply", "power", "set", "subtract")
_INDEXING = ("getitem", "get", "take", "take_along_axis", *_AT_METHODS)


def lost_work(flow: Flow) -> Iterator[Finding]:
    switches = Switches(flow)
    yield from _dropped_updates(flow, switches)
    yield from _overruns(flow)
    yield from _dead_draws(flow, switches)


def _dropped_updates(flow: Flow, switches: Switches) -> Iterator[Finding]:
    updates = [op for op in flow.operations() if program.is_update(op) and _is_written(op, flow)]
    dropped = _always_lost(updates, lambda op: not flow.reach.of(op) & OUTPUT)
    continued = {op.ins[0].producer for op in dropped}  # of a chain of updates, the last was dropped
    for op in dropped:
        if op not in continued and not switches.could_use(op):
            yield Finding(
                "dropped_update",
                "The result of this update is discarded or overwritten, so the environment runs as if the "
                "line were not there.",
                _from_its_first_line(op),
                "`.at[...]` returns a new array. Keep it, as in `x = x.at[i].set(a)`, and start any later "
                "update from it.",
            )


def _from_its_first_line(op: Op) -> Origin:
    """In an update of several lines, Python points at the one with `.set`, and the array is named above."""
    (code, _), frames = op.site.stack()[0], Origin.of(op).frames
    start = getattr(assignment(code, frames[0].line), "lineno", frames[0].line)
    return Origin(tuple(dict.fromkeys([Frame.at(code, start), *frames])))


def _dead_draws(flow: Flow, switches: Switches) -> Iterator[Finding]:
    draws = [op for op in flow.operations() if op.name == "draw" and flow.own.wrote(op)]
    for op in _always_lost(draws, lambda op: not flow.reach.of(op) & SIGNAL):
        if switches.could_use(op):
            continue
        is_kept = flow.reach.of(op) & OUTPUT
        yield Finding(
            "dead_randomization",
            f"This value is drawn{' and stored' if is_kept else ''}, but reaches no observation, reward or "
            "termination, in any step. The agent is trained without this randomisation.",
            Origin.of(op),
            "Read the stored value where it should act, in place of any constant. Or else delete the draw."
            if is_kept
            else "Look below it for a line that overwrites the value, or starts again from the original.",
        )


def _always_lost(ops: Iterable[Op], is_lost: Callable[[Op], bool]) -> list[Op]:
    """A helper may compute more than one of its callers needs, so each caller must lose the work.

    So may a Python loop in some of its turns. Those count if a turn that is kept updates the same array.
    """

    def lost(turns: list[Op]) -> list[Op]:
        restarted = {op.ins[0] for op in turns if program.is_update(op) and not is_lost(op)}
        found = list(filter(is_lost, turns))
        return found if found == turns else [op for op in found if op.ins[0] in restarted]

    calls = collections.defaultdict[object, dict[object, list[Op]]](dict)
    for op in (op for op in ops if 0 not in op.outs[0].shape):
        calls[op.site.expression()].setdefault(op.site.stack(), []).append(op)
    return [
        op
        for callers in calls.values()
        if all(map(lost, callers.values()))
        for turns in callers.values()
        for op in lost(turns)
    ]


def _overruns(flow: Flow) -> Iterator[Finding]:
    for op in flow.operations():
        for start, size in program.overruns(op)[:1]:
            is_used = (flow.reach[op.outs[0]] & USED).astype(bool) & program.overrunning(op)
            if is_used.any() and _is_written(op, flow) and not (_names_a_mode(op) or _varies(op, flow)):
                yield Finding("out_of_bounds", _overrun(op, start, size), Origin.of(op), _IN_BOUNDS)


def _varies(op: Op, flow: Flow) -> bool:
    """A computed index may be a constant in `reset`, and only there."""
    others = (other for other in flow.step.walk() if other.name == op.name and not program.overruns(other))
    return any(
        other.site.expression() == op.site.expression()
        for other in others
        if any(other.ins[i].value is None for i in program.index_operands(other))
    )


_IN_BOUNDS = (
    "Correct the index, or the array's shape. If it is meant, say so with `.at[i].get(mode=...)` or "
    "`.at[i].set(x, mode=...)`."
)


def _overrun(op: Op, start: int, size: int) -> str:
    what = f"The index {start}" if start >= size else f"The slice from {start}"
    if start < 0:  # JAX has added the size to it, once or twice
        what = "A negative index"
    if op.name.startswith("scatter"):
        effect = "drops the update, so training never sees it"
    elif op.name == "gather" and op.params["mode"].name == "FILL_OR_DROP":
        effect = "gives a fill value, such as NaN, which training then uses"
    else:
        effect = "moves it inside, so training uses the wrong element"
    return f"{what} goes outside an axis of size {size}. JAX raises no error: it {effect}."


def _is_written(op: Op, flow: Flow) -> bool:
    """Whether the user wrote this indexing, and not a function such as `jnp.unique` that indexes inside."""
    if not flow.own.wrote(op) or op.site.backward:
        return False
    called = next((name.strip("_") for name in op.site.routines() if name != "op"), "")
    return called in _INDEXING or called.startswith("dynamic_")


def _names_a_mode(op: Op) -> bool:
    """A program does not show whether `mode="drop"` was written, or is the default."""
    written = op.site.written()
    return isinstance(written, ast.Call) and any(
        word.arg in ("mode", "fill_value") for word in written.keywords
    )
