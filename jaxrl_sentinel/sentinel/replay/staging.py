"""Turns a `Block` back into a JAX function, so that part of a program can be compiled by itself."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_sentinel.sentinel.replay.arrays import align, is_float
from jaxrl_sentinel.sentinel.replay.kernels import kernel
from jaxrl_sentinel.sentinel.replay.program import Block, Branch, Loop, Op, Var

Values = Sequence[Any]
Bind = Callable[[Op, Values], Values]
Stager = Callable[[Block, Values], Values]


def bind_op(op: Op, ins: Values) -> Values:
    return kernel(op)(*ins)


def stage(
    block: Block, ins: Values, bind: Bind = bind_op, constant: Callable[[Any], Any] = jnp.asarray
) -> Values:
    """Evaluates `block` on tracers. `bind` applies each operation, and `constant` prepares each constant."""
    env = dict(zip(block.ins, ins, strict=True))

    def read(var: Var) -> Any:
        if var.value is None:
            return env[var]
        # A broadcast constant is staged as a broadcast, which XLA need not store.
        compact = var.value[tuple(slice(None if stride else 1) for stride in var.value.strides)]
        return jnp.broadcast_to(constant(np.asarray(compact)), var.shape)

    def inner(block: Block, ins: Values) -> Values:
        return stage(block, ins, bind, constant)

    for op in block.ops:
        operands = [read(var) for var in op.ins]
        if isinstance(op, Loop):
            outs = _loop(op, operands, inner)
        elif isinstance(op, Branch):
            outs = _branch(op, operands, inner)
        else:
            outs = bind(op, operands)
        env.update(zip(op.outs, outs, strict=True))
    return [read(var) for var in block.outs]


def _loop(op: Loop, ins: Values, inner: Stager) -> Values:
    consts, carry, xs = op.split(ins)

    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        outs = list(inner(op.body, consts + carry + x))
        return outs[: op.n_carry], outs[op.n_carry :]

    if (limit := op.limit) is not None:
        _, carry = lax.while_loop(
            lambda c: (c[0] < limit) & c[1][-1].any(), lambda c: (c[0] + 1, step(c[1], [])[0]), (0, carry)
        )
        return [jnp.where(carry[-1].any(), jnp.nan, x) if is_float(x.dtype) else x for x in carry]
    if op.is_while:
        return lax.while_loop(lambda c: c[-1].any(), lambda c: step(c, [])[0], carry)
    carry, ys = lax.scan(step, carry, xs, length=op.length, reverse=op.reverse)
    return carry + ys


def _branch(op: Branch, ins: Values, inner: Stager) -> Values:
    which, *operands = ins
    branches = [lambda block=block: list(inner(block, operands)) for block in op.branches]
    if not op.axes:
        return lax.switch(which, branches)
    # Devices may disagree. A branch runs if any of them takes it.
    outs = [jnp.zeros(out.shape, out.dtype) for out in jax.eval_shape(branches[0])]
    for number, branch in enumerate(branches):
        taken = which == number
        results = lax.cond(taken.any(), branch, lambda outs=outs: outs)
        outs = [jnp.where(align(taken, new.ndim), new, old) for new, old in zip(results, outs, strict=True)]
    return outs
