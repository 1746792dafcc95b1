"""Says which member of each `vmap` an origin belongs to, and which other members fail.

A jaxpr does not record which axis a `vmap` added. But that axis is never reduced within the mapped function,
and it leads when the value leaves, or enters a loop. So the origin's axes are followed forwards.
"""

import numpy as np

from jaxrl_sentinel.sentinel.locate.nonfinite import nans
from jaxrl_sentinel.sentinel.locate.search.backward import Search
from jaxrl_sentinel.sentinel.locate.search.events import Event
from jaxrl_sentinel.sentinel.replay.arrays import any_per_step
from jaxrl_sentinel.sentinel.replay.kernels import ELEMENTWISE
from jaxrl_sentinel.sentinel.replay.operations import MappedAxis
from jaxrl_sentinel.sentinel.replay.program import Block, Loop, Op

Dims = list[int | None]
"""For each axis of a later value, the axis of the origin's result that it is."""


def mapped_axes(program: Block, search: Search, origin: Event) -> tuple[MappedAxis, ...]:
    found = origin.op.site.vmaps()
    while found and found[-1][0].is_jaxs_own:
        found.pop()
    if not found or origin.where is None or any(vmap.is_jaxs_own for vmap, _ in found):
        return ()
    block, loops = origin.position.within(program)
    dims, shape = _leading(block, origin.position.path[-1], origin, len(found)), origin.result.shape
    failing = origin.where.reshape(-1, *shape)[origin.replicas[0] if origin.replicas else 0]

    axes = []
    for level, (vmap, eqn) in enumerate(found):
        dim = dims.pop(0) if dims else None
        inner = next((loop for loop in loops if any(each is eqn for each in loop.site.outwards())), None)
        if dim is not None and inner and not any(_has_axis(inner, level, shape[dim])):
            dim, dims = None, [dim, *dims]  # the members share this value
        if dim is None:
            axes.append(MappedAxis(vmap.function, vmap.frame))
            continue
        member, rows = origin.index[dim], np.moveaxis(failing, dim, 0)
        members = any_per_step(rows)
        if level == 0 and inner:
            members = members | _spoiled_by(inner, search, member, len(rows))
        others = tuple(i for i in np.flatnonzero(members).tolist() if i != member)
        axes.append(MappedAxis(vmap.function, vmap.frame, len(rows), member, others))
        failing = failing & (np.indices(shape, sparse=True)[dim] == member)
    return tuple(axes)


def _leading(block: Block, index: int, origin: Event, count: int) -> Dims:
    """The origin's axes that lead when its value leaves the innermost `vmap`."""
    devices = len(origin.op.axes)
    var = next((out for out in origin.op.outs if out.shape[devices:] == origin.result.shape), None)
    dims: Dims = list(range(len(origin.result.shape)))
    for op in block.ops[index + 1 :]:
        if var is None or var not in op.ins:
            continue
        # A backward pass sums over the members, for the gradient of what they share.
        if len(op.site.vmaps()) < count or op.blocks or (op.site.backward and op.name not in ELEMENTWISE):
            break
        moved = _moved(op, op.ins.index(var), dims) if len(op.outs) == 1 else None
        if moved is None:
            same = op.outs[0].shape[: devices + count] == var.shape[: devices + count]
            return dims[:count] if same else []
        var, dims = op.outs[0], moved
    return dims[:count]


def _moved(op: Op, operand: int, dims: Dims) -> Dims | None:
    rank = len(op.outs[0].shape) - len(op.axes)
    if op.name in ELEMENTWISE or op.name in ("optimization_barrier", "probe"):
        sizes = zip(
            dims, op.ins[operand].shape[len(op.axes) :], op.outs[0].shape[len(op.axes) :], strict=False
        )
        return [dim if old == new else None for dim, old, new in sizes]
    if op.name == "transpose" and "permutation" in op.params:
        return [dims[i] for i in op.params["permutation"]]
    if op.name == "broadcast_in_dim" and op.move is None:
        placed = dict(zip(op.params["broadcast_dimensions"], dims, strict=True))
        return [placed.get(i) for i in range(rank)]
    if op.name.startswith(("reduce_", "arg")) and "axes" in op.params:
        return [dim for i, dim in enumerate(dims) if i not in op.params["axes"]]
    if op.name == "dot_general":
        contracted, batch = (sides[operand] for sides in op.params["dimension_numbers"])
        free = [dim for i, dim in enumerate(dims) if i not in (*contracted, *batch)]
        return [*(dims[i] for i in batch), *free]
    return None


def _has_axis(loop: Loop, level: int, size: int) -> list[bool]:
    """For each result, whether it has an axis of this size where the `vmap` at this level puts its own."""
    first = [len(loop.axes) + level + (i >= loop.n_carry) for i in range(len(loop.outs))]
    return [var.shape[dim : dim + 1] == (size,) for var, dim in zip(loop.outs, first, strict=True)]


def _spoiled_by(loop: Loop, search: Search, member: int, size: int) -> np.ndarray:
    """The members that leave a loop with a value that spoils an output, whatever the step that made it."""
    spoiled = np.zeros(size, bool)
    outs, tags = search.loop_results.get(loop, ((), ()))
    for i, (x, tag, is_mapped) in enumerate(zip(outs, tags, _has_axis(loop, 0, size), strict=False)):
        if tag is not None and is_mapped and not loop.axes:
            nan, any_kind = (
                any_per_step(np.moveaxis(mask, int(i >= loop.n_carry), 0))
                for mask in ((tag > 0) & nans(x), tag > 0)
            )
            # An infinity that every member holds is taken to be deliberate.
            spoiled |= nan if nan[member] or any_kind.all() else any_kind
    return spoiled
