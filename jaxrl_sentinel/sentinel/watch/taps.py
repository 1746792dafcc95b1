"""The primitives around a watched call.

One checks the call on the device, and sends it to the host only if it went wrong. Two more are identities
before and after the call, through which the backward pass reports on it.

The report needs the call's operands, the cotangents that came in, and the gradients that went out. So beside
the operands, `enter` passes on a zero for each result, a link. `leave` adds each link's tangent to that of
its result. The transpose of that sum takes the result's cotangent back along the link to `enter`.

A `custom_vjp` would be simpler, but it rules out forward mode.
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

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.jaxprs import Value
from jaxrl_sentinel.leaves import is_float, is_key
from jaxrl_sentinel.sentinel.replay.staging import Values
from jaxrl_sentinel.sentinel.watch.calls import Caught, Levels, TracedCall

_Dims = Sequence[int | None]
_Tangents = Sequence[Any]  # each is an array, or one of JAX's symbols for zero and for unknown

# `vmap` would turn a `cond` into a `select`, and run the callback for every row at every step. This primitive
# only notes which operands are batched. The `cond` is built when it is lowered, for the whole batch.
# Its operands are the call's, then any cotangents that it was given, then what it made.
report_p = Primitive("watch_report")
report_p.multiple_results = True


def check(call: TracedCall, operands: Sequence[jax.Array], results: Sequence[jax.Array]) -> None:
    made = [results[i] for i in call.float_results]
    if made:
        report_p.bind(*operands, *made, call=call, perturbed=(), levels=())


def batch_first(values: Sequence[jax.Array], dims: _Dims) -> list[jax.Array]:
    return [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(values, dims, strict=True)]


def _report(
    *values: jax.Array,
    call: TracedCall,
    perturbed: tuple[int, ...],
    levels: Levels,
    cond: Callable[..., None],
    unused: tuple[int, ...] = (),
) -> list[jax.Array]:
    operands = len(call.names)
    arguments = operands - len(call.labels)
    given = operands + len(call.float_results) * bool(perturbed)
    # The gradient of an operand that the rows share is their sum, so no one row can be blamed for it.
    shared = (depth for depth, mapped in enumerate(levels) if perturbed and not all(mapped[given:]))
    depth = next(shared, len(levels))

    def is_bad(*row: jax.Array) -> jax.Array:
        before, cotangents, made = row[:arguments], row[operands:given], row[given:]
        sound = (_count(jnp.isnan, before) == 0) & (_count(_is_nonfinite, cotangents) == 0)
        # Infinities that only pass through, as bounds and masks do, are no fault.
        passed = 0 if perturbed else _count(jnp.isinf, before)
        return sound & ((_count(jnp.isnan, made) > 0) | (_count(jnp.isinf, made) > passed))

    def look_closer() -> None:
        test: Callable[..., jax.Array] = is_bad
        for mapped in reversed(levels):
            test = jax.vmap(test, tuple(0 if flag else None for flag in mapped))
        bad = test(*values).any(range(depth, len(levels)))
        cond(bad.any(), lambda: send(bad), lambda: None)

    def in_every_row(i: int, shape: tuple[int, ...]) -> jax.Array:
        sizes = iter(values[i].shape)
        label = values[i].reshape([next(sizes) if mapped[i] else 1 for mapped in levels])
        return jnp.broadcast_to(label[(..., *[0] * (len(levels) - depth))], shape)

    def send(bad: jax.Array) -> None:
        row = jnp.unravel_index(bad.argmax(), bad.shape) if depth else ()
        labels = [in_every_row(i, bad.shape) for i in range(arguments, operands)]
        picked = [jax.random.key_data(x) if is_key(x) else x for x in values]
        for index, mapped in zip(row, levels, strict=False):
            picked = [x[index] if flag else x for x, flag in zip(picked, mapped, strict=True)]
        made = picked[given:]
        counts = _count(jnp.isnan, made), [jnp.isinf(x).sum() for x in made]
        jax.debug.callback(receive, row, picked[:given], *counts, bad, labels)

    def receive(*sent: PyTree) -> None:
        row, arrays, nans, infinities, failing, labels = jax.tree.map(np.array, sent)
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
            failing=failing,
            labels=labels,
        )
        call.receive(caught)

    cond(
        functools.reduce(jnp.logical_or, [_is_nonfinite(x).any() for x in values[given:]]),
        look_closer,
        lambda: None,
    )
    return []


def _is_nonfinite(x: jax.Array) -> jax.Array:
    return ~jnp.isfinite(x)


def _count(test: Callable[[jax.Array], jax.Array], values: Sequence[jax.Array]) -> jax.Array:
    return sum((test(x).sum() for x in values if is_float(jnp.result_type(x))), jnp.int32(0))


def _batch(
    values: Sequence[jax.Array], dims: _Dims, *, levels: Levels, **params: object
) -> tuple[Values, _Dims]:
    mapped = tuple(dim is not None for dim in dims)
    return report_p.bind(*batch_first(values, dims), levels=(mapped, *levels), **params), []


def _python_cond(condition: jax.Array, if_true: Callable[[], None], _: Callable[[], None]) -> None:
    if condition:
        if_true()


@functools.cache
def _effects() -> object:
    """Those of a debug callback, which JAX allows in loops, in `remat` and in custom derivatives."""
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


report_p.def_impl(functools.partial(_report, cond=_python_cond))
report_p.def_effectful_abstract_eval(lambda *_, **__: ([], _effects()))
mlir.register_lowering(
    report_p, mlir.lower_fun(functools.partial(_report, cond=lax.cond), multiple_results=True)
)
batching.primitive_batchers[report_p] = _batch
ad.primitive_jvps[report_p] = lambda primals, _, **params: (report_p.bind(*primals, **params), [])


# On values, it takes the call's operands and the links, and returns them. On tangents, it takes the operands,
# the links and the tangents of the `perturbed` operands, and returns the last two.
enter_p = Primitive("watch_enter")
enter_p.multiple_results = True
# It takes a result and its link, and returns the result.
leave_p = Primitive("watch_leave")


def enter(call: TracedCall, operands: Sequence[jax.Array]) -> tuple[list[jax.Array], dict[int, jax.Array]]:
    """The operands again, and the link of each float result."""
    links = [ad.zeros_like_aval(call.jaxpr.outvars[i].aval) for i in call.float_results]
    passed = enter_p.bind(*operands, *links, call=call, perturbed=(), levels=())
    # The other operands keep their identity, in case something needs to know them while tracing.
    tapped = [
        new if is_float(jnp.result_type(new)) else old for old, new in zip(operands, passed, strict=False)
    ]
    return tapped, dict(zip(call.float_results, passed[len(operands) :], strict=True))


def leave(results: Sequence[jax.Array], links: dict[int, jax.Array]) -> list[jax.Array]:
    return [leave_p.bind(x, links[i]) if i in links else x for i, x in enumerate(results)]


def _passed(*values: Value, call: TracedCall, perturbed: tuple[int, ...], levels: Levels) -> list[Value]:
    return list(values[len(call.names) :] if perturbed else values)


def _enter_jvp(
    primals: Values, tangents: _Tangents, *, call: TracedCall, perturbed: tuple[int, ...], levels: Levels
) -> tuple[Values, _Tangents]:
    outs, count = enter_p.bind(*primals, call=call, perturbed=perturbed, levels=levels), len(call.names)
    varied = tuple(i for i, tangent in enumerate(tangents[:count]) if not isinstance(tangent, ad.Zero))
    if perturbed or not varied or not call.float_results:
        return outs, _passed(*tangents, call=call, perturbed=perturbed, levels=levels)
    levels = tuple((*mapped, *(mapped[i] for i in varied)) for mapped in levels)
    tapped = enter_p.bind(
        *primals, *(tangents[i] for i in varied), call=call, perturbed=varied, levels=levels
    )
    links, new = tapped[: -len(varied)], dict(zip(varied, tapped[-len(varied) :], strict=True))
    return outs, [*(new.get(i, tangents[i]) for i in range(count)), *links]


def _enter_transpose(
    cotangents: _Tangents, *values: jax.Array, call: TracedCall, perturbed: tuple[int, ...], levels: Levels
) -> _Tangents:
    if not perturbed:  # the watched function is linear, and is being transposed itself
        return [c if ad.is_undefined_primal(x) else None for c, x in zip(cotangents, values, strict=True)]
    operands = values[: len(call.names)]
    if not any(map(ad.is_undefined_primal, operands)):
        filled = map(ad.instantiate_zeros, cotangents)
        unused = tuple(k for k in range(len(call.float_results)) if isinstance(cotangents[k], ad.Zero))
        report_p.bind(*operands, *filled, call=call, perturbed=perturbed, levels=levels, unused=unused)
    pairs = zip(cotangents, values[len(operands) :], strict=True)
    return [None] * len(operands) + [c if ad.is_undefined_primal(x) else None for c, x in pairs]


def _enter_batch(
    values: Values, dims: _Dims, *, call: TracedCall, perturbed: tuple[int, ...], levels: Levels
) -> tuple[Values, _Dims]:
    """Every link gets the batch axis, since any result may have it."""
    size = next(x.shape[dim] for x, dim in zip(values, dims, strict=True) if dim is not None)
    values, mapped = batch_first(values, dims), [dim is not None for dim in dims]
    for i in range(len(call.names), len(call.names) + len(call.float_results)):
        if not mapped[i]:
            values[i], mapped[i] = jnp.broadcast_to(values[i], (size, *values[i].shape)), True
    outs = enter_p.bind(*values, call=call, perturbed=perturbed, levels=(tuple(mapped), *levels))
    return outs, [0 if flag else None for flag in mapped[len(mapped) - len(outs) :]]


def _leave_jvp(primals: Values, tangents: _Tangents) -> tuple[jax.Array, jax.Array]:
    tangent, link = tangents
    silent = isinstance(tangent, ad.Zero) or isinstance(link, ad.Zero)
    return leave_p.bind(*primals), tangent if silent else tangent + link


def _leave_batch(values: Values, dims: _Dims) -> tuple[jax.Array, int | None]:
    result, link = batch_first(values, dims)
    if dims[0] is None:
        return leave_p.bind(result, link.sum(0)), None
    return leave_p.bind(result, jnp.broadcast_to(link, result.shape)), 0


enter_p.def_impl(_passed)
enter_p.def_abstract_eval(_passed)
mlir.register_lowering(enter_p, lambda _, *values, **params: _passed(*values, **params))
ad.primitive_jvps[enter_p] = _enter_jvp
ad.primitive_transposes[enter_p] = _enter_transpose
batching.primitive_batchers[enter_p] = _enter_batch

leave_p.def_impl(lambda result, _: result)
leave_p.def_abstract_eval(lambda result, _: result)
mlir.register_lowering(leave_p, lambda _, result, link: [result])
ad.primitive_jvps[leave_p] = _leave_jvp
ad.primitive_transposes[leave_p] = lambda cotangent, result, _: [
    cotangent if ad.is_undefined_primal(result) else None,
    None,
]
batching.primitive_batchers[leave_p] = _leave_batch
