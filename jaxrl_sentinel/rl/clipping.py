"""Gradient clipping that cannot overflow."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def clip_by_global_norm(gradients: Any, limit: Any) -> tuple[Any, Float[Array, ""]]:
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
