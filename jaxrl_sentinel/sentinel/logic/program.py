"""A program in the form that the checks read, and where each element goes in an operation that only moves it.

Unlike a program for replaying, it keeps the operations that nothing needs, since those may be the mistake. It
knows the value of an index or a mask that was computed from constants. A call of a sampler is one operation,
named "draw", and a key is one element, of the type `KEY`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Primitive
from jax.typing import ArrayLike

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.jaxprs import Atom, Closed, Params
from jaxrl_sentinel.leaves import is_key
from jaxrl_sentinel.sentinel.replay import devices
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, align
from jaxrl_sentinel.sentinel.replay.build import Builder
from jaxrl_sentinel.sentinel.replay.kernels import numpy_move
from jaxrl_sentinel.sentinel.replay.program import Block, Op, Var
from jaxrl_sentinel.sentinel.replay.source import Site

KEY = np.dtype(np.uint64)
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "is_finite"})
_MOST_FOLDED = 1 << 16  # elements

ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "lt": np.less,
    "convert_element_type": np.asarray,
}
"""Enough to follow a counter, and JAX's handling of a negative index."""
_FOLDED = ARITHMETIC | {
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
}


def build(closed: Closed) -> Block:
    builder = _Whole(())
    jaxpr, consts = jaxprs.whole(closed)
    ins = [builder.var(var) for var in jaxpr.invars]
    return builder.finish(ins, builder.inline(jaxpr, consts, ins, None))


def as_elements(value: ArrayLike, dtype: np.dtype) -> np.ndarray:
    """A value on the host, in which a key is one element."""
    array = devices.to_host(value)
    return wrapped(array.astype(np.int64)).astype(KEY) if is_key(value) else np.asarray(array, dtype)


def mixed(*parts: np.ndarray | int) -> np.ndarray:
    """An elementwise hash of integers, which is too large to be taken for a counter."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = (state ^ np.asarray(part).astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
        state ^= state >> np.uint64(29)
    shape = np.broadcast_shapes(*map(np.shape, parts))
    return (state >> np.uint64(3) | np.uint64(1 << 61)).astype(np.int64).reshape(shape)


def is_hash(x: np.ndarray) -> np.ndarray:
    return x >= 1 << 61


def unwrapped(keys: np.ndarray, words: int) -> np.ndarray:
    """Stand-ins for the raw data of these keys, from which `wrapped` gives the keys again."""
    return keys[..., None] + np.arange(words)


def wrapped(words: np.ndarray) -> np.ndarray:
    first = words[..., 0]
    was_a_key = is_hash(first) & (words == unwrapped(first, words.shape[-1])).all(-1)
    return np.where(was_a_key, first, mixed(*np.moveaxis(words, -1, 0)))


@functools.cache
def _is_key_type(dtype: np.dtype) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


class _Whole(Builder):
    def tracks(self, constant: np.ndarray) -> bool:
        return True

    def materialize(self, variables: list[Var], site: Site) -> list[Var]:
        return variables

    def finish(self, ins: list[Var], outs: list[Var]) -> Block:
        return Block(ins, self.ops, outs)

    def var(self, atom: Atom) -> Var:
        aval = jaxprs.aval(atom)
        return Var(self.device_shape + aval.shape, KEY if _is_key_type(aval.dtype) else aval.dtype)

    def constant(self, value: ArrayLike, atom: Atom) -> Var:
        var = self.var(atom)
        array = as_elements(value, var.dtype)
        var.value = array if array.shape == var.shape else np.broadcast_to(array, var.shape)
        return var

    def equation(self, eqn: JaxprEqn, ins: list[Var], site: Site) -> list[Var]:
        if not jaxprs.is_draw(eqn):
            return super().equation(eqn, ins, site)
        outs = [self.var(var) for var in eqn.outvars]
        return self.emit(Op(name="draw", ins=ins, outs=outs, site=site, axes=self.axes))

    def primitive(
        self, primitive: Primitive, params: Params, ins: list[Var], outs: list[Var], site: Site
    ) -> list[Var]:
        super().primitive(primitive, params, ins, outs, site)
        values = _folded(self.ops[-1])
        if values is not None:
            self.ops.pop()
            for var, value in zip(outs, values, strict=True):
                var.value, var.producer = np.asarray(value).astype(var.dtype, copy=False), None
        return outs


def _folded(op: Op) -> Arrays | None:
    """The results, if they follow from constants. What a check may have to blame is left as it is."""
    values = [var.value for var in op.ins if var.value is not None]
    if len(values) < len(op.ins) or not op.outs or math.prod(op.outs[0].shape) > _MOST_FOLDED:
        return None
    if op.name in _FOLDED:
        result = _FOLDED[op.name](*(align(x, len(op.outs[0].shape)) for x in values))
        return [np.broadcast_to(result, op.outs[0].shape)]
    move = None if is_update(op) or any(overruns(op)) else rearrangement(op, values)
    return move(*values) if move else None


def is_update(op: Op) -> bool:
    return op.name.startswith(("scatter", "dynamic_update_slice"))


def index_operands(op: Op) -> range:
    """The numbers of the operands that say which elements of the others are taken or replaced."""
    if op.name == "select_n":
        return range(1)
    if op.name == "gather" or op.name.startswith("scatter"):
        return range(1, 2)
    return range({"dynamic_slice": 1, "dynamic_update_slice": 2}.get(op.name, len(op.ins)), len(op.ins))


def rearrangement(op: Op, known: Sequence[np.ndarray | None]) -> Callable[..., Arrays] | None:
    """Like `numpy_move`, and also for indexing and selecting, if the operands that do it are `known`."""
    numbers = index_operands(op)
    indices = [x for x in (known[i] for i in numbers) if x is not None]
    if not numbers:
        return numpy_move(op)
    if len(indices) < len(numbers) or op.name.startswith("scatter-") or op.params.get("update_jaxpr"):
        return None
    if op.name == "select_n":
        which = np.broadcast_to(align(indices[0], len(op.outs[0].shape)), op.outs[0].shape)
        return lambda _, *cases: [np.take_along_axis(np.stack(cases), which[None].astype(int), 0)[0]]
    if 0 in op.ins[0].shape:
        return None
    positions, inside = _window_positions(op, indices)
    if op.name != "scatter" or op.params["mode"] == jax.lax.GatherScatterMode.CLIP:  # nothing is dropped
        inside[...] = True

    def replace(*ins: np.ndarray) -> Arrays:
        out, new = ins[0].flatten(), ins[2] if op.name == "scatter" else ins[1]
        out[positions[inside]] = new[inside]
        return [out.reshape(ins[0].shape)]

    return replace if is_update(op) else lambda x, *_: [np.asarray(x.ravel()[positions])]


class _Windows(NamedTuple):
    """How an indexing operation lays windows over its operand, on one device."""

    shape: tuple[int, ...]  # of all the windows together
    within: tuple[int, ...]  # the axes of that shape that run within a window
    along: tuple[int, ...]  # the operand's axes that those run along
    indexed: tuple[int, ...]  # the operand's axis for each column of the indices
    batched: tuple[tuple[int, int], ...] = ()  # the axes of operand and indices that `vmap` has paired

    @classmethod
    def of(cls, op: Op) -> "_Windows":
        axes = tuple(range(len(op.ins[0].shape) - len(op.axes)))
        if op.name.startswith("dynamic_"):
            return cls((op.ins[1] if is_update(op) else op.outs[0]).shape[len(op.axes) :], axes, axes, axes)
        within, collapsed, indexed, ours, theirs = op.params["dimension_numbers"]
        shape = (op.ins[2] if is_update(op) else op.outs[0]).shape[len(op.axes) :]
        along = tuple(axis for axis in axes if axis not in (*collapsed, *ours))
        return cls(shape, within, along, indexed, tuple(zip(ours, theirs, strict=True)))

    def size_along(self, axis: int) -> int:
        return self.shape[self.within[self.along.index(axis)]] if axis in self.along else 1


def _window_positions(op: Op, indices: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """For each element that is read or written: its position in the flat operand, and if its index fits."""
    windows, depth = _Windows.of(op), len(op.axes)
    shape = op.ins[0].shape
    grid = np.indices(shape[:depth] + windows.shape, sparse=True)
    device, grid = grid[:depth], grid[depth:]
    rows = [x for axis, x in enumerate(grid) if axis not in windows.within]
    place: list[np.ndarray | int] = [0] * (len(shape) - depth)
    for axis, source in zip(windows.along, windows.within, strict=True):
        place[axis] = grid[source]
    for axis, source in windows.batched:
        place[axis] = rows[source]
    inside = np.ones(shape[:depth] + windows.shape, bool)
    for column, axis in enumerate(windows.indexed):
        if op.name.startswith("dynamic_"):
            start = indices[column][device]
        else:
            start = indices[0][(*device, *rows, column)]
        clamped = np.clip(start.astype(int), 0, shape[depth + axis] - windows.size_along(axis))
        place[axis] = place[axis] + clamped
        inside &= clamped == start
    return np.broadcast_to(np.ravel_multi_index((*device, *place), shape), inside.shape), inside


class Overrun(NamedTuple):
    start: int
    size: int


def overruns(op: Op) -> list[Overrun]:
    """The constant indices of this operation that lie outside its operand."""
    numbers = index_operands(op)
    if not numbers or op.name == "select_n":
        return []
    windows, found = _Windows.of(op), []
    is_dynamic = op.name.startswith("dynamic_")
    columns = [op.ins[i].value for i in numbers] if is_dynamic else _columns(op.ins[1])
    for axis, starts in zip(windows.indexed, columns, strict=True):
        size = op.ins[0].shape[len(op.axes) + axis]
        if starts is not None:
            outside = starts[(starts < 0) | (starts.astype(int) > size - windows.size_along(axis))]
            found += [Overrun(int(start), size) for start in outside[:1]]
    return found


def overrunning(op: Op) -> np.ndarray:
    """Which elements of the result may come from such an index."""
    indices = [x for x in (op.ins[i].value for i in index_operands(op)) if x is not None]
    if op.name != "gather" or not indices or 0 in op.ins[0].shape:
        return np.ones(op.outs[0].shape, bool)
    return ~_window_positions(op, indices)[1]


def _columns(indices: Var) -> list[np.ndarray | None]:
    """In `x.at[i, 5]`, only the second is constant."""
    if indices.value is not None:
        return list(np.moveaxis(indices.value, -1, 0))
    op = indices.producer
    if op and op.name == "concatenate" and len(op.axes) + op.params["dimension"] == len(indices.shape) - 1:
        return [column for part in op.ins for column in _columns(part)]
    return [None] * indices.shape[-1]
