"""Names the operation behind an infinity that a compiled block gave, and its stepwise run did not.

A divisor that is only a rounding error comes out differently in each, so the stepwise run may not fail. But a
forward pass hands its derivatives' factors straight to the backward pass. If the infinite output is such a
factor, the operation that computes it is the origin.
"""

import numpy as np

from jaxrl_sentinel.sentinel.locate.search.events import Event
from jaxrl_sentinel.sentinel.replay import operations
from jaxrl_sentinel.sentinel.replay.block_run import Position
from jaxrl_sentinel.sentinel.replay.moves import numpy_move
from jaxrl_sentinel.sentinel.replay.operations import Operand
from jaxrl_sentinel.sentinel.replay.program import Block, Op, Var


def origin_of(block: Block, var: Var, tags: np.ndarray, position: Position) -> Event | None:
    """`tags` marks the elements of the block's output `var` that only the compiled run made infinite."""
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
