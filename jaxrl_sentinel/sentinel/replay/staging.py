"""Turns a `Block` back into a JAX function, so that part of a program can be compiled by itself."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.replay.arrays import align
from jaxrl_sentinel.sentinel.replay.kernels import kernel
from jaxrl_sentinel.sentinel.replay.program import Block, Branch, Loop, Op, Var

Values = Sequence[jax.Array]
Bind = Callable[[Op, Values], Values]
Stager = Callable[[Block, Values], Values]


_State = tuple[jax.Array, PyTree, list[jax.Array]]  # of a loop: its count, the notes and the carry


def bind_op(op: Op, ins: Values) -> Values:
    return kernel(op)(*ins)


class Trail:
    """Goes with a program while it is staged, so that `bind` knows the loop step and can keep notes."""

    is_batched = False  # whether it is staged under `vmap`, whose rows may take different branches

    def __init__(self, notes: PyTree = ()) -> None:
        self.steps: list[jax.Array] = []  # of each enclosing loop, outermost first, in forward time
        self.notes = notes  # any pytree of arrays, which is carried through loops and branches

    def carried(self, carry: Values) -> Values:
        """What a loop hands on to its next step."""
        return carry

    def in_any_row(self, flag: jax.Array) -> jax.Array:
        return flag

    def goes_on(self, condition: jax.Array, count: jax.Array) -> jax.Array:
        """Whether a while loop takes another step, after `count` of them."""
        return condition


class Bounded(Trail):
    """For a program whose values were changed, so that a while loop may never end."""

    def goes_on(self, condition: jax.Array, count: jax.Array) -> jax.Array:
        return condition & (count < 1_000_000)


def stage(
    block: Block,
    ins: Values,
    bind: Bind = bind_op,
    constant: Callable[[np.ndarray], jax.Array] = jnp.asarray,
    trail: Trail | None = None,
) -> Values:
    """Evaluates `block` on tracers. `bind` applies each operation, and `constant` prepares each constant."""
    env, trail = dict(zip(block.ins, ins, strict=True)), trail or Trail()

    def read(var: Var) -> jax.Array:
        if var.value is None:
            return env[var]
        # A broadcast constant is staged as a broadcast, which XLA need not store.
        compact = var.value[tuple(slice(None if stride else 1) for stride in var.value.strides)]
        return jnp.broadcast_to(constant(np.asarray(compact)), var.shape)

    def inner(block: Block, ins: Values) -> Values:
        return stage(block, ins, bind, constant, trail)

    for op in block.ops:
        operands = [read(var) for var in op.ins]
        if isinstance(op, Loop):
            outs = _loop(op, operands, inner, trail)
        elif isinstance(op, Branch):
            outs = _branch(op, operands, inner, trail)
        else:
            outs = bind(op, operands)
        env.update(zip(op.outs, outs, strict=True))
    return [read(var) for var in block.outs]


def _loop(op: Loop, ins: Values, inner: Stager, trail: Trail) -> Values:
    consts, carry, xs = op.split(ins)

    def step(state: _State, x: list[jax.Array]) -> tuple[_State, list[jax.Array]]:
        count, trail.notes, carry = state
        trail.steps.append(op.length - 1 - count if op.reverse else count)
        outs = list(inner(op.body, consts + carry + x))
        carry = list(trail.carried(outs[: op.n_carry]))
        trail.steps.pop()
        return (count + 1, trail.notes, carry), outs[op.n_carry :]

    def goes_on(state: _State) -> jax.Array:
        count, _, carry = state
        return trail.goes_on(carry[-1].any(), count) & (op.limit is None or count < op.limit)

    start = (cast(jax.Array, np.int32(0)), trail.notes, carry)
    if not op.is_while:
        (_, trail.notes, carry), ys = lax.scan(step, start, xs, length=op.length, reverse=op.reverse)
        return carry + ys
    _, trail.notes, carry = lax.while_loop(goes_on, lambda state: step(state, [])[0], start)
    if op.limit is None:
        return carry
    return [jnp.where(carry[-1].any(), jnp.nan, x) if is_float(x.dtype) else x for x in carry]


def _branch(op: Branch, ins: Values, inner: Stager, trail: Trail) -> Values:
    which, *operands = ins

    def run(block: Block, notes: PyTree) -> tuple[list[jax.Array], PyTree]:
        trail.notes = notes
        return list(inner(block, operands)), trail.notes

    branches, notes = [functools.partial(run, block) for block in op.branches], trail.notes
    if not (op.axes or trail.is_batched):
        outs, trail.notes = lax.switch(which, branches, notes)
        return outs
    # Devices may disagree. A branch runs if any of them takes it.
    outs = [jnp.zeros(out.shape, out.dtype) for out in jax.eval_shape(branches[0], notes)[0]]
    for number, branch in enumerate(branches):
        taken = which == number
        runs = trail.in_any_row(taken.any())
        results, notes = lax.cond(runs, branch, lambda notes, outs=outs: (outs, notes), notes)
        outs = [jnp.where(align(taken, new.ndim), new, old) for new, old in zip(results, outs, strict=True)]
    trail.notes = notes
    return outs
