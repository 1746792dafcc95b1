"""An operation as a report shows it: its line, its loop step, and its values at one element."""

import dataclasses
from typing import Literal

import numpy as np

from jaxrl_sentinel.sentinel.replay.arrays import Arrays, align, first_index
from jaxrl_sentinel.sentinel.replay.kernels import ELEMENTWISE
from jaxrl_sentinel.sentinel.replay.program import Op, Var
from jaxrl_sentinel.sentinel.replay.source import Frame

Number = float | int | bool | complex


@dataclasses.dataclass(frozen=True)
class Operand:
    """An operand or a result. `value` is its element at the fault.

    If no single element is involved, as in a matrix product, `min` and `max` give the finite range.
    """

    dtype: str
    shape: tuple[int, ...]
    value: Number | None = None
    min: Number | None = None
    max: Number | None = None


@dataclasses.dataclass(frozen=True)
class MappedAxis:
    """A `vmap` around an operation, and which of its members went wrong."""

    function: str | None  # the one that is mapped
    frame: Frame | None
    size: int | None = None  # these two are None if all members share the value, or its axis is not known
    member: int | None = None
    others: tuple[int, ...] = ()  # the other members that fail
    others_at: tuple[dict[str, Number], ...] = ()  # for each, the labels of its first bad call, from `watch`


@dataclasses.dataclass(frozen=True)
class Operation:
    """One execution of one primitive, seen at the first element that went wrong."""

    primitive: str
    operands: tuple[Operand, ...]
    result: Operand
    phase: Literal["forward", "backward"]
    frames: tuple[Frame, ...]  # innermost first, without JAX's own files
    steps: tuple[int, ...]  # one per enclosing loop, outermost first, in forward time
    index: tuple[int, ...]  # within one device's result
    count: int  # offending elements, over all devices
    replica: int | None
    replicas: tuple[int, ...]  # every device with an offending element
    opaque: bool  # the operation could not be entered
    remedy: str | None = None  # for an origin, what to do about it
    loops: tuple[Frame | None, ...] = ()  # the line of the loop for each of the last `steps`
    axes: tuple[MappedAxis, ...] = ()  # outermost first


def seen(op: Op, steps: tuple[int, ...], ins: Arrays, out: np.ndarray, where: np.ndarray) -> Operation:
    """`op`, with these operands and this result, at the first element that is set in `where`."""
    device_ndim, element = len(op.axes), first_index(where)

    def operand(var: Var, x: np.ndarray) -> Operand:
        dtype, shape = str(var.dtype), x.shape[device_ndim:]
        if op.name in ELEMENTWISE:
            return Operand(dtype, shape, np.broadcast_to(align(x, out.ndim), out.shape)[element].item())
        shard = np.asarray(x[element[:device_ndim]])
        if shard.size == 1:
            return Operand(dtype, shape, shard.item())
        finite = (np.abs(shard) if x.dtype.kind == "c" else shard)[np.isfinite(shard)]
        extremes = (finite.min().item(), finite.max().item()) if finite.size else ()
        return Operand(dtype, shape, None, *extremes)

    on_device = where.any(tuple(range(device_ndim, where.ndim)))
    replicas = tuple(np.flatnonzero(on_device).tolist()) if device_ndim else ()
    dtype = out.dtype if any(var.dtype == out.dtype for var in op.outs) else op.outs[0].dtype
    return dataclasses.replace(
        unseen(op),
        operands=tuple(map(operand, op.ins, ins)),
        result=Operand(str(dtype), out.shape[device_ndim:], out[element].item()),
        steps=steps,
        index=element[device_ndim:],
        count=int(where.sum()),
        replica=replicas[0] if replicas else None,
        replicas=replicas,
    )


def unseen(op: Op) -> Operation:
    """`op` with no values, in the first step of any loop."""
    *operands, result = (Operand(str(x.dtype), x.shape[len(op.axes) :]) for x in [*op.ins, op.outs[0]])
    return Operation(
        primitive=op.name,
        operands=tuple(operands),
        result=result,
        phase="backward" if op.site.backward else "forward",
        frames=op.site.frames(),
        steps=(0,) * op.site.loop_depth(),
        index=(),
        count=0,
        replica=None,
        replicas=(),
        opaque=False,
        loops=op.site.loops(),
    )
