"""Mends lines in the replay, or reruns it with more precision, to see whether a fault goes away."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.locate.nonfinite import nonfinite
from jaxrl_sentinel.sentinel.locate.search.events import FORWARD, Event
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.context import replaying, report_progress
from jaxrl_sentinel.sentinel.replay.precision import bind_highest, in_float64, stage_wide
from jaxrl_sentinel.sentinel.replay.program import Block, Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.staging import Values, stage

MOST_OPERATIONS = 20_000
"""A trial is left out if it would compile more than this, which takes about a minute."""
_MOST_EXECUTED = 1_000_000  # operations, in one while loop of a trial


_Guard = Callable[[jax.Array, np.finfo], jax.Array]


def _is_tiny(x: Any, limits: np.finfo) -> Any:
    """Whether dividing by its square, as the derivative of a division does, comes near to overflowing."""
    return abs(x) < float(limits.tiny) ** 0.4


def _nonzero(x: jax.Array, limits: np.finfo) -> jax.Array:
    return jnp.where(_is_tiny(x, limits), 1, x)


def _positive(x: jax.Array, limits: np.finfo) -> jax.Array:
    return jnp.where(x > 0, x, limits.eps)


def _within_one(x: jax.Array, limits: np.finfo) -> jax.Array:
    return jnp.clip(x, limits.eps - 1, 1 - limits.eps)


def _moderate(x: jax.Array, limits: np.finfo) -> jax.Array:
    return jnp.minimum(x, limits.maxexp / 4)


# For each primitive: the operand to guard, and the guard, which is the one that the remedies advise.
_GUARDS: dict[str, tuple[int, _Guard]] = {
    **dict.fromkeys(["div", "rem"], (1, _nonzero)),
    **dict.fromkeys(["log", "log2", "rsqrt", "sqrt"], (0, _positive)),
    **dict.fromkeys(["acos", "asin", "atanh"], (0, _within_one)),
    **dict.fromkeys(["exp", "exp2", "expm1"], (0, _moderate)),
    **dict.fromkeys(["integer_pow", "pow"], (0, _nonzero)),
    "acosh": (0, lambda x, limits: jnp.maximum(x, 1 + limits.eps)),
    "log1p": (0, lambda x, limits: jnp.maximum(x, limits.eps - 1)),
}


def has_guard(op: Op) -> bool:
    """Whether `op` can be mended as a user would mend it, by keeping an operand within its domain."""
    if op.name not in _GUARDS or (op.name == "integer_pow" and op.params["y"] >= 0):
        return False
    return jnp.issubdtype(op.outs[0].dtype, jnp.floating)


def is_mended_by_guard(origin: Event) -> bool:
    if origin.kind == "compiled":
        return True
    if origin.kind != "created" or not has_guard(origin.op):
        return False
    operand, guard = _GUARDS[origin.op.name]
    return guard is not _nonzero or _is_tiny(origin.operands[operand].value, jnp.finfo(origin.result.dtype))


def is_tiny_divisor(origin: Event) -> bool:
    """Whether the derivative of a division overflowed, although its divisor is not known to be zero."""
    squared = origin.op.name == "integer_pow" and origin.op.params["y"] == -2
    return squared and origin.operands[0].value != 0 and not origin.tag & FORWARD


def mended(
    program: Block, origins: Sequence[Event], guards: bool = True, new_arguments: bool = False
) -> Block:
    """`program` with a guard on all that each origin's expression computes, derivatives included.

    Without `guards`, or where none helps, the origin's non-finite results become 1.
    """
    expressions = {x.op.site.expression() for x in origins if guards and is_mended_by_guard(x)}
    replaced = {x.op.site for x in origins if not (guards and is_mended_by_guard(x))}

    def change(op: Op) -> list[Op]:
        if op.site in replaced and op.name != "mend" and not op.blocks:
            return _with_finite_results(op)
        return _with_guard(op) if has_guard(op) and op.site.expression() in expressions else [op]

    changed = program.rewritten(change)
    return _with_limits(changed, set(program.ops), set(program.ins if new_arguments else ()))


def without_nans(program: Block, chosen: Callable[[Op], bool], value: int) -> Block:
    """`program` with `value` in place of each NaN that a chosen operation is given."""

    def change(op: Op) -> list[Op]:
        if op.blocks or not chosen(op):
            return [op]
        new = {x: Var(x.shape, x.dtype) for x in op.ins if is_float(x.dtype)}
        mends = [
            dataclasses.replace(_mend(op, None, x, out), function=_filling(value)) for x, out in new.items()
        ]
        return [*mends, dataclasses.replace(op, ins=[new.get(x, x) for x in op.ins])]

    return _with_limits(program.rewritten(change), set(program.ops), set())


@functools.cache
def _filling(value: int) -> Callable[[jax.Array], list[jax.Array]]:
    return jax.jit(lambda x: [jnp.where(jnp.isnan(x), value, x)], inline=True)


def _with_limits(program: Block, unchanged: set[Op], affected: set[Var]) -> Block:
    """A while loop that gets other values may never end, so each of those gets a limit."""

    def limit(op: Op) -> list[Op]:
        if isinstance(op, Loop) and op.is_while:
            return [dataclasses.replace(op, limit=max(_MOST_EXECUTED // op.size, 1000))]
        return [op]

    ops: list[Op] = []
    for op in program.ops:
        is_affected = op not in unchanged or not affected.isdisjoint(op.ins)
        affected.update(op.outs if is_affected else ())
        ops += Block([], [op], []).rewritten(limit).ops if is_affected else [op]
    return Block(program.ins, ops, program.outs)


def is_the_remedy(origin: Event) -> bool:
    """Whether the trial does what the remedy says. Within a solver or a factorisation it cannot."""
    site = origin.op.site
    is_routine = site.is_in_scipy_or_linalg() and "norm" not in "".join(site.routines())
    return is_mended_by_guard(origin) and not is_routine


def is_affordable(program: Block, changed: Block) -> bool:
    """The outermost block is stepped through, so only its changed loops and conds are compiled."""
    unchanged = set(program.ops)
    return sum(op.size for op in changed.ops if op.blocks and op not in unchanged) <= MOST_OPERATIONS


def _with_guard(op: Op) -> list[Op]:
    operand, guard = _GUARDS[op.name]
    x, ins = op.ins[operand], list(op.ins)
    ins[operand] = Var(x.shape, x.dtype)
    return [_mend(op, guard, x, ins[operand]), dataclasses.replace(op, ins=ins)]


def _with_finite_results(op: Op) -> list[Op]:
    raw = {out: Var(out.shape, out.dtype) for out in op.outs if is_float(out.dtype)}
    inner = dataclasses.replace(op, outs=[raw.get(out, out) for out in op.outs])
    return [inner, *(_mend(op, None, x, out) for out, x in raw.items())]


def _mend(op: Op, guard: _Guard | None, x: Var, out: Var) -> Op:
    return Op(name="mend", function=_compiled(guard), ins=[x], outs=[out], site=op.site, axes=op.axes)


@functools.cache
def _compiled(guard: _Guard | None) -> Callable[[jax.Array], list[jax.Array]]:
    def function(x: jax.Array) -> list[jax.Array]:
        if guard is None:
            return [jnp.where(jnp.isfinite(x), x, 1)]
        return [jnp.where(jnp.isfinite(x), guard(x, jnp.finfo(x.dtype)).astype(x.dtype), x)]

    return jax.jit(function, inline=True)


def try_precision(program: Block, ins: Arrays, faulty: Arrays) -> dict[str, bool]:
    """Whether more precision removes the fault. `faulty` marks the output elements that must be mended."""

    def cures(run: Callable[..., Values], compiled: bool) -> bool:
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
        with in_float64():
            wide = cures(lambda xs: stage_wide(program, xs), compiled)
    return {"float64": wide, "highest_matmul": highest}
