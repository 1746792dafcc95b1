"""What a comparison of two versions returns, and how a suspect is shown in it."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

import numpy as np

from jaxrl_sentinel.sentinel.replay import operations, text
from jaxrl_sentinel.sentinel.replay.arrays import first_index
from jaxrl_sentinel.sentinel.replay.operations import Number, Operation
from jaxrl_sentinel.sentinel.replay.source import Frame
from jaxrl_sentinel.sentinel.report import Place, Report, Row
from jaxrl_sentinel.sentinel.versions.counterparts import Suspect
from jaxrl_sentinel.sentinel.versions.tape import GIVEN, MOVES, RESHAPES, Entry, key_of
from jaxrl_sentinel.sentinel.versions.values import gaps, is_telling

_LARGEST = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True)
class Counterpart:
    """What the old version has in place of the origin's result."""

    value: Number
    primitive: str | None = None
    frames: tuple[Frame, ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class VersionComparison(Report):
    """Whether two versions of a function compute the same. Print it, or call `to_dict()`."""

    verdict: Literal["agrees", "differs"]
    against: str
    output: Place | None = None
    value: Number | None = None
    reference: Number | None = None  # the old version's output there
    origin: Operation | None = None
    old: Counterpart | None = None
    versions: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)  # old and new
    note: str | None = None

    @property
    def headline(self) -> str:
        if self.verdict == "agrees":
            return f"agrees: every output matches {self.against}, apart from rounding"
        if self.origin is None:
            return f"differs: the outputs are not those of {self.against}"
        return f"differs: {self.origin.primitive}{text.at(self.origin)} parts from {self.against}"

    def rows(self) -> Iterator[Row]:
        yield from text.origin_rows(self.origin)
        if self.origin is not None and self.old is not None:
            number = _told_apart(self.old.value, self.origin.result.value)[0]
            made = f", from {self.old.primitive}" if self.old.primitive else ""
            yield "was", number + made + "".join(f" at {text.frame(each)}" for each in self.old.frames[:1])
        if self.output is not None:
            numbers = ", which was ".join(_told_apart(self.value, self.reference))
            yield "reaches" if self.origin else "output", f"{self.output}: {numbers}"
        changed = [f"{name} {new}, which was {old}" for name, (old, new) in self.versions.items()]
        yield "versions", "\n".join(changed) or None
        yield "note", self.note


def _told_apart(*numbers: Number | None) -> list[str]:
    """With all their digits, if the first seven are the same."""
    short = list(map(text.number, numbers))
    return short if len(set(short)) > 1 else list(map(str, numbers))


def origin_of(suspect: Suspect) -> tuple[Operation, Counterpart | None]:
    """The suspect, at an element that shows the change, and what the old version has in its place."""
    (op, steps, ins, out), where = suspect.execution, suspect.where
    rival = _rival(suspect)
    old = suspect.expected if rival is None else rival.result.x
    gap = is_telling(out) if old is None else np.minimum(gaps(out, old.reshape(out.shape)), _LARGEST)
    gap = np.where(where, gap, 0)
    if gap.any():
        where = gap > gap.max() / 100
    if op.blocks or out.shape not in [var.shape for var in op.outs]:
        op, ins = dataclasses.replace(op, ins=[], axes=()), []
    origin = dataclasses.replace(operations.seen(op, steps, ins, out, where), opaque=bool(op.blocks))
    if old is None:
        return origin, None
    value = old.reshape(out.shape)[first_index(where)].item()
    return origin, Counterpart(value, rival.name, rival.frames()) if rival else Counterpart(value)


def _rival(suspect: Suspect) -> Entry | None:
    """The old result that is most likely to be in the suspect's place."""
    (op, _, ins, out), pool = suspect.execution, suspect.pool
    makers = {each.result.key: each for each in reversed(pool.entries) if each.name not in {*RESHAPES, GIVEN}}
    if suspect.expected is not None:
        return makers.get(key_of(suspect.expected))
    keys = [key_of(x) for x, var in zip(ins, op.ins, strict=True) if var.value is None]
    code = [frame.code for frame in op.site.frames()[:1]]

    def fits(entry: Entry) -> bool:
        x = entry.result.x
        is_alike = (x.dtype == bool) == (out.dtype == bool) and (entry.name in MOVES) == (op.name in MOVES)
        return x.size == out.size and is_alike

    def likeness(entry: Entry) -> tuple[bool, bool, float]:
        shared = len({each.key for each in entry.operands}.intersection(map(key_of, ins)))
        is_twin = entry not in pool.claimed and shared > 0 and (entry.name == op.name or shared == len(ins))
        is_same_line = [frame.code for frame in entry.frames()[:1]] == code
        gap = np.minimum(gaps(out, entry.result.x.reshape(out.shape)), _LARGEST).sum()
        return is_twin, is_twin and is_same_line, -gap

    # If the operation was inserted, the old version has its operand where the new one has its result.
    entries = [*pool.downstream(keys, depth=2), *filter(None, map(makers.get, keys))]
    return max(filter(fits, entries), key=likeness, default=None)
