"""Finds noise that is the same on every device, though their data differ.

The same draw on each device is right for initial weights, and harmless as the order of a minibatch. It is a
mistake where it is applied to a device's own data, element by element.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.logic.keys import Draw
from jaxrl_sentinel.sentinel.logic.program import KEY
from jaxrl_sentinel.sentinel.logic.report import Finding, Origin
from jaxrl_sentinel.sentinel.replay.dependence import Dependence, Marks, union
from jaxrl_sentinel.sentinel.replay.kernels import ELEMENTWISE, numpy_move
from jaxrl_sentinel.sentinel.replay.program import Block, Op, Var

_OWN = 1  # the value may differ between devices; each higher bit is for a draw that does not
_SUMMARIES = ("all_gather", "pmax", "pmin", "psum")
_LAYERS = ("conv_general_dilated", "dot_general")


def shared_noise(block: Block, draws: Sequence[Draw], given: Mapping[Var, np.ndarray]) -> Iterator[Finding]:
    """`given` has the values of the program's inputs."""
    copies = _copies(block, given)
    for axis in dict.fromkeys(axis for draw in draws for axis in draw.op.axes if axis[1] > 1):
        same = dict[Op, bool]()
        for draw in (draw for draw in draws if axis in draw.op.axes):
            keys = draw.keys.swapaxes(0, draw.op.axes.index(axis))
            same[draw.op] = same.get(draw.op, True) and bool((keys == keys[0]).all())
        name, count = axis
        for op, meeting in _meetings(block, name, [op for op in same if same[op]], copies):
            yield Finding(
                "key_reused",
                f"Every device makes this draw from the same key, and applies it to its own data at "
                f"{Origin.of(meeting).position}. All {count} get the same noise, so the batch is less varied "
                "than its size suggests.",
                Origin.of(op),
                "Give each device a key of its own: `jax.random.fold_in(key, jax.lax.axis_index(AXIS))`, "
                "or map over `jax.random.split(key, n)`.",
            )


def _copies(block: Block, given: Mapping[Var, np.ndarray]) -> list[Var]:
    """The inputs whose rows are all the same, as parameters are for `pmap`.

    Zeros may stand in for data instead. Parameters would come with a collective, or with real data.
    """
    arrays = {var: x for var, x in given.items() if x.ndim and x.size}
    copies = [var for var, x in arrays.items() if (x == x[:1]).all()]
    is_split = {op.ins[0] for op in block.walk() if op.name == "shard" and not op.params["layout"].copied}
    has_data = any(var in is_split and var not in copies and is_float(var.dtype) for var in arrays)
    if has_data or any(op.name.startswith(_SUMMARIES) for op in block.walk()):
        return copies
    return [var for var in copies if (arrays[var] != arrays[var].flat[0]).any()]


def _meetings(block: Block, axis: str, shared: list[Op], copies: Collection[Var]) -> Iterator[tuple[Op, Op]]:
    """Each of the `shared` draws that meets a device's own data, with the first operation where it does."""
    bits = {op: 2 << number for number, op in enumerate(shared)}

    def transfer(op: Op, ins: list[Marks]) -> list[Marks]:
        names = op.params.get("axis_name", op.params.get("axes", ()))
        is_over_axis = axis in (names if isinstance(names, tuple) else (names,))
        marks = union(ins)
        if op in bits:
            marks = union(x for x, var in zip(ins, op.ins, strict=True) if var.dtype != KEY) | bits[op]
        elif op.name == "shard" and axis in dict(op.params["layout"].axes):
            marks = 0 if axis in op.params["layout"].copied or op.ins[0] in copies else _OWN
        elif is_over_axis:
            marks = 0 if op.name.startswith(_SUMMARIES) else _OWN
        elif op.name in _LAYERS:  # weights are not noise
            marks &= _OWN
        return [_OWN if marks & _OWN else marks] * len(op.outs)

    marks, met = Dependence(block, [0] * len(block.ins), transfer), dict[Op, Op]()
    weights, layers = _returned(block, marks, bits), set[Var]()
    for op in block.walk():
        operands = [marks[var] for var in op.ins if var.dtype != KEY]
        if op.name in _LAYERS and union(operands) > _OWN:
            weights |= union(operands)
            layers.update(op.outs)
        elif numpy_move(op) and not layers.isdisjoint(op.ins):
            layers.update(op.outs)
        elif op.name == "add" and not layers.isdisjoint(op.ins):  # a bias
            weights |= union(operands)
        elif (op.name in ELEMENTWISE or op.name == "draw") and _OWN in operands:
            drawn = union(operands) | bits.get(op, 0)
            met |= {draw: met.get(draw, op) for draw in shared if drawn & bits[draw]}
    return ((draw, op) for draw, op in met.items() if not bits[draw] & weights)


def _returned(block: Block, marks: Dependence, bits: dict[Op, Marks]) -> Marks:
    """The draws that come out of the program whole, and still the same on every device."""
    return union(
        marks[var] & bit
        for var in block.outs
        for op, bit in bits.items()
        if math.prod(var.shape) in (math.prod(op.outs[0].shape), math.prod(op.outs[0].shape[len(op.axes) :]))
    )
