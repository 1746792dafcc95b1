"""Reruns a program with more precision, to see whether that removes a fault."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_sentinel.sentinel.locate.nonfinite import nonfinite
from jaxrl_sentinel.sentinel.locate.search.dataflow import Opaque, flow_of
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, is_float
from jaxrl_sentinel.sentinel.replay.context import replaying
from jaxrl_sentinel.sentinel.replay.kernels import kernel
from jaxrl_sentinel.sentinel.replay.program import Block, Op
from jaxrl_sentinel.sentinel.replay.progress import report_progress
from jaxrl_sentinel.sentinel.replay.staging import Values, bind_op, stage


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
        highest = cures(lambda xs: stage(program, xs, _at_highest_precision), compiled)
        report_progress("running again in float64")
        with jax.enable_x64(True):
            wide = cures(lambda xs: stage(program, list(map(_widen, xs)), _in_float64, _widen), compiled)
    return {"float64": wide, "highest_matmul": highest}


def _at_highest_precision(op: Op, ins: Values) -> Values:
    if "precision" not in op.params:
        return bind_op(op, ins)
    return kernel(op, precision=(lax.Precision.HIGHEST, lax.Precision.HIGHEST))(*ins)


def _in_float64(op: Op, ins: Values) -> Values:
    if flow_of(op) is Opaque:
        # Callbacks expect the dtypes they were traced with, and bit-casts make random numbers out of them.
        narrow = [x.astype(var.dtype) for x, var in zip(ins, op.ins, strict=True)]
        return list(map(_widen, bind_op(op, narrow)))
    dtypes = {key: _wide(value) for key, value in op.params.items() if isinstance(value, np.dtype)}
    return list(map(_widen, kernel(op, op.primitive, **dtypes)(*ins)))


def _wide(dtype: Any) -> np.dtype:
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64) if is_float(dtype) else dtype


def _widen(x: Any) -> jax.Array:
    return jnp.asarray(x).astype(_wide(x.dtype))
