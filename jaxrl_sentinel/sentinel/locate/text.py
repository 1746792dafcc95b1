"""Formats a diagnosis as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jaxrl_sentinel.sentinel import text
from jaxrl_sentinel.sentinel.replay.operations import Operation
from jaxrl_sentinel.sentinel.replay.source import Frame
from jaxrl_sentinel.sentinel.text import MOST_SHOWN, Row

if TYPE_CHECKING:
    from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis, Element, Growth, Piece, Probes, Reading


def describe(diagnosis: Diagnosis) -> str:
    return text.lay_out(_headline(diagnosis), _rows(diagnosis))


def written_at(frames: Sequence[Frame]) -> str:
    return f"written at {frames[0].position}" if frames else "which the function closes over"


def _headline(d: Diagnosis) -> str:
    if d.origin is not None:
        made = text.number(d.origin.result.value)
        return f"located: {d.origin.primitive} made {made}{text.at(d.origin)}, {d.origin.phase} pass"
    if d.input is not None:
        return f"input: {d.input.path} already holds {text.number(d.input.value)}"
    if d.verdict == "unreproduced":
        return "unreproduced: the function fails as it is compiled, but not one operation at a time"
    return (
        "clean: every output is finite" if d.output is None else "clean: no operation made a non-finite value"
    )


def _rows(d: Diagnosis) -> Iterator[Row]:
    yield from text.origin_rows(d.origin)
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
        step = f" in step {text.steps(origin.steps)}" if origin.steps else ""
        line = [text.frame(frame) for frame in origin.frames[:1]]
        yield "also", "\n".join([*line, f"{text.equation(origin)}{step}, {origin.phase} pass"])
        if origin.remedy not in (None, *(other.remedy for other in origins[:earlier])):
            yield "remedy", str(origin.remedy)


def _trial(cured: bool, lines: int) -> str:
    where = "that line" if lines == 1 else "both lines" if lines == 2 else f"all {lines} lines"
    return f"With {where} guarded in the replay, the fault {'is gone' if cured else 'remains'}."


def _link(link: Operation) -> str:
    converted = all(operand.value is not None for operand in link.operands) and len(link.operands) > 1
    what = text.equation(link) if converted else f"{link.primitive} gave {text.number(link.result.value)}"
    if len(link.replicas) > 1:
        what += f" on {len(link.replicas)} devices"
    return what + text.at(link) + (f", step {text.steps(link.steps)}" if link.steps else "")


def _piece(piece: Piece) -> Iterator[Row]:
    if not piece.primitives:
        if piece.steps:
            yield "step", text.steps(piece.steps)
        yield "piece", "none: compiled afresh, it did not fail either"
        yield "note", "Suspect a callback or other state that changes between runs, or the machine."
        return
    more = len(piece.primitives) - MOST_SHOWN
    yield "piece", ", ".join(piece.primitives[:MOST_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
    for frame in piece.lines[-MOST_SHOWN:]:
        yield "", text.frame(frame)


def _probes(probes: Probes) -> str:
    def line(word: str, reading: Reading) -> str:
        step = f" in step {text.steps(reading.steps)}" if reading.steps else ""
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


def _element(element: Element) -> str:
    index = f" at {list(element.index)}" if element.index else ""
    others = f", the first of {element.count:,}" if element.count > 1 else ""
    return f"{element.path}: {text.number(element.value)}{index}{others}"
