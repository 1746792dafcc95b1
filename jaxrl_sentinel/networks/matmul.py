"""A dense layer's product, with a derivative that is quicker on a CPU.

The weights' gradient is `x.T @ g`. XLA leaves a product with a transposed left side to a library that takes
twice as long, so the derivative here transposes `x` first. For a narrow layer, such as a head, it is
`(g.T @ x).T`, which transposes less and has rows long enough for SIMD.
"""

from typing import Any

import jax
from jax import lax
from jaxtyping import Array, Float

_NARROW = 4


def dot_general(x: Array, weights: Array, *axes: Any, **options: Any) -> Array:
    """For `flax.linen.Dense`."""
    if jax.default_backend() == "cpu" and x.ndim == 2:
        return _matmul(x, weights)
    return lax.dot_general(x, weights, *axes, **options)


@jax.custom_jvp
def _matmul(x: Float[Array, "N in"], weights: Float[Array, "in out"]) -> Float[Array, "N out"]:
    return x @ weights


def _from_weights(tangent: Array, _: Array, x: Array, weights: Array) -> Array:
    fence, (inputs, outputs) = lax.optimization_barrier, weights.shape
    if outputs * _NARROW <= inputs:
        return fence(lax.dot_general(fence(tangent.T), x, (([1], [1]), ([], [])))).T
    return lax.dot_general(fence(x.T), tangent, (([0], [0]), ([], [])))


_matmul.defjvps(lambda tangent, _, x, weights: tangent @ weights, _from_weights)
