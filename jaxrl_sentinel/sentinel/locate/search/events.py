"""Marks the elements that the search follows with tags, and records what happened to each on its way out.

A tag is a positive int32, and 0 means no tag. Its low bits are the number of the next `Event` on the way to
the output. Two high bits describe the rest of that way: `FORWARD` is set if it has no operation of a backward
pass, and `UNABSORBED` if it has none that could make an infinity finite, as `tanh` does.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from jaxrl_sentinel.sentinel.locate.search.dataflow import Opaque, flow_of
from jaxrl_sentinel.sentinel.replay import operations
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, first_index
from jaxrl_sentinel.sentinel.replay.operations import Operand, Operation
from jaxrl_sentinel.sentinel.replay.program import Op
from jaxrl_sentinel.sentinel.replay.runner import Position
from jaxrl_sentinel.sentinel.replay.source import Frame

FORWARD, UNABSORBED = 1 << 30, 1 << 29
FLAGS = FORWARD | UNABSORBED

# One array of tags per value, or None where no element is tagged.
Tags = Sequence[np.ndarray | None]


def merge_tags(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    return a if b is None else b if a is None else np.asarray(np.maximum(a, b))


def mask_tags(tags: np.ndarray | None, where: np.ndarray | np.bool_) -> np.ndarray | None:
    """The tags on the elements in `where`, or None if there are none."""
    if tags is None:
        return None
    tags = np.asarray(tags * where, np.int32)
    return tags if tags.any() else None


# created:     finite operands gave a non-finite result.
# compiled:    the same, but only in a compiled run, so the operands are not known.
# constant:    a non-finite constant was used.
# inf_to_nan:  infinities gave a NaN.
# derivative:  a cotangent was multiplied or divided by a non-finite factor.
# mask:        it was multiplied by a mask of zeros and ones.
# decision:    it became a condition, an index or an error.
# collective, probe:  the value passed through one.
Kind = Literal[
    "created", "compiled", "constant", "inf_to_nan", "derivative", "mask", "decision", "collective", "probe"
]


@dataclasses.dataclass(frozen=True)
class Event:
    """Something that one operation did to a tagged element. `tag` leads on to the next event."""

    kind: Kind
    op: Op
    position: Position
    tag: int
    operands: tuple[Operand, ...]
    result: Operand
    index: tuple[int, ...]
    count: int
    replicas: tuple[int, ...]
    where: np.ndarray | None = dataclasses.field(default=None, compare=False)  # for an origin, its elements

    @property
    def line(self) -> tuple[Frame | None, Frame | None]:
        """What a user would have to mend: the innermost line, and the innermost outside any library."""
        frames = self.op.site.frames()
        return next(iter(frames), None), next((frame for frame in frames if not frame.library_path), None)

    def operation(self) -> Operation:
        return Operation(
            primitive=self.op.name,
            operands=self.operands,
            result=self.result,
            phase="forward" if self.tag & FORWARD else "backward",
            frames=self.op.site.frames(),
            steps=self.position.steps,
            index=self.index,
            count=self.count,
            replica=self.replicas[0] if self.replicas else None,
            replicas=self.replicas,
            opaque=flow_of(self.op) is Opaque,
            loops=self.op.site.loops(),
        )


def describe_event(
    kind: Kind, op: Op, position: Position, ins: Arrays, out: np.ndarray, tags: np.ndarray, where: np.ndarray
) -> Event:
    """The event for the first element of `out` that is set in `where`."""
    shown = operations.seen(op, position.steps, ins, out, where)
    return Event(
        kind=kind,
        op=op,
        position=position,
        tag=int(tags[first_index(where)]),
        operands=shown.operands,
        result=shown.result,
        index=shown.index,
        count=shown.count,
        replicas=shown.replicas,
        where=where if kind in ("created", "constant", "inf_to_nan") else None,
    )


class EventLog:
    """All events of a search, as linked lists. Each list ends with the number of an output."""

    def __init__(self) -> None:
        self.links: list[Event | int] = [-1]  # tag 0 means no tag

    def start(self, output: int, where: np.ndarray) -> np.ndarray:
        """New tags for the elements in `where` of the output with this number."""
        self.links.append(output)
        return np.where(where, FLAGS | len(self.links) - 1, 0).astype(np.int32)

    def extend(
        self,
        kind: Kind,
        op: Op,
        position: Position,
        ins: Arrays,
        out: np.ndarray,
        tags: np.ndarray,
        where: np.ndarray,
    ) -> np.ndarray:
        """Records an event for the elements in `where`, and returns `tags` with theirs pointing to it."""
        extended = np.array(tags)
        for tag in np.unique(tags[where]):
            these = where & (tags == tag)
            self.links.append(describe_event(kind, op, position, ins, out, tags, these))
            extended[these] = tag & FLAGS | len(self.links) - 1
        return extended

    def follow(self, tag: int) -> Iterator[Event]:
        """The events on the way from an element with this tag to the output."""
        link = self.links[tag & ~FLAGS]
        while isinstance(link, Event):
            yield link
            link = self.links[link.tag & ~FLAGS]

    def output(self, tag: int) -> int:
        """The number of the output that `tag` leads to."""
        link = self.links[tag & ~FLAGS]
        while isinstance(link, Event):
            link = self.links[link.tag & ~FLAGS]
        return link
