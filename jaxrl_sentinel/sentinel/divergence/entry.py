"""Follows a diverged leaf back to the operation where a per-device value entered it.

A gradient depends on the parameters too, so the first place where a leaf meets per-device data is usually in
the loss. The place that matters is the last: where the leaf's old value, which all devices share, is updated.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxrl_sentinel.sentinel.divergence.leaves import Leaf, differs
from jaxrl_sentinel.sentinel.replay import operations
from jaxrl_sentinel.sentinel.replay.alarms import Alarm, first_rings
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, SameArray
from jaxrl_sentinel.sentinel.replay.dependence import Dependence
from jaxrl_sentinel.sentinel.replay.kernels import numpy_move
from jaxrl_sentinel.sentinel.replay.operations import Operation
from jaxrl_sentinel.sentinel.replay.program import Axes, Block, Branch, Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.runner import BlockRun, Runner


class Entry(NamedTuple):
    op: Op
    operation: Operation
    path: tuple[int, ...]  # which sorts in the order of execution
    value: Var | None  # the per-device operand


class Replay:
    """Of a program whose devices should agree along `axes`. Its leaves share what has been run."""

    def __init__(self, program: Block, ins: Arrays, axes: frozenset[str]) -> None:
        self.program, self._ins = program, ins
        self._device_axes = dict(_device_axes(program, axes))
        self._feeds = Dependence(program, [1 << i for i in range(len(ins))])
        self._top = BlockRun.of(Runner(), program, ins, self._is_needed)
        self._entered: dict[tuple[int, ...], BlockRun] = {}

    def entry(self, leaf: Leaf) -> Entry | None:
        found = self._follow(self._top, self.program.outs[leaf.output], leaf)
        return found if isinstance(found, Entry) else None

    def _parted(self, var: Var, x: SameArray) -> SameArray:
        return differs(x, self._device_axes.get(var, ()))

    def _is_needed(self, op: Op, results: Arrays) -> bool:
        pairs = zip(op.outs, results, strict=True)
        return (
            not op.axes
            or bool(op.blocks)
            or op.name == "unshard"
            or any(self._parted(*x).any() for x in pairs)
        )

    def _follow(self, run: BlockRun, var: Var, leaf: Leaf) -> Entry | Var | None:
        """The entry behind `var` in this block, or else the input of the block that brings the difference."""
        makers = {out: index for index, op in enumerate(run.block.ops) for out in op.outs}
        found: Entry | Var | None = var
        while isinstance(found, Var) and found in makers:
            index = makers[found]
            if index not in run.recording.kept:
                return None
            step = self._inside if run.block.ops[index].blocks else self._across
            found = step(run, index, found, leaf)
        return found

    def _across(self, run: BlockRun, index: int, var: Var, leaf: Leaf) -> Entry | Var | None:
        op, (ins, outs) = run.block.ops[index], run.recording.kept[index]
        values = dict(zip(op.ins, ins, strict=True))
        parted = [x for x in op.ins if self._parted(x, values[x]).any()]
        own = [x for x in op.ins if leaf.argument is not None and self._feeds[x] >> leaf.argument & 1]
        if not (op.axes or parted):  # outside the map, where only the first device's copy is known
            return None if op.name == "unshard" else next(iter(own or op.ins), None)
        shared, updated = [x for x in own if x not in parted], [x for x in own if x in parted]
        only_passes_on = numpy_move(op) or (op.name == "select_n" and op.ins[0] not in parted)
        if (
            parted
            and only_passes_on
            and (updated or (parted[0].producer and parted[0].producer.name != "shard"))
        ):
            return (updated or parted)[0]
        distance = functools.partial(self._distance, leaf, values)
        if updated and (not shared or distance(updated[0]) < min(map(distance, shared))):
            return updated[0]
        out = outs[op.outs.index(var)]
        where = self._parted(var, out) if var in self._device_axes else np.ones(out.shape, bool)
        operation = operations.seen(op, run.position.steps, ins, out, where)
        return Entry(op, operation, (*run.position.path, index), next(iter(parted), None))

    def _distance(self, leaf: Leaf, values: dict[Var, np.ndarray], var: Var) -> float:
        """How far an operand is from the leaf's old value. The nearest stands for the leaf."""
        assert leaf.argument is not None
        old, x = self._ins[leaf.argument].ravel(), values[var].ravel()
        if x.size % old.size:
            return np.inf
        return float(np.abs(x.reshape(-1, old.size).astype(complex) - old).max())

    def _inside(self, run: BlockRun, index: int, var: Var, leaf: Leaf) -> Entry | Var | None:
        op, ins = run.block.ops[index], run.operands(index)
        number = op.outs.index(var)
        if isinstance(op, Branch):
            parted = self._parted(op.ins[0], ins[0])
            if parted.any():
                operation = operations.seen(op, run.position.steps, ins[:1], ins[0], parted)
                return Entry(op, operation, (*run.position.path, index), op.ins[0])
            inner = self._enter(run, index, int(ins[0].flat[0]))
        else:
            assert isinstance(op, Loop)
            start = op.n_consts + number
            if number < op.n_carry and self._parted(op.ins[start], ins[start]).any():
                return op.ins[start]
            inner = self._enter(run, index, self._first_iteration(run, op, ins, op.body.outs[number]))
        found = self._follow(inner, inner.block.outs[number], leaf)
        if not isinstance(found, Var) or found not in inner.block.ins:
            return found if isinstance(found, Entry) else None
        place = inner.block.ins.index(found) - len(inner.block.ins)
        carry = op.split(op.body.ins)[1] if isinstance(op, Loop) else []
        if found in carry and carry.index(found) != number:
            return op.outs[carry.index(found)] if inner.position.path[-1] else op.ins[place]
        return op.ins[place]

    def _first_iteration(self, run: BlockRun, loop: Loop, ins: Arrays, var: Var) -> int:
        """The first in which this result of its body differs between devices."""
        op = var.producer
        while op is not None and var not in self._device_axes and op.ins:
            var = op.blocks[0].outs[op.outs.index(var)] if op.blocks else op.ins[0]
            op = var.producer
        if op is None or op.blocks:
            op = next((each for each in loop.body.walk() if var in [*each.ins, *each.outs]), loop.body.ops[0])
        alarm = Alarm(op, var, functools.partial(self._parted, var))
        return first_rings(run.runner, loop, ins, [alarm]).get(alarm, 0)

    def _enter(self, run: BlockRun, index: int, number: int) -> BlockRun:
        path = (*run.position.path, index, number)
        if path not in self._entered:
            self._entered[path] = run.enter(index, number)
        return self._entered[path]


def _device_axes(program: Block, names: frozenset[str]) -> Iterator[tuple[Var, tuple[int, ...]]]:
    """For each value inside a map, which of its axes stand for these mesh axes. A later one overrides."""

    def among(axes: Axes, offset: int = 0) -> tuple[int, ...]:
        return tuple(offset + i for i, (name, _) in enumerate(axes) if name in names)

    for op in program.walk():
        inner = op.axes + (op.params["layout"].axes if op.name in ("shard", "unshard") else ())
        outer = op.axes if op.name == "unshard" else inner
        known = [x for x in op.ins if x.value is not None and op.name != "shard"]
        formal = [x for block in op.blocks for x in block.ins]
        yield from ((var, among(inner)) for var in [*known, *formal] if inner)
        yield from ((var, among(outer)) for var in op.outs if outer)
        if isinstance(op, Loop) and op.axes:  # time comes first in what a scan reads and stacks
            yield from ((var, among(op.axes, 1)) for var in [*op.split(op.ins)[2], *op.outs[op.n_carry :]])
