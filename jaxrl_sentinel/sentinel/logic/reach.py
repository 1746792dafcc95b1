"""Works backwards from a program's outputs, to what each element of each value can reach.

It errs towards reaching: an element lacks a flag only if no path could give it one.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.sentinel.logic.program import COMPARISONS, index_operands, is_update, rearrangement
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, align
from jaxrl_sentinel.sentinel.replay.kernels import ELEMENTWISE, numpy_move
from jaxrl_sentinel.sentinel.replay.program import Block, Branch, Loop, Op, Var

OUTPUT = 1
"""It reaches an output of any kind."""
SIGNAL = 2
"""It reaches what the agent meets: an observation, a reward or a termination."""
COPIED = 4
"""It reaches a chosen output, such as the observation, without having been combined with another value."""
COMPUTED = 8
"""It reaches that output after it has been."""
AIMED = 16
"""It reaches a signal as more than a cost, which squares a value before that meets anything else."""
DECIDES = 32
"""It reaches a signal through a comparison."""
USED = 64
"""It reaches an output, and is not masked on the way by a constant."""

_EVERYTHING = 127
_THROUGH_ZERO = OUTPUT | SIGNAL  # a scale of 0, or a constant `where`, turns a noise off on purpose
_MOST_FOLLOWED = 1 << 14  # elements; those of a larger array share their flags
_USES_ALL = frozenset({"broadcast_in_dim", "concatenate", "reshape", "rev", "squeeze", "stack", "transpose"})

Flags = int | np.ndarray
"""For each element, or one set for all."""


def union(flags: Flags) -> int:
    return flags if isinstance(flags, int) else int(np.bitwise_or.reduce(flags, axis=None))


class Reach:
    """Give it the flags of some outputs with `add`, and `spread` them. Then index it by a variable.

    `is_world` says which values depend on more than the actions. Only `AIMED` needs it.
    """

    def __init__(self, is_world: Callable[[Var], bool] = lambda var: True) -> None:
        self._is_world = is_world
        self._flags: dict[Var, Flags] = {}
        self._pending: set[Op | None] = set()

    def __getitem__(self, var: Var) -> np.ndarray:
        return np.broadcast_to(self._flags.get(var, 0), var.shape)

    def of(self, op: Op) -> int:
        """What any element of any of its results reaches."""
        flags = 0
        for var in op.outs:
            flags |= union(self._flags.get(var, 0))
        return flags

    def add(self, var: Var, flags: Flags) -> bool:
        """Whether that was news."""
        old = self._flags.get(var, 0)
        if not isinstance(flags, int) and flags.shape != var.shape:
            flags = union(flags)
        new = old | flags
        if (
            var.value is not None
            or 0 in var.shape
            or (new == old if isinstance(new, int) else (new == old).all())
        ):
            return False
        self._flags[var] = new if isinstance(new, int) or (new != new.flat[0]).any() else int(new.flat[0])
        self._pending.add(var.producer)
        return True

    def link(self, sources: Iterable[Var], copies: Iterable[Var]) -> bool:
        """Each source reaches whatever its copy does. Whether that was news."""
        pairs = zip(sources, copies, strict=True)
        return sum(self.add(source, self._flags.get(copy, 0)) for source, copy in pairs) > 0

    def start(self, block: Block) -> None:
        """What a callback or a reference is given may come back in any way."""
        self._pending.update(op for op in block.walk() if op.blocks or _has_effects(op))

    def spread(self, block: Block) -> None:
        for op in reversed(block.ops):
            if op in self._pending:
                self._pending.remove(op)
                if isinstance(op, Loop):
                    self._loop(op)
                elif isinstance(op, Branch):
                    self._branch(op)
                else:
                    self._primitive(op)

    def _loop(self, loop: Loop) -> None:
        body, count = loop.body, loop.n_carry
        carried = loop.split(body.ins)[1]
        self.link(body.outs, loop.outs)
        while True:
            if loop.is_while:
                self.add(carried[-1], _combined(self.of(loop)))
            self.link(body.outs[:count], carried)
            self.spread(body)
            if not self.link(body.outs[:count], carried):
                break
        self.link(loop.ins, body.ins)
        if loop.is_while:  # it may not run at all
            self.link(loop.ins[loop.n_consts :], loop.outs)

    def _branch(self, op: Branch) -> None:
        self.add(op.ins[0], _combined(self.of(op)))
        for block in op.branches:
            self.link(block.outs, op.outs)
            self.spread(block)
            self.link(op.ins[1:], block.ins)

    def _primitive(self, op: Op) -> None:
        reached, indices = self.of(op), index_operands(op)
        if _has_effects(op):
            reached |= OUTPUT if op.name.startswith("debug_") else _EVERYTHING
        elif self._follow_elements(op):
            return
        is_copy = op.name in _USES_ALL or (indices and not op.name.startswith("scatter-")) or numpy_move(op)
        flags = self._flags.get(op.outs[0], 0) if op.name in ELEMENTWISE else reached
        for number, var in enumerate(op.ins):
            if var.value is None:
                is_updated = is_update(op) and not number  # and so keeps its elements in their places
                mine = self._flags.get(op.outs[0], 0) if is_updated else flags
                passed = mine if is_copy and number not in indices else self._computed(op, var, mine)
                self.add(var, _past_zeros(op, number, passed))

    def _follow_elements(self, op: Op) -> bool:
        """For an operation that only moves elements. False if they were not followed."""
        sizes = [math.prod(var.shape) for var in op.ins]
        is_even = op.name in _USES_ALL and isinstance(self._flags.get(op.outs[0], 0), int)
        if is_even or max(sum(sizes), math.prod(op.outs[0].shape)) > _MOST_FOLLOWED:
            return False
        move = rearrangement(op, [var.value for var in op.ins])
        if move is None:
            return False
        total, ends = sum(sizes), list(itertools.accumulate(sizes))

        def pieces(flat: np.ndarray) -> Arrays:
            return [
                flat[end - n : end].reshape(x.shape) for end, n, x in zip(ends, sizes, op.ins, strict=True)
            ]

        flags = np.zeros(total, np.uint8)
        for var, sources in zip(op.outs, move(*pieces(np.arange(total))), strict=True):
            np.bitwise_or.at(flags, sources, np.asarray(self._flags.get(var, 0), np.uint8))
        for var, piece in zip(op.ins, pieces(flags), strict=True):
            self.add(var, piece | (self.of(op) & _THROUGH_ZERO if op.name == "select_n" else 0))
        return True

    def _computed(self, op: Op, var: Var, flags: Flags) -> Flags:
        """What an operand reaches, if the result has these flags."""
        others = [x for x in op.ins if x is not var and x.value is None]
        if others or op.name not in ELEMENTWISE:
            flags = _combined(flags)
        if op.name in COMPARISONS:
            return flags | _as(flags, SIGNAL, DECIDES)
        meets_world = any(map(self._is_world, others))
        if may_square(op) and not meets_world:
            return flags & (_EVERYTHING - AIMED)
        has_target = op.name in ("add", "sub") and any(x.value is not None for x in op.ins)
        return flags | _as(flags, SIGNAL, AIMED) if meets_world or has_target else flags


def may_square(op: Op) -> bool:
    is_product = op.name in ("mul", "dot_general") and all(x.value is None for x in op.ins)
    return is_product or op.name in ("abs", "integer_pow", "pow", "square")


def _as(flags: Flags, old: int, new: int) -> Flags:
    return (flags & old) // old * new


def _combined(flags: Flags) -> Flags:
    return flags & (_EVERYTHING - COPIED) | _as(flags, COPIED, COMPUTED)


def _has_effects(op: Op) -> bool:
    return op.move is None and jaxprs.has_side_effects(op.site.eqn)


def _past_zeros(op: Op, number: int, flags: Flags) -> Flags:
    """An element that is only ever multiplied by a constant 0 moves nothing."""
    factor = op.ins[1 - number].value if op.name in ("mul", "dot_general") else None
    if factor is None or factor.all():
        return flags
    shape = op.ins[number].shape
    if op.name == "mul":
        counts = align(factor != 0, len(op.outs[0].shape))
        return flags & np.where(np.broadcast_to(counts, op.outs[0].shape), _EVERYTHING, _THROUGH_ZERO)
    if op.axes:
        return flags
    contracted, batched = op.params["dimension_numbers"]
    ours, theirs = ([*contracted[side], *batched[side]] for side in (number, 1 - number))
    counts = _first(factor != 0, theirs).any(tuple(range(len(theirs), factor.ndim)))
    counts = np.moveaxis(align(np.asarray(counts), len(shape)), range(len(ours)), ours)
    return flags & np.where(np.broadcast_to(counts, shape), _EVERYTHING, _THROUGH_ZERO)


def _first(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    return np.moveaxis(x, axes, range(len(axes)))
