"""What `compare` returns."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from jaxrl_sentinel.sentinel.replay import text
from jaxrl_sentinel.sentinel.replay.operations import Number, Operation
from jaxrl_sentinel.sentinel.report import Place, Report, Row

_REFERENCES = {"eager": "eager execution", "highest": "the highest matmul precision"}


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Report):
    """Whether two ways to run a function give the same outputs. Print it, or call `to_dict()`."""

    verdict: Literal["agrees", "differs"]
    against: str
    output: Place | None = None  # the element that differs most
    value: Number | None = None
    reference: Number | None = None
    digits_lost: float | None = None  # decimal, out of the `digits` of the output's dtype
    digits: float | None = None
    origin: Operation | None = None
    exact: Number | None = None  # what the origin's result should have been
    runs: int = 0  # for how many steps of a loop the origin's rounding matters
    cause: str | None = None
    remedy: str | None = None
    note: str | None = None

    @property
    def headline(self) -> str:
        return f"{self.verdict}: {self._finding()}"

    def _finding(self) -> str:
        reference = _REFERENCES.get(self.against, self.against)
        if self.verdict == "agrees":
            return f"every output matches {reference}, to within its own precision"
        who = f"{self.origin.primitive}{text.at(self.origin)}" if self.origin else "the function"
        if self.digits_lost is None or self.digits is None:
            return f"{who} gives another result than {reference}"
        return f"{who} loses {self.digits_lost:.1f} of {self.digits:.1f} digits, against {reference}"

    def rows(self) -> Iterator[Row]:
        yield from text.origin_rows(self.origin)
        if self.origin is not None:
            again = f", and its rounding matters for {self.runs:,} steps" if self.runs > 1 else ""
            looks_right = text.number(self.exact) == text.number(self.origin.result.value)
            yield "should be", (str(self.exact) if looks_right else text.number(self.exact)) + again
        if self.output is not None:
            reference = _REFERENCES.get(self.against, self.against)
            numbers = f"{text.number(self.value)}, and {text.number(self.reference)} with {reference}"
            yield "reaches" if self.origin else "output", f"{self.output}: {numbers}"
        yield "note", self.note
        yield "remedy", self.remedy
