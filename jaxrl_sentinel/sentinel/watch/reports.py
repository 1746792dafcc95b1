"""A primitive that checks a call on the device, and sends it to the host only if it went wrong.

`vmap` would turn a `cond` into a `select`, and run the callback for every row at every step. This primitive
only notes which operands are batched. The `cond` is built when it is lowered, for the whole batch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxrl_sentinel.leaves import is_float, is_key
from jaxrl_sentinel.sentinel.watch.calls import Caught, Levels, TracedCall

# Its operands are the call's, then any cotangents that it was given, then what it made.
report_p = Primitive("watch_report")
report_p.multiple_results = True


def check(call: TracedCall, operands: Sequence[Any], results: Sequence[Any]) -> None:
    made = [results[i] for i in call.float_results]
    if made:
        report_p.bind(*operands, *made, call=call, perturbed=(), levels=())


def batch_first(values: Sequence[Any], dims: Sequence[int | None]) -> list[Any]:
    return [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(values, dims, strict=True)]


def _report(
    *values: Any,
    call: TracedCall,
    perturbed: tuple[int, ...],
    levels: Levels,
    cond: Any,
    unused: tuple[int, ...] = (),
) -> list[Any]:
    operands = len(call.names)
    given = operands + len(call.float_results) * bool(perturbed)
    # The gradient of an operand that the rows share is their sum, so no one row can be blamed for it.
    shared = (depth for depth, mapped in enumerate(levels) if perturbed and not all(mapped[given:]))
    depth = next(shared, len(levels))

    def is_bad(*row: Any) -> jax.Array:
        before, cotangents, made = row[:operands], row[operands:given], row[given:]
        sound = (_count(jnp.isnan, before) == 0) & (_count(_is_nonfinite, cotangents) == 0)
        # Infinities that only pass through, as bounds and masks do, are no fault.
        passed = 0 if perturbed else _count(jnp.isinf, before)
        return sound & ((_count(jnp.isnan, made) > 0) | (_count(jnp.isinf, made) > passed))

    def look_closer() -> None:
        test: Callable[..., jax.Array] = is_bad
        for mapped in reversed(levels):
            test = jax.vmap(test, tuple(0 if flag else None for flag in mapped))
        bad = test(*values).any(range(depth, len(levels)))
        cond(
            bad.any(), lambda: send(jnp.unravel_index(bad.argmax(), bad.shape) if depth else ()), lambda: None
        )

    def send(row: Sequence[jax.Array]) -> None:
        picked = [jax.random.key_data(x) if is_key(x) else x for x in values]
        for index, mapped in zip(row, levels, strict=False):
            picked = [x[index] if flag else x for x, flag in zip(picked, mapped, strict=True)]
        made = picked[given:]
        jax.debug.callback(
            receive, row, picked[:given], _count(jnp.isnan, made), [jnp.isinf(x).sum() for x in made]
        )

    def receive(*sent: Any) -> None:
        row, arrays, nans, infinities = jax.tree.map(np.array, sent)
        caught = Caught(
            call=call,
            operands=arrays[:operands],
            cotangents=arrays[operands:],
            perturbed=perturbed,
            row=tuple(map(int, row)),
            levels=tuple(mapped[:operands] for mapped in levels[depth:]),
            is_nan=bool(nans),
            infinities=tuple(map(int, infinities)),
            unused=unused,
        )
        call.receive(caught)

    cond(
        functools.reduce(jnp.logical_or, [_is_nonfinite(x).any() for x in values[given:]]),
        look_closer,
        lambda: None,
    )
    return []


def _is_nonfinite(x: Any) -> jax.Array:
    return ~jnp.isfinite(x)


def _count(test: Callable[[Any], jax.Array], values: Sequence[Any]) -> jax.Array:
    return sum((test(x).sum() for x in values if is_float(jnp.result_type(x))), jnp.int32(0))


def _batch(values: Sequence[Any], dims: Sequence[int | None], *, levels: Levels, **params: Any) -> Any:
    mapped = tuple(dim is not None for dim in dims)
    return report_p.bind(*batch_first(values, dims), levels=(mapped, *levels), **params), []


def _python_cond(condition: Any, if_true: Callable[[], None], _: Callable[[], None]) -> None:
    if condition:
        if_true()


@functools.cache
def _effects() -> Any:
    """Those of a debug callback, which JAX allows in loops, in `remat` and in custom derivatives."""
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


report_p.def_impl(functools.partial(_report, cond=_python_cond))
report_p.def_effectful_abstract_eval(lambda *_, **__: ([], _effects()))
mlir.register_lowering(
    report_p, mlir.lower_fun(functools.partial(_report, cond=lax.cond), multiple_results=True)
)
batching.primitive_batchers[report_p] = _batch
ad.primitive_jvps[report_p] = lambda primals, _, **params: (report_p.bind(*primals, **params), [])
