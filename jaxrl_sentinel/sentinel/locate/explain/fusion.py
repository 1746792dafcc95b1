"""Narrows a fault that appears only under compilation to the operations that must be compiled together."""

import jax
import numpy as np

from jaxrl_sentinel.sentinel.locate.diagnosis import Piece
from jaxrl_sentinel.sentinel.locate.nonfinite import nonfinite
from jaxrl_sentinel.sentinel.locate.search.backward import Mismatch
from jaxrl_sentinel.sentinel.replay.program import Block, Var
from jaxrl_sentinel.sentinel.replay.progress import report_progress
from jaxrl_sentinel.sentinel.replay.runner import Runner
from jaxrl_sentinel.sentinel.replay.staging import stage


def smallest_piece(runner: Runner, mismatch: Mismatch) -> Piece:
    """Bisects from the end and then from the start. Only a piece that was seen to fail is returned."""
    report_progress("narrowing down the compiled piece that fails")
    block, steps = mismatch.block, mismatch.position.steps
    stepwise = dict(zip(block.ins, mismatch.ins, strict=True))
    for index, (_, outs) in runner.step_through(block, mismatch.ins, lambda *_: True).kept.items():
        stepwise.update(zip(block.ops[index].outs, outs, strict=True))

    def failing(piece: Block) -> list[Var]:
        """The outputs that are non-finite when `piece` is compiled, but were finite stepwise."""
        outs = jax.jit(lambda ins: stage(piece, ins))([stepwise[var] for var in piece.ins])
        pairs = zip(piece.outs, outs, strict=True)
        return [var for var, out in pairs if (nonfinite(np.asarray(out)) & ~nonfinite(stepwise[var])).any()]

    if not failing(block):
        return Piece((), (), steps)
    passing, stop = 0, len(block.ops)
    while stop - passing > 1:
        middle = (passing + stop) // 2
        passing, stop = (passing, middle) if failing(block.section(0, middle)) else (middle, stop)
    prefix = block.section(0, stop)
    pruned = prefix.pruned_to(failing(prefix))
    block = pruned if failing(pruned) else prefix

    start, passing = 0, len(block.ops)
    while passing - start > 1:
        middle = (start + passing) // 2
        start, passing = (
            (middle, passing) if failing(block.section(middle, len(block.ops))) else (start, middle)
        )
    ops = block.ops[start:]
    lines = dict.fromkeys(frame for op in ops for frame in op.site.frames()[:1])
    return Piece(tuple(op.name for op in ops), tuple(lines), steps)
