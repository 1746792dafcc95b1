"""Formats a diagnosis as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxrl_sentinel.sentinel.locate.diagnosis import (
        Diagnosis,
        Element,
        Growth,
        Number,
        Operand,
        Operation,
        Piece,
        Probes,
        Reading,
    )
    from jaxrl_sentinel.sentinel.replay.source import Frame

_WIDTH, _LABEL = 100, 11
_MOST_SHOWN = 8

Row = tuple[str, str]


def describe(diagnosis: Diagnosis) -> str:
    """A headline, then one labelled row per finding."""
    lines = [_headline(diagnosis)]
    for label, content in _rows(diagnosis):
        prose = label in ("growth", "note", "remedy", "raises", "tried")
        parts = (
            textwrap.wrap(content, _WIDTH - _LABEL, break_on_hyphens=False) if prose else content.split("\n")
        )
        lines += [f"  {'' if i else label:{_LABEL}}{part}" for i, part in enumerate(parts)]
    return "\n".join(lines)


def written_at(frames: Sequence[Frame]) -> str:
    return f"written at {frames[0].position}" if frames else "which the function closes over"


def _headline(d: Diagnosis) -> str:
    if d.origin is not None:
        where = f" at {d.origin.frames[0].position}" if d.origin.frames else ""
        made = _number(d.origin.result.value)
        return f"located: {d.origin.primitive} made {made}{where}, {d.origin.phase} pass"
    if d.input is not None:
        return f"input: {d.input.path} already holds {_number(d.input.value)}"
    if d.verdict == "unreproduced":
        return "unreproduced: the function fails as it is compiled, but not one operation at a time"
    return (
        "clean: every output is finite" if d.output is None else "clean: no operation made a non-finite value"
    )


def _rows(d: Diagnosis) -> Iterator[Row]:
    if d.origin is not None:
        yield from _origin(d.origin)
    if d.input is not None:
        yield "argument", _element(d.input)
    if d.piece is not None:
        yield from _piece(d.piece)
    for link in d.chain:
        yield "then", _link(link)
    if d.output is not None:
        yield "reaches" if d.origin or d.input else "output", _element(d.output)
    if d.error is not None:
        yield "raises", d.error
    if d.probes is not None:
        yield "probes", _probes(d.probes)
    if d.growth is not None:
        yield "growth", _growth(d.growth)
    if d.note is not None:
        yield "note", d.note
    if d.remedy is not None:
        yield "remedy", d.remedy
    yield from _other_origins(d.origins)
    if d.cured is not None:
        yield "tried", _trial(d.cured, len(d.origins))


def _other_origins(origins: Sequence[Operation]) -> Iterator[Row]:
    for earlier, origin in enumerate(origins[1:], 1):
        step = f" in step {_steps(origin.steps)}" if origin.steps else ""
        line = [_frame(frame) for frame in origin.frames[:1]]
        yield "also", "\n".join([*line, f"{_equation(origin)}{step}, {origin.phase} pass"])
        if origin.remedy not in (None, *(other.remedy for other in origins[:earlier])):
            yield "remedy", str(origin.remedy)


def _trial(cured: bool, lines: int) -> str:
    where = "that line" if lines == 1 else "both lines" if lines == 2 else f"all {lines} lines"
    return f"With {where} guarded in the replay, the fault {'is gone' if cured else 'remains'}."


def _origin(origin: Operation) -> Iterator[Row]:
    # The innermost frame may be a library's. If so, the user's own line matters as much.
    own = next((frame for frame in origin.frames if not frame.library_path), None)
    for label, frame in zip(("line", "called by"), dict.fromkeys([*origin.frames[:1], own]), strict=False):
        if frame is not None:
            yield label, _frame(frame)
    yield (
        "operation",
        _equation(origin) + ("\n(it cannot be entered, so it counts as one step)" * origin.opaque),
    )
    if origin.steps:
        yield "step", _steps(origin.steps)
    if origin.index:
        others = f", the first of {origin.count:,}" if origin.count > 1 else ""
        yield "element", f"{list(origin.index)} of {_type(origin.result)}{others}"
    if origin.replicas:
        yield "device" + "s" * (len(origin.replicas) > 1), ", ".join(map(str, origin.replicas))


def _link(link: Operation) -> str:
    converted = all(operand.value is not None for operand in link.operands) and len(link.operands) > 1
    what = _equation(link) if converted else f"{link.primitive} gave {_number(link.result.value)}"
    if len(link.replicas) > 1:
        what += f" on {len(link.replicas)} devices"
    where = f" at {link.frames[0].position}" if link.frames else ""
    return what + where + (f", step {_steps(link.steps)}" if link.steps else "")


def _piece(piece: Piece) -> Iterator[Row]:
    if not piece.primitives:
        if piece.steps:
            yield "step", _steps(piece.steps)
        yield "piece", "none: compiled afresh, it did not fail either"
        yield "note", "Suspect a callback or other state that changes between runs, or the machine."
        return
    more = len(piece.primitives) - _MOST_SHOWN
    yield "piece", ", ".join(piece.primitives[:_MOST_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
    for frame in piece.lines[-_MOST_SHOWN:]:
        yield "", _frame(frame)


def _probes(probes: Probes) -> str:
    def line(word: str, reading: Reading) -> str:
        step = f" in step {_steps(reading.steps)}" if reading.steps else ""
        state = f"{reading.nonfinite:,} non-finite, the rest" if reading.nonfinite else "finite,"
        return f"{word} {reading.name!r}{step}: {reading.role} {state} up to {reading.magnitude:.3g}"

    sides = (("after ", probes.before), ("before", probes.after))
    return "\n".join(line(word, reading) for word, reading in sides if reading is not None)


def _growth(growth: Growth) -> str:
    step = "step" if growth.substeps is None else "substep"
    each = f", with {growth.substeps:,} substeps to a step" if growth.substeps else ""
    return (
        f"The {growth.of} grows {growth.per_step:.3g}× a {step}{each}. It stays finite for "
        f"{growth.horizon:,} {step}s, and its square for {growth.safe_horizon:,}."
    )


def _equation(operation: Operation) -> str:
    operands = ", ".join(map(_operand, operation.operands[:_MOST_SHOWN]))
    return (
        f"{operation.primitive}({operands}) = {_number(operation.result.value)} in {operation.result.dtype}"
    )


def _operand(operand: Operand) -> str:
    if operand.value is not None:
        return _number(operand.value)
    span = "" if operand.min is None else f" from {_number(operand.min)} to {_number(operand.max)}"
    return _type(operand) + span


def _type(operand: Operand) -> str:
    return f"{operand.dtype}[{','.join(map(str, operand.shape))}]"


def _element(element: Element) -> str:
    index = f" at {list(element.index)}" if element.index else ""
    others = f", the first of {element.count:,}" if element.count > 1 else ""
    return f"{element.path}: {_number(element.value)}{index}{others}"


def _number(value: Number | None) -> str:
    return f"{value:.7g}" if isinstance(value, float | complex) else str(value)


def _steps(steps: Sequence[int]) -> str:
    return " > ".join(map(str, steps))


def _frame(frame: Frame) -> str:
    return f"{frame.position} in {frame.function}" + (f"\n    {frame.code}" if frame.code else "")
