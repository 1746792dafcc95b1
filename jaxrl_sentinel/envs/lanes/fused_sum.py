"""A sum that XLA compiles along with its terms. It would hand an ordinary one to a library.

The gradient of a broadcast is a sum too. Both are primitives, so that everything but the compiler, the
sentinel included, sees a plain sum and a plain broadcast.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import AbstractValue
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_Operation = Callable[..., jax.Array]

WRITTEN_OUT = 8
"""A sum of up to this many terms becomes additions, which also fuse with what follows them."""


def fused_sum(terms: jax.Array) -> jax.Array:
    """`terms.sum(0)`."""
    return _sum.bind(terms)


def broadcast(x: jax.Array, shape: Sequence[int], axes: Sequence[int]) -> jax.Array:
    """`lax.broadcast_in_dim`, onto new axes only. Its gradient is a `fused_sum`."""
    return _broadcast.bind(x, shape=tuple(shape), axes=tuple(axes))


def _linear(
    name: str,
    plain: _Operation,
    compiled: _Operation,
    transposed: Callable[..., list[jax.Array]],
    batched: Callable[..., tuple[jax.Array, int]],
) -> Primitive:
    def shape(x: AbstractValue, **params: Sequence[int]) -> AbstractValue:
        return jax.make_jaxpr(lambda x: plain(x, **params))(x).out_avals[0]

    primitive = Primitive(name)
    primitive.def_impl(plain)
    primitive.def_abstract_eval(shape)
    ad.deflinear2(primitive, transposed)
    batching.primitive_batchers[primitive] = batched
    mlir.register_lowering(primitive, mlir.lower_fun(compiled, multiple_results=False))
    return primitive


def _plain_sum(terms: jax.Array) -> jax.Array:
    return lax.reduce_sum(terms, [0])


def _disguised_sum(terms: jax.Array) -> jax.Array:
    if len(terms) <= WRITTEN_OUT:
        return functools.reduce(lax.add, terms)
    return lax.reduce(terms, jnp.zeros((), terms.dtype), lambda total, term: total - (-term), [0])


def _transposed_sum(cotangent: jax.Array, terms: ad.UndefinedPrimal) -> list[jax.Array]:
    return [lax.broadcast(cotangent, terms.aval.shape[:1])]


def _batched_sum(operands: list[jax.Array], mapped: list[int]) -> tuple[jax.Array, int]:
    return fused_sum(jnp.moveaxis(operands[0], mapped[0], 1)), 0


def _plain_broadcast(x: jax.Array, shape: Sequence[int], axes: Sequence[int]) -> jax.Array:
    return lax.broadcast_in_dim(x, shape, axes)


def _transposed_broadcast(
    cotangent: jax.Array, _: object, shape: Sequence[int], axes: Sequence[int]
) -> list[jax.Array]:
    added = [axis for axis in range(len(shape)) if axis not in axes]
    total = lax.transpose(cotangent, [*added, *axes])
    for _ in added:
        total = fused_sum(total)
    return [total]


def _batched_broadcast(
    operands: list[jax.Array], mapped: list[int], **params: Sequence[int]
) -> tuple[jax.Array, int]:
    return jax.vmap(lambda x: _plain_broadcast(x, **params), mapped[0])(operands[0]), 0


_sum = _linear("fused_sum", _plain_sum, _disguised_sum, _transposed_sum, _batched_sum)
_broadcast = _linear(
    "broadcast", _plain_broadcast, _plain_broadcast, _transposed_broadcast, _batched_broadcast
)
