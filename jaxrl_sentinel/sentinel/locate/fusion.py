"""Narrows a fault that appears only under compilation to the operations that must be compiled together."""

import dataclasses

import jax
import numpy as np

from jaxrl_sentinel.sentinel.locate import trials
from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis, Piece
from jaxrl_sentinel.sentinel.locate.nonfinite import nonfinite
from jaxrl_sentinel.sentinel.locate.search.backward import Mismatch
from jaxrl_sentinel.sentinel.locate.search.events import FORWARD, Event, describe_event
from jaxrl_sentinel.sentinel.replay.context import report_progress
from jaxrl_sentinel.sentinel.replay.program import Block, Var
from jaxrl_sentinel.sentinel.replay.runner import Runner
from jaxrl_sentinel.sentinel.replay.staging import stage

_NOTE = (
    "It fails only under `jit`. XLA fuses the operations of the piece, and a fused multiply-add skips one "
    "rounding. The operands shown are those of the unfused run, which gives {unfused:.7g}."
)
_CLIP = (
    "Fusion leaves a rounding error where the unfused result is exactly at the edge of this function's "
    "domain. Clip the operand, as in `jnp.sqrt(jnp.maximum(x, eps))`."
)
_SHRINK = (
    "Fusion leaves a rounding error where two large numbers should cancel, as in the `x - max(x)` of a "
    "softmax. Make them smaller: normalise or scale the inputs before they are multiplied, or cap them, "
    "as in `cap * jnp.tanh(x / cap)`. `try_precision()` shows whether float64 would do."
)


def explain_fusion(runner: Runner, mismatch: Mismatch) -> Diagnosis:
    report_progress("narrowing down the compiled piece that fails")
    trial, steps = _Trial(runner, mismatch), mismatch.position.steps
    if not trial.failures(mismatch.block):
        return Diagnosis("unreproduced", piece=Piece((), (), steps))
    piece = trial.smallest_piece()
    origin, unfused = trial.origin(piece)
    clips = origin.op.name in ("acos", "acosh", "asin", "atanh", "log", "log1p", "log2", "rsqrt", "sqrt")
    operation = dataclasses.replace(origin.operation(), remedy=_CLIP if clips else _SHRINK)
    lines = dict.fromkeys(frame for op in piece.ops for frame in op.site.frames()[:1])
    return Diagnosis(
        "located",
        origin=operation,
        origins=(operation,),
        piece=Piece(tuple(op.name for op in piece.ops), tuple(lines), steps),
        cause="fusion",
        remedy=operation.remedy,
        note=_NOTE.format(unfused=unfused),
        cured=not trial.failures(trials.mended(mismatch.block, [origin])) if clips else None,
    )


class _Trial:
    """Compiles parts of a block, and holds their results against those of its stepwise run."""

    def __init__(self, runner: Runner, mismatch: Mismatch) -> None:
        self._block, self._position = mismatch.block, mismatch.position
        self._stepwise = dict(zip(self._block.ins, mismatch.ins, strict=True))
        for index, (_, outs) in runner.step_through(self._block, mismatch.ins, lambda *_: True).kept.items():
            self._stepwise.update(zip(self._block.ops[index].outs, outs, strict=True))

    def failures(self, piece: Block) -> dict[Var, np.ndarray]:
        """The outputs that are non-finite when `piece` is compiled, but were finite stepwise."""
        outs = jax.jit(lambda ins: stage(piece, ins))([self._stepwise[var] for var in piece.ins])
        pairs = zip(piece.outs, map(np.asarray, outs), strict=True)
        return {var: out for var, out in pairs if self._went_wrong(var, out).any()}

    def smallest_piece(self) -> Block:
        """Bisects from the end and then from the start. Only a piece that was seen to fail is returned."""
        block, passing, stop = self._block, 0, len(self._block.ops)
        while stop - passing > 1:
            middle = (passing + stop) // 2
            passing, stop = (passing, middle) if self.failures(block.section(0, middle)) else (middle, stop)
        prefix = block.section(0, stop)
        pruned = prefix.pruned_to(list(self.failures(prefix)))
        block = pruned if self.failures(pruned) else prefix

        start, passing, stop = 0, len(block.ops), len(block.ops)
        while passing - start > 1:
            middle = (start + passing) // 2
            start, passing = (
                (middle, passing) if self.failures(block.section(middle, stop)) else (start, middle)
            )
        return block.section(start, stop)

    def origin(self, piece: Block) -> tuple[Event, float]:
        """Where the piece fails, and what the stepwise run has there.

        A prefix may be fused differently, and pass. The operation at its end then only passes the fault on.
        """
        failures = self.failures(piece)
        last = next(op for op in piece.ops if not failures.keys().isdisjoint(op.outs))
        var = next(var for var in last.outs if var in failures)
        where, position = (
            self._went_wrong(var, failures[var]),
            self._position.inside(self._block.ops.index(last)),
        )
        operands = [self._stepwise[x] if x.value is None else x.value for x in last.ins]
        tags = np.full(where.shape, 0 if last.site.backward else FORWARD)
        event = describe_event("created", last, position, operands, failures[var], tags, where)
        return event, self._stepwise[var][where][0].item()

    def _went_wrong(self, var: Var, out: np.ndarray) -> np.ndarray:
        return np.asarray(nonfinite(out) & ~nonfinite(self._stepwise.get(var, out)))
