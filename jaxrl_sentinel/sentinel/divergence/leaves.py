"""Finds the outputs of a mapped function that should be the same on every device, and are not.

An output should be the same if it is declared replicated. If it has a row for each device, as `pmap`'s have,
it should be the same if it is the new value of an argument that was.
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.audit import copies
from jaxrl_sentinel.sentinel.replay import devices
from jaxrl_sentinel.sentinel.replay.arrays import SameArray
from jaxrl_sentinel.sentinel.replay.dependence import Dependence, Marks, to_every_result
from jaxrl_sentinel.sentinel.replay.devices import Layout
from jaxrl_sentinel.sentinel.replay.kernels import numpy_move
from jaxrl_sentinel.sentinel.replay.program import Block, Op, Var, is_one_number

_KEYS = re.compile(r"\[[^\]]*\]|\.\w+")
_KEEP_ALL = (
    "add",
    "add_any",
    "and",
    "clamp",
    "concatenate",
    "convert_element_type",
    "max",
    "min",
    "mul",
    "or",
)
_KEEP_THE_FIRST = ("div", "dynamic_update_slice", "rem", "scatter", "sub")


class Leaf(NamedTuple):
    """An output whose replicas have parted."""

    output: int
    argument: int | None  # its old value
    axes: frozenset[str]  # of the mesh, along which it should be the same


def differs(x: SameArray, axes: tuple[int, ...]) -> SameArray:
    """The elements that are not the same as on the first device along these axes. NaNs count as the same."""
    first = x[tuple(slice(1) if axis in axes else slice(None) for axis in range(x.ndim))]
    return (x != first) & ((x == x) | (first == first))


def copies_differ(leaf: ArrayLike) -> bool:
    """Whether devices that should hold the same block of an array do not."""
    blocks = copies.by_block(copies.local(leaf, stacked=False))
    return any(differs(np.stack([copy.values for copy in block]), (0,)).any() for block in blocks)


@dataclasses.dataclass(frozen=True)
class _Side:
    """An argument or an output, as the mapped code sees it."""

    number: int
    keys: list[str]
    shape: tuple[int, ...]  # on one device
    dtype: np.dtype
    parted: frozenset[str]  # the mesh axes along which it has a row for each device, and those differ
    split: frozenset[str]  # those along which each device has a larger part of it
    copied: frozenset[str]  # those along which it is declared replicated


def _sides(leaves: dict[str, ArrayLike], variables: list[Var], layouts: list[list[Layout]]) -> list[_Side]:
    def side(number: int, path: str, var: Var) -> _Side:
        nearest = sorted(layouts[number], key=lambda layout: layout.outer)
        sizes = {name: size for each in nearest for name, size in each.axes if name not in each.copied}
        copied = frozenset(name for each in nearest for name in each.copied).difference(sizes)
        rows = list(sizes) if var.shape[: len(sizes)] == tuple(sizes.values()) else []
        whole = devices.to_host(leaves[path])
        parted = frozenset(name for axis, name in enumerate(rows) if differs(whole, (axis,)).any())
        shape, dtype = var.shape[len(rows) :], var.key_dtype or var.dtype
        return _Side(number, _KEYS.findall(path), shape, dtype, parted, frozenset(sizes) - set(rows), copied)

    return list(map(side, range(len(variables)), leaves, variables))


class Leaves:
    def __init__(self, program: Block, given: dict[str, ArrayLike], outputs: dict[str, ArrayLike]) -> None:
        self._program, self._given, self._results = program, list(given.values()), list(outputs.values())
        marks = [1 << i for i in range(len(program.ins))]
        self._feeds = Dependence(program, marks)
        self._kept = Dependence(program, marks, _kept_in_an_update)
        # An argument that is never read, or only handed back, is taken to be split like the others.
        split = [op.params["layout"] for op in program.walk() if op.name == "unshard"]
        split = [layout for layout in split if not layout.copied][:1]
        self._arguments = _sides(
            given, program.ins, [[*_layouts_after(program, x)] or split for x in program.ins]
        )
        self._outputs = _sides(outputs, program.outs, [[*_layouts_before(x)] or split for x in program.outs])

    def diverged(self) -> Iterator[Leaf]:
        old = self._matched(self._arguments, self._outputs)
        for output in self._outputs:
            argument = old.get(output.number)
            number = None if argument is None else argument.number
            if number is not None and copies_differ(self._given[number]):
                continue
            if copies_differ(self._results[output.number]):
                yield Leaf(output.number, number, output.copied)
            elif argument is not None and output.parted - argument.parted:
                yield Leaf(output.number, number, output.parted - argument.parted)

    def per_device(self, axes: frozenset[str]) -> list[bool]:
        """Which arguments give devices along these axes different values."""
        return [bool(axes & (each.parted | each.split)) for each in self._arguments]

    def _matched(self, arguments: list[_Side], outputs: list[_Side]) -> dict[int, _Side]:
        """For each output, the argument that it is the new value of. Names decide, and then the order."""
        pairs = [(a, o) for o in outputs for a in arguments if (a.shape, a.dtype) == (o.shape, o.dtype)]
        ranked = sorted(((self._likeness(*pair), pair) for pair in pairs), key=lambda x: x[0], reverse=True)
        old, taken = dict[int, _Side](), set[int]()
        for likeness, (argument, output) in ranked:
            if any(likeness) and output.number not in old and argument.number not in taken:
                old[output.number] = argument
                taken.add(argument.number)
        return old

    def _likeness(self, argument: _Side, output: _Side) -> tuple[int, bool, bool]:
        """How many names end both paths, and whether the output updates the argument, or is computed from it.

        It is all zero if that is too little to go by: many things feed a loss, and any may share its shape.
        """
        pairs = list(zip(reversed(argument.keys), reversed(output.keys), strict=False))
        common = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
        names = sum(not key[1].isdigit() for key, _ in pairs[:common])
        updates, feeds = (
            bool(x.outs[output.number] >> argument.number & 1) for x in (self._kept, self._feeds)
        )
        if names:
            is_state = (
                output.shape or len(_beside(argument, self._arguments) & _beside(output, self._outputs)) > 1
            )
            holds = updates or bool(is_state)
        else:
            have_names = all(keys and not keys[-1][1].isdigit() for keys in (argument.keys, output.keys))
            holds = not have_names and (
                feeds if may_be_a_key(self._program.ins[argument.number]) else updates
            )
        return (names, updates, feeds) if holds else (0, False, False)


def _beside(side: _Side, sides: list[_Side]) -> set[str]:
    """The keys of its container."""
    depth = len(side.keys) - 1
    return {x.keys[depth] for x in sides if x.keys[:depth] == side.keys[:depth] and len(x.keys) > depth}


def _kept_in_an_update(op: Op, ins: list[Marks]) -> list[Marks]:
    """An update adds to its old value, scales it, limits it, or replaces part of it."""
    if op.name == "mul" and math.prod(op.outs[0].shape[len(op.axes) :]) == 1:  # not `coefficient * penalty`
        ins = [mark for mark, other in zip(ins, op.ins[::-1], strict=True) if is_one_number(other)]
    elif op.name == "select_n":
        ins = ins[1:]
    elif op.name.startswith(_KEEP_THE_FIRST):
        ins = ins[:1]
    elif not (numpy_move(op) or op.name in _KEEP_ALL):
        ins = []
    return to_every_result(op, ins)


def _layouts_before(var: Var) -> Iterator[Layout]:
    op = var.producer
    if op is None:
        return
    if op.name == "unshard":
        yield op.params["layout"]
    if op.blocks and not op.axes:
        yield from _layouts_before(op.blocks[0].outs[op.outs.index(var)])
    elif op.ins and op.name != "shard" and (numpy_move(op) or not op.axes):
        yield from _layouts_before(op.ins[0])


def _layouts_after(block: Block, var: Var) -> Iterator[Layout]:
    for op in (op for op in block.ops if var in op.ins and op.name != "unshard"):
        if op.name == "shard":
            yield op.params["layout"]
        if op.blocks and not op.axes:
            yield from _layouts_after(op.blocks[0], op.blocks[0].ins[op.ins.index(var) - len(op.ins)])
        elif numpy_move(op):
            yield from _layouts_after(block, op.outs[0])


_AGREEING = ("all_gather", "all_gather_invariant", "pmax", "pmin", "psum", "psum_invariant")


class Source(NamedTuple):
    argument: int | None
    is_random: bool  # only keys differ
    is_axis_index: bool
    is_gradient: bool


def source_of(program: Block, value: Var | None, per_device: Sequence[bool], axes: frozenset[str]) -> Source:
    """Where a per-device value came from. Data is a likelier cause than a key that only adds noise to it."""
    index, gradient = 1 << len(per_device), 2 << len(per_device)

    def transfer(op: Op, ins: list[Marks]) -> list[Marks]:
        names = op.params.get("axis_name", op.params.get("axes")) if op.axes else None
        over = set(names if isinstance(names, tuple) else [names])
        if op.name in _AGREEING and axes <= over and not op.params.get("axis_index_groups"):
            return [0] * len(op.outs)
        if op.name == "axis_index" and axes & over:
            return [index]
        return to_every_result(op, [*ins, gradient * (op.site.backward and any(ins))])

    marks = Dependence(program, [differs << i for i, differs in enumerate(per_device)], transfer)
    found = 0 if value is None else marks[value]
    arguments = sorted(
        (i for i in range(len(per_device)) if found >> i & 1),
        key=lambda i: not is_float(program.ins[i].dtype),
    )
    is_random = bool(arguments) and all(may_be_a_key(program.ins[i]) for i in arguments)
    is_index = bool(found & index) and not arguments
    return Source(next(iter(arguments), None), is_random, is_index, bool(found & gradient))


def may_be_a_key(var: Var) -> bool:
    return var.key_dtype is not None or (var.dtype == "uint32" and var.shape[-1:] == (2,))
