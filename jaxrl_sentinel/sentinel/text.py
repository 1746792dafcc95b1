"""Lays a report out as a headline and labelled rows. Every tool shows an operation in the same way."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from jaxrl_sentinel.sentinel.replay.operations import Number, Operand, Operation
from jaxrl_sentinel.sentinel.replay.source import Frame

MOST_SHOWN = 8
_WIDTH, _LABEL = 100, 11
_PROSE = ("growth", "note", "remedy", "raises", "tried")

Row = tuple[str, str | None]
"""A label and its content. A row without content is left out."""


def lay_out(headline: str, rows: Iterable[Row]) -> str:
    lines = [headline]
    for label, content in rows:
        if content is not None:
            wrapped = textwrap.wrap(content, _WIDTH - _LABEL, break_on_hyphens=False)
            parts = wrapped if label in _PROSE else content.split("\n")
            lines += [f"  {'' if i else label:{_LABEL}}{part}" for i, part in enumerate(parts)]
    return "\n".join(lines)


def origin_rows(origin: Operation | None) -> Iterator[Row]:
    if origin is None:
        return
    # The innermost frame may be a library's. If so, the user's own line matters as much.
    own = next((each for each in origin.frames if not each.library_path), None)
    for label, each in zip(("line", "called by"), dict.fromkeys([*origin.frames[:1], own]), strict=False):
        if each is not None:
            yield label, frame(each)
    yield "operation", equation(origin) + "\n(it cannot be entered, so it counts as one step)" * origin.opaque
    if origin.steps:
        yield "step", steps(origin.steps)
    if origin.index:
        others = f", the first of {origin.count:,}" if origin.count > 1 else ""
        yield "element", f"{list(origin.index)} of {_type(origin.result)}{others}"
    if origin.replicas:
        yield "device" + "s" * (len(origin.replicas) > 1), ", ".join(map(str, origin.replicas))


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


def frame(shown: Frame) -> str:
    return f"{shown.position} in {shown.function}" + (f"\n    {shown.code}" if shown.code else "")


def _operand(operand: Operand) -> str:
    if operand.value is not None:
        return number(operand.value)
    span = "" if operand.min is None else f" from {number(operand.min)} to {number(operand.max)}"
    return _type(operand) + span


def _type(operand: Operand) -> str:
    return f"{operand.dtype}[{','.join(map(str, operand.shape))}]"
