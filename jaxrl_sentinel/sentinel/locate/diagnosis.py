"""What `locate` returns."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from jaxrl_sentinel.sentinel.replay import text
from jaxrl_sentinel.sentinel.replay.arrays import first_index
from jaxrl_sentinel.sentinel.replay.operations import Number, Operation
from jaxrl_sentinel.sentinel.replay.source import Frame
from jaxrl_sentinel.sentinel.report import MOST_SHOWN, UNLISTED, Report, Row


@dataclasses.dataclass(frozen=True)
class Element:
    """The first offending element of an argument or an output, and how many there are."""

    path: str
    index: tuple[int, ...]
    value: Number
    count: int

    @classmethod
    def of(cls, path: str, x: np.ndarray, where: np.ndarray) -> "Element":
        return cls(path, first_index(where), x[first_index(where)].item(), int(where.sum()))


@dataclasses.dataclass(frozen=True)
class Reading:
    """The values that passed one probe."""

    name: str
    role: Literal["value", "tangent", "cotangent"]
    steps: tuple[int, ...]
    magnitude: float  # the largest finite absolute value
    nonfinite: int


@dataclasses.dataclass(frozen=True)
class Probes:
    """The last probe upstream of the fault, and the first that the bad value passed."""

    before: Reading | None
    after: Reading | None


@dataclasses.dataclass(frozen=True)
class Growth:
    """A loop's carry grew until it overflowed."""

    of: Literal["value", "gradient"]
    per_step: float  # the geometric mean
    horizon: int  # this many steps stayed finite
    safe_horizon: int  # the square of the carry stayed finite for this many steps
    substeps: int | None = None  # if the steps counted here are substeps, how many make one step of the loop
    reconstructed: bool = False  # the value is a state that an adjoint solves backwards


@dataclasses.dataclass(frozen=True)
class Piece:
    """Operations that fail when they are compiled together, but not one at a time.

    If none are listed, no part failed when it was compiled again.
    """

    primitives: tuple[str, ...]
    lines: tuple[Frame, ...]
    steps: tuple[int, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(Report):
    """Why a function's output is not finite, or why it raised. Print it, or call `to_dict()`."""

    verdict: Literal["clean", "located", "input", "unreproduced"]
    origin: Operation | None = None
    input: Element | None = None
    output: Element | None = None
    # Where an infinity became a NaN, spread to other devices or caused more.
    chain: tuple[Operation, ...] = ()
    probes: Probes | None = None
    growth: Growth | None = None
    piece: Piece | None = None
    cause: str | None = None
    remedy: str | None = None
    note: str | None = None
    # `origin`, and every other line that would spoil the output by itself.
    origins: tuple[Operation, ...] = ()
    cured: bool | None = (
        None  # whether guarding those lines removed the fault, if that was tried in the replay
    )
    guard_hides: bool = False  # the operand is wrong, so a guard is no remedy
    at: dict[str, Number] | None = None  # the labels that a watched call was given
    error: str | None = None  # what the function raised
    # The argument whose infinity `origin` turned into a NaN.
    infinite_argument: str | None = dataclasses.field(default=None, metadata=UNLISTED)

    @property
    def came_in_with(self) -> str | None:
        """The argument whose value the function only passed on, or whose infinity it turned into a NaN."""
        return self.input.path if self.input else self.infinite_argument

    @property
    def headline(self) -> str:
        return f"{self.verdict}: {self.finding}"

    @property
    def finding(self) -> str:
        """The headline without the verdict."""
        if self.origin is not None and self.input is None:
            made = text.number(self.origin.result.value)
            return f"{self.origin.primitive} made {made}{text.at(self.origin)}, {self.origin.phase} pass"
        if self.input is not None:
            return f"{self.input.path} already holds {text.number(self.input.value)}"
        if self.verdict == "unreproduced":
            return "the function fails as it is compiled, but not one operation at a time"
        return "every output is finite" if self.output is None else "no operation made a non-finite value"

    def rows(self) -> Iterator[Row]:
        yield from text.origin_rows(self.origin)
        yield "at", text.labels(self.at) if self.at else None
        if self.input is not None:
            yield "argument", _element(self.input)
        if self.piece is not None:
            yield from _piece(self.piece)
        for link in self.chain:
            yield "then", _link(link)
        if self.output is not None:
            yield "reaches" if self.origin or self.input else "output", _element(self.output)
        yield "raises", self.error
        if self.probes is not None:
            yield "probes", _probes(self.probes)
        if self.growth is not None:
            yield "growth", _growth(self.growth)
        yield "note", self.note
        yield "remedy", self.remedy
        yield from _other_origins(self.origins)
        if self.cured is not None:
            yield "tried", _trial(self.cured, len(self.origins), self.guard_hides)

    def placed(self, steps: tuple[int, ...] = (), replica: int | None = None) -> "Diagnosis":
        """For a call that was replayed by itself: with the steps of the loops around it, and its device."""
        replicas = () if replica is None else (replica,)

        def place(each: Operation) -> Operation:
            return dataclasses.replace(each, steps=steps + each.steps, replica=replica, replicas=replicas)

        origins = tuple(map(place, self.origins))
        chain = tuple(map(place, self.chain))
        return self.amended(origin=next(iter(origins), None), origins=origins, chain=chain)

    def amended(self, **changes: Any) -> "Diagnosis":
        """A copy with other values for some fields, which can still `try_precision`."""
        copy = dataclasses.replace(self, **changes)
        vars(copy)["_experiment"] = vars(self).get("_experiment")
        return copy

    def try_precision(self) -> dict[str, bool]:
        """Reruns the function with more precision, and says whether that removes the fault.

        Returns:
            Whether the fault is gone with every float widened (`"float64"`), and with the highest matmul
            precision (`"highest_matmul"`). Random numbers stay the same.

        Raises:
            ValueError: The diagnosis is clean or was unpickled, or the fault does not recur.

        Example:
            >>> import jax.numpy as jnp
            >>> import jaxrl_sentinel as js
            >>> js.locate(jnp.exp, jnp.float32(100)).try_precision()
            {'float64': True, 'highest_matmul': False}
        """
        experiment: Callable[[], dict[str, bool]] | None = vars(self).get("_experiment")
        if experiment is None:
            raise ValueError(
                "There is nothing to rerun: this diagnosis is clean, or was copied without its function. "
                "Call try_precision() on what locate returned for the failing call."
            )
        return experiment()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_experiment"}


def _other_origins(origins: Sequence[Operation]) -> Iterator[Row]:
    for earlier, origin in enumerate(origins[1:], 1):
        step = f" in step {text.steps(origin.steps)}" if origin.steps else ""
        line = [text.frame(frame) for frame in origin.frames[:1]]
        yield "also", "\n".join([*line, f"{text.equation(origin)}{step}, {origin.phase} pass"])
        if origin.remedy not in (None, *(other.remedy for other in origins[:earlier])):
            yield "remedy", str(origin.remedy)


def _trial(cured: bool, lines: int, hides: bool) -> str:
    where = "that line" if lines == 1 else "both lines" if lines == 2 else f"all {lines} lines"
    if cured and hides:
        return f"With {where} guarded, the replay finds no other fault. But a guard only hides this one."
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
    what = "reconstructed state" if growth.reconstructed else growth.of
    return (
        f"The {what} grows {growth.per_step:.3g}× a {step}{each}. It stays finite for "
        f"{growth.horizon:,} {step}s, and its square for {growth.safe_horizon:,}."
    )


def _element(element: Element) -> str:
    index = f" at {list(element.index)}" if element.index else ""
    others = f", the first of {element.count:,}" if element.count > 1 else ""
    return f"{element.path}: {text.number(element.value)}{index}{others}"
