"""Compiles a block so that it passes non-finite values on, but makes no new ones."""

import functools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.replay.arrays import align
from jaxrl_sentinel.sentinel.replay.kernels import ELEMENTWISE
from jaxrl_sentinel.sentinel.replay.moves import numpy_move
from jaxrl_sentinel.sentinel.replay.program import Block, Op
from jaxrl_sentinel.sentinel.replay.staging import Values, bind_op, stage


def stage_suppressed(block: Block, ins: Values) -> Values:
    """Like `stage`, but a non-finite value that does not come from `ins` is replaced by 1."""

    def suppress(x: Any, inherited: Any = False) -> Any:
        return jnp.where(jnp.isfinite(x) | inherited, x, 1) if is_float(x.dtype) else jnp.asarray(x)

    def bind(op: Op, ins: Values) -> Values:
        outs = bind_op(op, ins)
        if numpy_move(op) or op.name == "select_n":
            return outs
        flags = [~jnp.isfinite(x) for x in ins if is_float(x.dtype)]
        flags = [align(flag, outs[0].ndim) if op.name in ELEMENTWISE else flag.any() for flag in flags]
        return [suppress(out, functools.reduce(operator.or_, flags, np.False_)) for out in outs]

    return stage(block, ins, bind, suppress)
