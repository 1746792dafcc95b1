"""Follows non-finite outputs back through a program, element by element.

An element gets a tag only if a tagged element depends on it. So every origin that is found reaches an output,
and a value that was masked on the way is never examined.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxrl_sentinel.jaxprs import COLLECTIVES
from jaxrl_sentinel.sentinel.locate.nonfinite import (
    any_nonfinite,
    gave_nonfinite,
    has_infinite_float16_factor,
    nans,
    nonfinite,
)
from jaxrl_sentinel.sentinel.locate.search.dataflow import Flow, Move, Test, flow_of
from jaxrl_sentinel.sentinel.locate.search.events import (
    FORWARD,
    UNABSORBED,
    Event,
    EventLog,
    Kind,
    Tags,
    describe_event,
    mask_tags,
    merge_tags,
)
from jaxrl_sentinel.sentinel.locate.search.loops import LoopSearch
from jaxrl_sentinel.sentinel.replay import operations
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, align
from jaxrl_sentinel.sentinel.replay.build import identity
from jaxrl_sentinel.sentinel.replay.context import report_progress
from jaxrl_sentinel.sentinel.replay.kernels import numpy_move
from jaxrl_sentinel.sentinel.replay.operations import Operand
from jaxrl_sentinel.sentinel.replay.program import Block, Branch, Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.runner import Position, Recording, Runner, taken_branches
from jaxrl_sentinel.sentinel.replay.source import Site

PRODUCTS = ("conv_general_dilated", "div", "dot_general", "mul")


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """A block whose compiled run gave non-finite values that its stepwise run did not."""

    block: Block
    ins: Arrays
    position: Position


class Search:
    """Holds the findings of one search. `suppressed_runner` stages blocks with `stage_suppressed`."""

    def __init__(self, runner: Runner, suppressed_runner: Runner) -> None:
        self.runner, self.suppressed_runner, self.events = runner, suppressed_runner, EventLog()
        self.origin: Event | None = None  # the earliest
        self._by_line: dict[object, Event] = {}
        self.mismatch: Mismatch | None = None
        # An infinite constant that a function such as `slogdet` returns for an argument it cannot handle.
        self.singularity: Event | None = None
        # Where each infinite constant that was reached is written, and a tag that reached it.
        self.infinities: dict[Site, int] = {}
        # The results of each loop that is in no other, and their tags.
        self.loop_results: dict[Op, tuple[Arrays, Tags]] = {}
        self.findings = 0  # counts everything seen that a report could mention

    @property
    def origins(self) -> list[Event]:
        """`origin`, and then the earliest origin on each other line."""
        if self.origin is None:
            return []
        others = [event for line, event in self._by_line.items() if line != self.origin.line]
        return [self.origin, *sorted(others, key=lambda event: event.position.path)]

    def block(
        self,
        block: Block,
        ins: Arrays,
        tags: Tags,
        position: Position,
        recording: Recording | None = None,
        seeds: Mapping[int, Tags] | None = None,
    ) -> Tags:
        """Carries tags back to a block's inputs, from its outputs and from the operands in `seeds`."""
        if recording is None:
            if block.is_large:
                report_progress(
                    f"opening step {list(position.steps)}" if position.steps else "opening a branch"
                )
            recording = self.runner.step_through(block, ins, gave_nonfinite)
        tagged: dict[Var, np.ndarray | None] = {}
        for var, out, tag in zip(block.outs, recording.outs, tags, strict=True):
            if tag is not None:
                lost = mask_tags(tag, np.isfinite(out))
                if lost is not None:
                    self.mismatch = Mismatch(block, ins, position)
                    event = None if (lost & FORWARD).any() else _compiled_origin(block, var, lost, position)
                    if event:
                        self._consider_origin(event)
                tagged[var] = merge_tags(tagged.get(var), mask_tags(tag, nonfinite(out)))
        for index, (operands, results) in reversed(recording.kept.items()):
            op = block.ops[index]
            result_tags = [tagged.pop(var, None) for var in op.outs]
            pulled = [seeds[index]] if seeds and index in seeds else []
            if any(tag is not None for tag in result_tags):
                pulled.append(self._op(op, operands, results, result_tags, position.inside(index)))
            for each in pulled:
                for var, tag in zip(op.ins, each, strict=True):
                    tagged[var] = merge_tags(tagged.get(var), tag)
        return [tagged.get(var) for var in block.ins]

    def out_of(self, op: Op, ins: Arrays, number: int, tags: Tags, position: Position) -> Tags:
        """Carries tags from the inputs of one iteration or branch to the operands of its loop or cond."""
        if not isinstance(op, Loop):
            return [None, *tags]
        consts, carry, xs = op.split(tags)
        earlier = LoopSearch(self, op, ins, [], carry, position)
        earlier.start_from(number, consts, xs)
        return earlier.run()

    def _op(self, op: Op, ins: Arrays, outs: Arrays, tags: Tags, position: Position) -> Tags:
        if isinstance(op, Loop):
            if not position.steps:
                self.loop_results[op] = outs, tags
            return LoopSearch(self, op, ins, outs, tags, position).run()
        if isinstance(op, Branch):
            return self._branch(op, ins, tags, position)
        pairs = zip(tags, outs, strict=True)
        filled = [np.zeros(out.shape, np.int32) if tag is None else tag for tag, out in pairs]
        if op.site.backward:
            filled = [np.asarray(tag & ~FORWARD) for tag in filled]
        return self._primitive(flow_of(op)(op, ins, outs), filled, position)

    def _branch(self, op: Branch, ins: Arrays, tags: Tags, position: Position) -> Tags:
        pulled: Tags = [None] * (len(ins) - 1)
        for block, taken in taken_branches(op, ins[0]):
            mine = [None if tag is None else mask_tags(tag, align(taken, tag.ndim)) for tag in tags]
            behind = self.block(block, ins[1:], mine, position.inside(op.branches.index(block)))
            pulled = list(map(merge_tags, pulled, behind))
        return [None, *pulled]

    def _primitive(self, flow: Flow, tags: list[np.ndarray], position: Position) -> Tags:
        op, ins = flow.op, flow.ins
        # Which results depend on a NaN matters only if an operand holds an infinity.
        with_infinities = not isinstance(flow, Move) and any((nonfinite(x) ^ nans(x)).any() for x in ins)
        from_nan = flow.reached_by(nans) if with_infinities else None
        if not isinstance(flow, Move):
            tags = self._examine(flow, tags, from_nan, position)
        if not any(map(any_nonfinite, ins)):
            return [None] * len(ins)
        passing = tags
        kind = _event_kind(op, ins)
        if kind:
            self.findings += kind == "probe"
            pairs = zip(flow.outs, tags, strict=True)
            passing = [self.events.extend(kind, op, position, ins, out, tag, tag > 0) for out, tag in pairs]
        pulled = _pull_back(flow, passing, from_nan)
        for var, tag in zip(op.ins, pulled, strict=True):
            if tag is not None and var.value is not None:
                self._constant(flow, var, tag, tags, position)
        return pulled

    def _examine(
        self, flow: Flow, tags: Arrays, from_nan: Arrays | None, position: Position
    ) -> list[np.ndarray]:
        """Notes the tagged elements that this operation made non-finite, or turned from infinite to NaN."""
        op, ins, tags, inherited = flow.op, flow.ins, list(tags), flow.reached_by(nonfinite)
        for k, out in enumerate(flow.outs):
            created = (tags[k] > 0) & ~inherited[k]
            if op.name == "gather" and (created & ~nans(out)).any():
                self.infinities[op.site] = int(tags[k][created].max())  # a chosen fill value
            elif created.any():
                self._consider_origin(describe_event("created", op, position, ins, out, tags[k], created))
            if op.name == "div" and op.site.backward:
                # A cotangent that is NaN already hides a division by zero, which would fail by itself.
                hidden = (tags[k] > 0) & inherited[k] & (align(ins[1], out.ndim) == 0)
                if hidden.any():
                    self._note_line(describe_event("created", op, position, ins, out, tags[k], hidden))
            if not from_nan:
                continue
            converted = (tags[k] > 0) & inherited[k] & ~from_nan[k] & nans(out)
            # This is the origin if the infinity is deliberate. If not, an earlier origin will replace it.
            if converted.any():
                self._consider_origin(
                    describe_event("inf_to_nan", op, position, ins, out, tags[k], converted)
                )
                tags[k] = self.events.extend("inf_to_nan", op, position, ins, out, tags[k], converted)
        return tags

    def _constant(self, flow: Flow, var: Var, reached: np.ndarray, tags: Arrays, position: Position) -> None:
        """Notes a non-finite constant that reaches an output: a NaN as a fault, most infinities as meant."""
        site = var.written_at or flow.op.site
        is_fault = nonfinite if has_infinite_float16_factor(flow.op) else nans
        event = self._use_of(is_fault, flow, var, reached, tags, position)
        if event:
            self._consider_origin(event)
        elif site.is_in_scipy_or_linalg():
            self.findings += 1
            self.singularity = self._use_of(nonfinite, flow, var, reached, tags, position)
        else:
            self.infinities[site] = int(reached.max())

    def _use_of(
        self, test: Test, flow: Flow, var: Var, reached: np.ndarray, tags: Arrays, position: Position
    ) -> Event | None:
        """The event at which the elements of a constant that pass `test` enter the computation."""
        op, value = flow.op, np.asarray(var.value)
        where = (reached > 0) & test(value)
        if not where.any():
            return None
        written_elsewhere = var.written_at is not None and var.written_at.frames()[:1] != op.site.frames()[:1]
        if written_elsewhere or op.name == "optimization_barrier":
            site = var.written_at or op.site
            writer = Op(name="constant", ins=[], outs=[var], site=site, axes=op.axes, move=identity)
            position = Position(position.path, position.steps[: site.loop_depth()])
            return describe_event("constant", writer, position, [], value, reached, where)
        # Other operands may be non-finite too. Make them finite, to see what the constant alone causes.
        alone = [x if x is var.value else np.where(nonfinite(x), np.ones_like(x), x) for x in flow.ins]
        for out, tag in zip(self.runner.run(op, alone), tags, strict=True):
            where = (tag > 0) & test(out)
            if where.any():
                return describe_event("constant", op, position, flow.ins, out, tag, where)
        return None

    def _consider_origin(self, event: Event) -> None:
        self.findings += 1
        if self.origin is None or event.position.path < self.origin.position.path:
            self.origin = event
        if event.kind != "inf_to_nan":
            self._note_line(event)

    def _note_line(self, event: Event) -> None:
        line = event.line
        if event.position.path < self._by_line.setdefault(line, event).position.path:
            self._by_line[line] = event


def _pull_back(flow: Flow, tags: Arrays, from_nan: Arrays | None) -> Tags:
    """Carries tags to the non-finite elements of an operation's operands."""
    pulled = [mask_tags(tag, nonfinite(x)) for tag, x in zip(flow.pull_back(tags), flow.ins, strict=True)]
    if from_nan is not None:
        # An infinity that meets a NaN is followed only if it would have reached the output by itself.
        alone = [
            np.asarray(tag * (~nan | (tag & UNABSORBED > 0))) for tag, nan in zip(tags, from_nan, strict=True)
        ]
        if not all(map(np.array_equal, alone, tags)):
            both = zip(flow.ins, pulled, flow.pull_back(alone), strict=True)
            pulled = [
                merge_tags(mask_tags(tag, nans(x)), mask_tags(unaided, nonfinite(x)))
                for x, tag, unaided in both
            ]
    return [
        np.asarray(tag & ~UNABSORBED) if tag is not None and flow.may_absorb(i) else tag
        for i, tag in enumerate(pulled)
    ]


def _event_kind(op: Op, ins: Arrays) -> Kind | None:
    """The kind of event to record when a non-finite value passes through `op`, if any."""
    if op.name == "probe":
        return "probe"
    if op.name in COLLECTIVES:
        return "collective"
    if op.site.backward and op.name in PRODUCTS:
        faulty = [var for var, x in zip(op.ins, ins, strict=True) if any_nonfinite(x)]
        return "derivative" if len(faulty) == 1 and not _is_cotangent(faulty[0]) else None
    return "mask" if op.name in ("mul", "dot_general") and any(map(_is_mask, ins)) else None


def _is_mask(x: np.ndarray) -> bool:
    return x.size > 1 and x.min() == 0 and x.max() == 1 and bool(((x == 0) | (x == 1)).all())


def _is_cotangent(var: Var) -> bool:
    while var.producer is not None and len(var.producer.ins) == 1:
        var = var.producer.ins[0]
    return var.producer is not None and var.producer.site.backward


def _compiled_origin(block: Block, var: Var, tags: np.ndarray, position: Position) -> Event | None:
    """Names the operation behind an infinity that a compiled block gave, and its stepwise run did not.

    A divisor that is only a rounding error comes out differently in each, so the stepwise run may not fail.
    But a forward pass hands its derivatives' factors straight to the backward pass. If the infinite output is
    such a factor, the operation that computes it is the origin.

    `tags` marks the elements of the block's output `var` that only the compiled run made infinite.
    """
    op = _division_behind(var)
    if op is None:
        return None
    index = next((i for i, each in enumerate(block.ops) if var in each.outs), 0)
    shown = operations.unseen(op)
    return Event(
        kind="compiled",
        op=op,
        position=position.inside(index),
        tag=int(tags.max()),
        operands=shown.operands,
        result=Operand(shown.result.dtype, shown.result.shape, np.inf),
        index=(),
        count=int((tags > 0).sum()),
        replicas=(),
    )


def _division_behind(var: Var) -> Op | None:
    """The division or negative power whose result `var` is a copy of, through any loops and branches."""
    op = var.producer
    if op is None:
        return None
    if op.blocks:
        sources = [block.outs[op.outs.index(var)] for block in op.blocks]
    elif op.name == "select_n" or (numpy_move(op) and len(op.ins) == 1):
        sources = op.ins[1:] or op.ins
    else:
        return (
            op if op.name in ("div", "rsqrt") or (op.name == "integer_pow" and op.params["y"] < 0) else None
        )
    return next(filter(None, map(_division_behind, sources)), None)
