"""A sum that XLA compiles along with its terms. It would hand an ordinary one to a library.

It is a primitive, so that everything but the compiler, the sentinel included, sees a plain sum.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_primitive = Primitive("fused_sum")


def fused_sum(terms: jax.Array) -> jax.Array:
    """`terms.sum(0)`."""
    return _primitive.bind(terms)


def _plain(terms: jax.Array) -> jax.Array:
    return lax.reduce_sum(terms, [0])


def _disguised(terms: jax.Array) -> jax.Array:
    return lax.reduce(terms, jnp.zeros((), terms.dtype), lambda total, term: total - (-term), [0])


def _shape(terms: Any) -> Any:
    return jax.make_jaxpr(_plain)(terms).out_avals[0]


def _transposed(cotangent: jax.Array, terms: Any) -> list[jax.Array]:
    return [lax.broadcast(cotangent, terms.aval.shape[:1])]


def _batched(operands: list[jax.Array], axes: list[int]) -> tuple[jax.Array, int]:
    return fused_sum(jnp.moveaxis(operands[0], axes[0], 1)), 0


_primitive.def_impl(_plain)
_primitive.def_abstract_eval(_shape)
ad.deflinear2(_primitive, _transposed)
batching.primitive_batchers[_primitive] = _batched
mlir.register_lowering(_primitive, mlir.lower_fun(_disguised, multiple_results=False))
