"""What `check_gradient` returns."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from jaxrl_sentinel.sentinel.replay import text
from jaxrl_sentinel.sentinel.replay.operations import Operation
from jaxrl_sentinel.sentinel.report import MOST_SHOWN, Place, Report, Row


@dataclasses.dataclass(frozen=True)
class Growth:
    """How a small change of the inputs grows through a loop."""

    per_step: float  # the geometric mean
    steps: int


@dataclasses.dataclass(frozen=True)
class Jump:
    """The output just to either side of the point, less the output at the point."""

    left: float
    right: float


@dataclasses.dataclass(frozen=True, repr=False)
class GradientReport(Report):
    """Whether JAX's derivative of a function is its slope. Print it, or call `to_dict()`."""

    verdict: Literal["agrees", "wrong", "kink", "cut"]
    origin: Operation | None = None
    input: Place | None = None
    output: Place | None = None
    derivative: float | None = None  # JAX's, of `output` with respect to `input`
    left: float | None = None  # the slopes on either side of the point
    right: float | None = None
    modes: tuple[str, ...] = ()  # those that were checked, and a fault is in the last
    growth: Growth | None = None  # if chaos made the check go step by step
    unchecked: tuple[str, ...] = ()  # outputs whose slope could not be measured
    remedy: str | None = None
    note: str | None = None
    jump: Jump | None = None  # for a kink at which the value itself is not continuous

    @property
    def headline(self) -> str:
        return f"{self.verdict}: {self._finding()}"

    def _finding(self) -> str:
        name, where = self.origin.primitive if self.origin else "the function", text.at(self.origin)
        if self.verdict == "agrees":
            modes = " and ".join(mode for mode in self.modes if mode != "stepwise")
            extent = ", wherever that could be measured" if self.unchecked else ""
            manner = f", in {modes} mode" if modes else ""
            return f"JAX's derivative is the slope{extent}{manner}"
        if self.verdict == "cut":
            return f"{self.input} reaches {self._end} only through {name}{where}, which has no slope"
        if self.jump is not None:
            return f"{name} switches{where}, and the value jumps"
        if self.verdict == "kink":
            return f"{name} switches{where}, so the slopes to the left and right differ"
        if self.origin is None:
            return "JAX's derivative is not the function's slope"
        return f"the derivative stops following the values at {name}{where}"

    @property
    def _end(self) -> str:
        return "the output" if str(self.output) == "output" else str(self.output)

    def rows(self) -> Iterator[Row]:
        yield from text.origin_rows(self.origin)
        if self.jump is not None:
            yield "jump of", f"{self.output} as {self.input} moves"
            yield (
                "measured",
                f"{self.jump.left:+.4g} just to the left, {self.jump.right:+.4g} just to the right",
            )
        elif self.derivative is not None and self.left is not None and self.right is not None:
            yield "slope of", f"{self.output} with respect to {self.input}"
            yield "JAX gives", f"{self.derivative + 0:.5g}, in {self.modes[-1]} mode"
            sides = f"{self.left + 0:.5g} to the left, {self.right + 0:.5g} to the right"
            yield "measured", sides if self.verdict == "kink" else f"{(self.left + self.right) / 2 + 0:.5g}"
        growth = self.growth
        if growth is not None:
            rate = f"A small change grows {growth.per_step:.3g}× a step over {growth.steps:,} steps"
            yield "growth", f"{rate}, so the check went step by step, with that growth divided out."
        yield "unchecked", ", ".join(self.unchecked[:MOST_SHOWN]) or None
        yield "note", self.note
        yield "remedy", self.remedy
