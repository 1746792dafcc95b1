"""Finds noise that is the same on every device, though their data differ.

The same draw on each device is right for initial weights, and harmless as the order of a minibatch. It is a
mistake where it is applied to a device's own data, element by element.
"""

from collections.abc import Collection, Iterator, Sequence

from jaxrl_sentinel.sentinel.logic.keys import Draw
from jaxrl_sentinel.sentinel.logic.program import KEY
from jaxrl_sentinel.sentinel.logic.report import Finding, Origin
from jaxrl_sentinel.sentinel.replay.dependence import Dependence, Marks, union
from jaxrl_sentinel.sentinel.replay.kernels import ELEMENTWISE
from jaxrl_sentinel.sentinel.replay.program import Block, Op, Var

_OWN = 1  # the value may differ between devices; each higher bit is for a draw that does not
_SUMMARIES = ("all_gather", "pmax", "pmin", "psum")
_LAYERS = ("conv_general_dilated", "dot_general")


def shared_noise(block: Block, draws: Sequence[Draw], copies: Collection[Var]) -> Iterator[Finding]:
    """`copies` are the inputs whose rows are all the same, as replicated parameters are for `pmap`."""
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

    marks, met, weights = Dependence(block, [0] * len(block.ins), transfer), dict[Op, Op](), set[Var]()
    for op in block.walk():
        operands = [marks[var] for var in op.ins]
        if op.name in _LAYERS and union(operands) > _OWN:
            weights.update(op.outs)
        is_bias = op.name == "add" and not weights.isdisjoint(op.ins)
        is_applied = op.name in ELEMENTWISE or op.name == "draw"
        if is_applied and _OWN in operands and not is_bias:
            if op.name == "draw":
                operands = [x for x, var in zip(operands, op.ins, strict=True) if var.dtype != KEY]
            drawn = union(operands) | (bits.get(op, 0) if _OWN in operands else 0)
            met |= {draw: met.get(draw, op) for draw in shared if drawn & bits[draw]}
    return iter(met.items())
