"""What happened to a non-finite element on its way to an output.

A tag is the number of the next notable `Event` downstream, plus two bits about the way from there to the
output: `FORWARD` if no operation of a backward pass lies on it, and `OPEN` if none could absorb an infinity.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from jaxrl_sentinel.sentinel.locate.arrays import Arrays, align, first
from jaxrl_sentinel.sentinel.locate.diagnosis import Operand, Operation
from jaxrl_sentinel.sentinel.locate.flow import Elementwise, Opaque, flow_of
from jaxrl_sentinel.sentinel.locate.program import Op

FORWARD, OPEN = 1 << 30, 1 << 29
FLAGS = FORWARD | OPEN

# One array of tags per value, or None where no element is tagged.
Tags = Sequence[np.ndarray | None]

# birth: finite operands gave a non-finite result.    constant: a NaN constant was used.
# conversion: infinities gave a NaN.                  derivative: a bad factor met a cotangent.
Kind = Literal["birth", "constant", "conversion", "derivative", "collective", "probe"]


def merge(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    return a if b is None else b if a is None else np.asarray(np.maximum(a, b))


def only(tags: np.ndarray | None, where: Any) -> np.ndarray | None:
    """The tags on these elements, or None if there are none."""
    if tags is None:
        return None
    tags = np.asarray(tags * where, np.int32)
    return tags if tags.any() else None


@dataclasses.dataclass(frozen=True)
class Place:
    """A point in the execution. Moments sort in the order things happen."""

    moment: tuple[int, ...] = ()  # position in a block, then iteration or branch, then position, and so on
    steps: tuple[int, ...] = ()

    def inside(self, number: int, step: int | None = None) -> "Place":
        return Place((*self.moment, number), self.steps if step is None else (*self.steps, step))


@dataclasses.dataclass(frozen=True)
class Event:
    kind: Kind
    op: Op
    place: Place
    tag: int
    operands: tuple[Operand, ...]
    result: Operand
    index: tuple[int, ...]
    count: int
    replicas: tuple[int, ...]

    def operation(self) -> Operation:
        return Operation(
            primitive=self.op.name,
            operands=self.operands,
            result=self.result,
            phase="forward" if self.tag & FORWARD else "backward",
            frames=self.op.site.frames(),
            steps=self.place.steps,
            index=self.index,
            count=self.count,
            replica=self.replicas[0] if self.replicas else None,
            replicas=self.replicas,
            opaque=flow_of(self.op) is Opaque,
        )


def witness(
    kind: Kind, op: Op, place: Place, ins: Arrays, out: np.ndarray, tags: np.ndarray, where: np.ndarray
) -> Event:
    """Describes the first element of `out` that is set in `where`."""
    lead, element = len(op.axes), first(where)
    device = element[:lead]

    def operand(x: np.ndarray) -> Operand:
        dtype, shape = str(x.dtype), x.shape[lead:]
        if flow_of(op) is Elementwise:
            return Operand(dtype, shape, np.broadcast_to(align(x, out.ndim), out.shape)[element].item())
        shard = np.asarray(x[device])
        if shard.size == 1:
            return Operand(dtype, shape, shard.item())
        finite = (np.abs(shard) if x.dtype.kind == "c" else shard)[np.isfinite(shard)]
        return Operand(
            dtype, shape, None, *((finite.min().item(), finite.max().item()) if finite.size else ())
        )

    replicas = np.flatnonzero(where.any(tuple(range(lead, where.ndim)))).tolist() if lead else []
    return Event(
        kind=kind,
        op=op,
        place=place,
        tag=int(tags[element]),
        operands=tuple(map(operand, ins)),
        result=Operand(str(out.dtype), out.shape[lead:], out[element].item()),
        index=element[lead:],
        count=int(where.sum()),
        replicas=tuple(replicas),
    )


class Trail:
    """Events, each linked by its tag to the next. Every chain ends at the number of an output."""

    def __init__(self) -> None:
        self.links: list[Event | int] = [-1]  # tag 0 means no tag

    def start(self, output: int, where: np.ndarray) -> np.ndarray:
        self.links.append(output)
        return np.where(where, FLAGS | len(self.links) - 1, 0).astype(np.int32)

    def extend(
        self,
        kind: Kind,
        op: Op,
        place: Place,
        ins: Arrays,
        out: np.ndarray,
        tags: np.ndarray,
        where: np.ndarray,
    ) -> np.ndarray:
        """`tags`, with those set in `where` leading first to a new event."""
        extended = np.array(tags)
        for tag in np.unique(tags[where]):
            these = where & (tags == tag)
            self.links.append(witness(kind, op, place, ins, out, tags, these))
            extended[these] = tag & FLAGS | len(self.links) - 1
        return extended

    def follow(self, tag: int) -> Iterator[Event]:
        while isinstance(link := self.links[tag & ~FLAGS], Event):
            yield link
            tag = link.tag

    def output(self, tag: int) -> int:
        """The number of the output that `tag` leads to."""
        while isinstance(link := self.links[tag & ~FLAGS], Event):
            tag = link.tag
        return link
