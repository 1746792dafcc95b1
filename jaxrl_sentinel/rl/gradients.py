"""What sets the size of a step: gradient clipping that cannot overflow, and an adaptive learning rate."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

from jaxrl_sentinel.aliases import PyTree


def clip_by_global_norm(gradients: PyTree, limit: Array | float) -> tuple[PyTree, Float[Array, ""]]:
    """The clipped gradients and their norm before clipping.

    Optax's version squares the entries first, so a finite 1e20 makes the norm infinite and every gradient
    zero. Here large gradients are scaled down, by an exact power of two, before they are squared.
    """
    leaves = jax.tree.leaves(gradients)
    limit = jnp.minimum(limit, jnp.finfo(leaves[0].dtype).max)  # so that inf is no limit
    peak = jnp.stack([jnp.abs(leaf).max(initial=0) for leaf in leaves]).max()
    large = 2.0 ** (jnp.finfo(peak.dtype).maxexp * 5 // 16)  # 2**40 in float32
    scale = jnp.where(peak > large, large**-2, jnp.ones_like(peak))
    size = jnp.sqrt(sum(jnp.square(leaf * scale).sum() for leaf in leaves))
    factor = jnp.minimum(
        1 / scale, limit / jnp.maximum(size, jnp.finfo(size.dtype).tiny * jnp.maximum(limit, 1))
    )
    return jax.tree.map(lambda leaf: leaf * scale * factor, gradients), size / scale


_FACTOR = 1.5


class AdaptiveRate(NamedTuple):
    learning_rate: Float[Array, ""]


def scale_by_kl(
    start: float, target: float, bounds: tuple[float, float], axis_name: str
) -> optax.GradientTransformationExtraArgs:
    """A learning rate that keeps the KL divergence of each update near a target, as in RSL-RL and Brax.

    It follows an optimiser whose own rate is 1. `update` needs `metrics`, with this device's "kl_mean".
    """

    def update(
        updates: PyTree,
        state: AdaptiveRate,
        params: PyTree = None,
        *,
        metrics: Mapping[str, Array],
        **_: object,
    ) -> tuple[PyTree, AdaptiveRate]:
        kl, rate = lax.pmean(metrics["kl_mean"], axis_name), state.learning_rate
        lower, higher = jnp.maximum(rate / _FACTOR, bounds[0]), jnp.minimum(rate * _FACTOR, bounds[1])
        rate = jnp.where(kl > 2 * target, lower, jnp.where(kl < target / 2, higher, rate))
        return optax.tree.scale(rate, updates), AdaptiveRate(rate)

    return optax.GradientTransformationExtraArgs(lambda params: AdaptiveRate(jnp.float32(start)), update)
