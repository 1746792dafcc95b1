"""Puts an operation into words, so that every tool shows one in the same way."""

from collections.abc import Iterator, Mapping, Sequence

from jaxrl_sentinel.sentinel.replay.operations import MappedAxis, Number, Operand, Operation
from jaxrl_sentinel.sentinel.replay.source import Frame
from jaxrl_sentinel.sentinel.report import MOST_SHOWN, Row, plural


def origin_rows(origin: Operation | None) -> Iterator[Row]:
    if origin is None:
        return
    # The innermost frame may be a library's. If so, the user's own line matters as much.
    own = next((each for each in origin.frames if not each.library_path), None)
    for label, each in zip(("line", "called by"), dict.fromkeys([*origin.frames[:1], own]), strict=False):
        if each is not None:
            yield label, frame(each)
    yield "operation", equation(origin)
    if origin.opaque:
        yield "", "(it cannot be entered, so it counts as one step)"
    if origin.steps:
        yield "step", _steps_of_loops(origin)
    if origin.axes:
        yield "member", "\n".join(map(_member, origin.axes))
    if origin.index:
        others = f", the first of {origin.count:,}" if origin.count > 1 else ""
        yield "element", f"{list(origin.index)} of {_type(origin.result)}{others}"
    if origin.replicas:
        yield plural("device", len(origin.replicas)), ", ".join(map(str, origin.replicas))


def at(origin: Operation | None) -> str:
    """As in " at file.py:12", if the line is known."""
    return f" at {origin.frames[0].position}" if origin and origin.frames else ""


def equation(operation: Operation) -> str:
    call = f"{operation.primitive}({', '.join(map(_operand, operation.operands[:MOST_SHOWN]))})"
    result = operation.result
    return call if result.value is None else f"{call} = {number(result.value)} in {result.dtype}"


def number(value: Number | None) -> str:
    return f"{value:.7g}" if isinstance(value, float | complex) else str(value)


def steps(numbers: Sequence[int]) -> str:
    return " > ".join(map(str, numbers))


def labels(values: Mapping[str, Number]) -> str:
    return ", ".join(f"{name} {number(value)}" for name, value in values.items())


def _steps_of_loops(origin: Operation) -> str:
    if not any(origin.loops):
        return steps(origin.steps)
    loops = [*[None] * len(origin.steps), *origin.loops][-len(origin.steps) :]
    return "\n".join(
        f"{step} of the loop at {loop.position} in {loop.function}" if loop else str(step)
        for step, loop in zip(origin.steps, loops, strict=True)
    )


def _member(axis: MappedAxis) -> str:
    name = f"the vmap of {axis.function}" if axis.function else "the vmap"
    name += f" at {axis.frame.position}" if axis.frame else ""
    if axis.member is None:
        return f"shared or unknown, in {name}"
    line = f"{axis.member} of {axis.size:,} in {name}"
    if not axis.others:
        return line
    others = [str(member) for member in axis.others[:MOST_SHOWN]]
    if any(axis.others_at):
        others = [f"{member} ({labels(at)})" for member, at in zip(others, axis.others_at, strict=False)]
    more = f" and {len(axis.others) - MOST_SHOWN:,} more" if len(axis.others) > MOST_SHOWN else ""
    return f"{line}\n    also failed: {', '.join(others)}{more}"


def frame(shown: Frame) -> str:
    return f"{shown.position} in {shown.function}" + (f"\n    {shown.code}" if shown.code else "")


def _operand(operand: Operand) -> str:
    if operand.value is not None:
        return number(operand.value)
    span = "" if operand.min is None else f" from {number(operand.min)} to {number(operand.max)}"
    return _type(operand) + span


def _type(operand: Operand) -> str:
    return f"{operand.dtype}[{','.join(map(str, operand.shape))}]"
