"""Follows non-finite outputs back through a program, element by element.

Only tagged elements are followed, and an element is tagged only if it feeds a tagged one. So whatever is
found reaches an output, and a value that was masked on the way is never seen.
"""

import dataclasses

import numpy as np

from jaxrl_sentinel.sentinel.locate.arrays import Arrays, align, any_bad, bad, nans
from jaxrl_sentinel.sentinel.locate.devices import COLLECTIVES
from jaxrl_sentinel.sentinel.locate.flow import Flow, Move, Test, flow_of
from jaxrl_sentinel.sentinel.locate.loops import LoopSearch
from jaxrl_sentinel.sentinel.locate.program import Block, Branch, Loop, Op, Var
from jaxrl_sentinel.sentinel.locate.progress import announce
from jaxrl_sentinel.sentinel.locate.remedies import scales_out_of_range
from jaxrl_sentinel.sentinel.locate.replay import Opened, Replay, taken_branches
from jaxrl_sentinel.sentinel.locate.source import Site
from jaxrl_sentinel.sentinel.locate.trail import (
    FORWARD,
    OPEN,
    Event,
    Kind,
    Place,
    Tags,
    Trail,
    merge,
    only,
    witness,
)


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """A block whose compiled run gave non-finite values that its stepwise run did not."""

    block: Block
    ins: Arrays
    place: Place


class Search:
    """The findings so far. Of each sort, only the earliest is kept."""

    def __init__(self, replay: Replay) -> None:
        self.replay, self.muted_replay, self.trail = replay, Replay(muted=True), Trail()
        self.origin: Event | None = None
        self.mismatch: Mismatch | None = None
        # An infinite constant that a function such as `slogdet` returns for an argument it cannot handle.
        self.singularity: Event | None = None
        # Where each infinite constant that was reached is written, and a tag that reached it.
        self.infinities: dict[Site, int] = {}
        self.sightings = 0  # of anything that a report could mention

    def block(
        self, block: Block, ins: Arrays, tags: Tags, place: Place, opened: Opened | None = None
    ) -> Tags:
        """Carries the tags of a block's outputs back to its inputs."""
        if opened is None:
            if block.is_large:
                announce(f"opening step {list(place.steps)}" if place.steps else "opening a branch")
            opened = self.replay.open(block, ins)
        tagged: dict[Var, np.ndarray | None] = {}
        for var, out, tag in zip(block.outs, opened.outs, tags, strict=True):
            if tag is not None:
                if (np.isfinite(out) & (tag > 0)).any():
                    self.mismatch = Mismatch(block, ins, place)
                tagged[var] = merge(tagged.get(var), only(tag, bad(out)))
        for position, (operands, results) in reversed(opened.records.items()):
            op = block.ops[position]
            result_tags = [tagged.pop(var, None) for var in op.outs]
            if any(tag is not None for tag in result_tags):
                pulled = self._op(op, operands, results, result_tags, place.inside(position))
                for var, tag in zip(op.ins, pulled, strict=True):
                    tagged[var] = merge(tagged.get(var), tag)
        return [tagged.get(var) for var in block.ins]

    def _op(self, op: Op, ins: Arrays, outs: Arrays, tags: Tags, place: Place) -> Tags:
        if isinstance(op, Loop):
            return LoopSearch(self, op, ins, outs, tags, place).run()
        if isinstance(op, Branch):
            return self._branch(op, ins, tags, place)
        pairs = zip(tags, outs, strict=True)
        filled = [np.zeros(out.shape, np.int32) if tag is None else tag for tag, out in pairs]
        if op.site.backward:
            filled = [np.asarray(tag & ~FORWARD) for tag in filled]
        return self._primitive(flow_of(op)(op, ins, outs), filled, place)

    def _branch(self, op: Branch, ins: Arrays, tags: Tags, place: Place) -> Tags:
        pulled: Tags = [None] * (len(ins) - 1)
        for block, taken in taken_branches(op, ins[0]):
            mine = [None if tag is None else only(tag, align(taken, tag.ndim)) for tag in tags]
            behind = self.block(block, ins[1:], mine, place.inside(op.branches.index(block)))
            pulled = list(map(merge, pulled, behind))
        return [None, *pulled]

    def _primitive(self, flow: Flow, tags: list[np.ndarray], place: Place) -> Tags:
        op, ins = flow.op, flow.ins
        # Only where infinities are at work does it matter which results take in a NaN.
        with_infinities = not isinstance(flow, Move) and any((bad(x) ^ nans(x)).any() for x in ins)
        fed_nan = flow.fed(nans) if with_infinities else None
        if not isinstance(flow, Move):
            tags = self._examine(flow, tags, fed_nan, place)
        if not any(map(any_bad, ins)):
            return [None] * len(ins)
        passing = tags
        if kind := _landmark(op, ins):
            self.sightings += kind == "probe"
            pairs = zip(flow.outs, tags, strict=True)
            passing = [self.trail.extend(kind, op, place, ins, out, tag, tag > 0) for out, tag in pairs]
        pulled = _pull(flow, passing, fed_nan)
        for var, tag in zip(op.ins, pulled, strict=True):
            if tag is not None and var.value is not None:
                self._constant(flow, var, tag, tags, place)
        return pulled

    def _examine(self, flow: Flow, tags: Arrays, fed_nan: Arrays | None, place: Place) -> list[np.ndarray]:
        """Notes the tagged elements that this operation made non-finite, or turned from infinite to NaN."""
        op, ins, tags, fed = flow.op, flow.ins, list(tags), flow.fed(bad)
        for k, out in enumerate(flow.outs):
            born = (tags[k] > 0) & ~fed[k]
            if op.name == "gather" and (born & ~nans(out)).any():
                self.infinities[op.site] = int(tags[k][born].max())  # a chosen fill value
            elif born.any():
                self._suspect(witness("birth", op, place, ins, out, tags[k], born))
            # Should the infinity turn out to be deliberate, this is the origin. If not, its maker is earlier.
            if fed_nan and (converted := (tags[k] > 0) & fed[k] & ~fed_nan[k] & nans(out)).any():
                self._suspect(witness("conversion", op, place, ins, out, tags[k], converted))
                tags[k] = self.trail.extend("conversion", op, place, ins, out, tags[k], converted)
        return tags

    def _constant(self, flow: Flow, var: Var, reached: np.ndarray, tags: Arrays, place: Place) -> None:
        """A non-finite constant reaches an output. A NaN is a fault; an infinity is usually meant."""
        site = var.written or flow.op.site
        is_fault = bad if scales_out_of_range(flow.op) else nans
        if event := self._use_of(is_fault, flow, var, reached, tags, place):
            self._suspect(event)
        elif site.is_in_jax_mathematics():
            self.sightings += 1
            self.singularity = self._use_of(bad, flow, var, reached, tags, place)
        else:
            self.infinities[site] = int(reached.max())

    def _use_of(
        self, test: Test, flow: Flow, var: Var, reached: np.ndarray, tags: Arrays, place: Place
    ) -> Event | None:
        """Where the elements of a constant that pass `test` enter the computation."""
        op, value = flow.op, np.asarray(var.value)
        if not (where := (reached > 0) & test(value)).any():
            return None
        written_elsewhere = var.written is not None and var.written.frames()[:1] != op.site.frames()[:1]
        if written_elsewhere or op.name == "optimization_barrier":
            site = var.written or op.site
            writer = Op(name="constant", ins=[], outs=[var], site=site, axes=op.axes, move=np.asarray)
            place = Place(place.moment, place.steps[: site.loop_depth()])
            return witness("constant", writer, place, [], value, reached, where)
        # Other operands may be bad too. Without them, the bad results that remain are the constant's.
        alone = [x if x is var.value else np.where(bad(x), np.ones_like(x), x) for x in flow.ins]
        for out, tag in zip(self.replay.run(op, alone), tags, strict=True):
            if (where := (tag > 0) & test(out)).any():
                return witness("constant", op, place, flow.ins, out, tag, where)
        return None

    def _suspect(self, event: Event) -> None:
        self.sightings += 1
        if self.origin is None or event.place.moment < self.origin.place.moment:
            self.origin = event


def _pull(flow: Flow, tags: Arrays, fed_nan: Arrays | None) -> Tags:
    """Carries tags to the bad elements of an operation's operands."""
    pulled = [only(tag, bad(x)) for tag, x in zip(flow.pull(tags), flow.ins, strict=True)]
    if fed_nan is not None:
        # An infinity that joins a NaN shares the blame only if it would have got through without it.
        alone = [np.asarray(tag * (~nan | (tag & OPEN > 0))) for tag, nan in zip(tags, fed_nan, strict=True)]
        if not all(map(np.array_equal, alone, tags)):
            both = zip(flow.ins, pulled, flow.pull(alone), strict=True)
            pulled = [merge(only(tag, nans(x)), only(unaided, bad(x))) for x, tag, unaided in both]
    return [
        np.asarray(tag & ~OPEN) if tag is not None and flow.may_absorb(i) else tag
        for i, tag in enumerate(pulled)
    ]


def _landmark(op: Op, ins: Arrays) -> Kind | None:
    """Why a report might mention that a bad value passed through `op`."""
    if op.name == "probe":
        return "probe"
    if op.name in COLLECTIVES:
        return "collective"
    if op.site.backward and op.name in ("mul", "div"):
        bad_operands = [var for var, x in zip(op.ins, ins, strict=True) if any_bad(x)]
        return "derivative" if len(bad_operands) == 1 and not _is_cotangent(bad_operands[0]) else None
    return None


def _is_cotangent(var: Var) -> bool:
    while var.maker is not None and len(var.maker.ins) == 1:
        var = var.maker.ins[0]
    return var.maker is not None and var.maker.site.backward
