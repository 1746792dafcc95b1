"""Reruns a program with more precision, to see whether that removes a fault."""

from collections.abc import Callable

import jax
import numpy as np

from jaxrl_sentinel.sentinel.locate.nonfinite import nonfinite
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.context import replaying
from jaxrl_sentinel.sentinel.replay.precision import bind_highest, stage_wide
from jaxrl_sentinel.sentinel.replay.program import Block
from jaxrl_sentinel.sentinel.replay.progress import report_progress
from jaxrl_sentinel.sentinel.replay.staging import Values, stage


def try_precision(program: Block, ins: Arrays, faulty: Arrays) -> dict[str, bool]:
    """`faulty` marks, for each output, the elements that must become finite."""

    def cures(run: Callable[[Values], Values], compiled: bool) -> bool:
        outs = (jax.jit(run) if compiled else run)(list(ins))
        return not any(
            (nonfinite(np.asarray(out)) & mask).any() for out, mask in zip(outs, faulty, strict=True)
        )

    with replaying("locate"):
        # Compiling can by itself remove a fault, or cause one. Precision must be the only thing that changes.
        report_progress("running again unchanged")
        compiled = next((c for c in (True, False) if not cures(lambda xs: stage(program, xs), c)), None)
        if compiled is None:
            raise ValueError(
                "The fault does not recur when the function is rerun, so nothing can be compared."
            )
        report_progress("running again with the highest matmul precision")
        highest = cures(lambda xs: stage(program, xs, bind_highest), compiled)
        report_progress("running again in float64")
        with jax.enable_x64(True):
            wide = cures(lambda xs: stage_wide(program, xs), compiled)
    return {"float64": wide, "highest_matmul": highest}
