"""What `locate_divergence` returns."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from jaxrl_sentinel.sentinel.replay import text
from jaxrl_sentinel.sentinel.replay.operations import Operation
from jaxrl_sentinel.sentinel.replay.source import Frame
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
