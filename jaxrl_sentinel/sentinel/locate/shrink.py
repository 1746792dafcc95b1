"""Narrows a fault that appears only under compilation to the operations that must be compiled together."""

import jax
import numpy as np

from jaxrl_sentinel.sentinel.locate.arrays import bad
from jaxrl_sentinel.sentinel.locate.diagnosis import Piece
from jaxrl_sentinel.sentinel.locate.program import Block, Var
from jaxrl_sentinel.sentinel.locate.progress import announce
from jaxrl_sentinel.sentinel.locate.replay import Replay
from jaxrl_sentinel.sentinel.locate.search import Mismatch
from jaxrl_sentinel.sentinel.locate.staging import stage


def smallest_piece(replay: Replay, mismatch: Mismatch) -> Piece:
    """Bisects from the end and then from the start. Only a piece that was seen to fail is returned."""
    announce("narrowing down the compiled piece that fails")
    block, steps = mismatch.block, mismatch.place.steps
    stepwise = dict(zip(block.ins, mismatch.ins, strict=True))
    for position, (_, outs) in replay.open(block, mismatch.ins, keep=lambda _: True).records.items():
        stepwise.update(zip(block.ops[position].outs, outs, strict=True))

    def spoilt(piece: Block) -> list[Var]:
        outs = jax.jit(lambda ins: stage(piece, ins))([stepwise[var] for var in piece.ins])
        pairs = zip(piece.outs, outs, strict=True)
        return [var for var, out in pairs if (bad(np.asarray(out)) & ~bad(stepwise[var])).any()]

    if not spoilt(block):
        return Piece((), (), steps)
    passing, stop = 0, len(block.ops)
    while stop - passing > 1:
        middle = (passing + stop) // 2
        passing, stop = (passing, middle) if spoilt(block.excerpt(0, middle)) else (middle, stop)
    prefix = block.excerpt(0, stop)
    pruned = prefix.leading_to(spoilt(prefix))
    block = pruned if spoilt(pruned) else prefix

    start, passing = 0, len(block.ops)
    while passing - start > 1:
        middle = (start + passing) // 2
        start, passing = (
            (middle, passing) if spoilt(block.excerpt(middle, len(block.ops))) else (start, middle)
        )
    ops = block.ops[start:]
    lines = dict.fromkeys(frame for op in ops for frame in op.site.frames()[:1])
    return Piece(tuple(op.name for op in ops), tuple(lines), steps)
