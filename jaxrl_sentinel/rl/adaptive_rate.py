"""A learning rate that keeps the KL divergence of each update near a target, as in RSL-RL and Brax."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

_FACTOR = 1.5


class AdaptiveRate(NamedTuple):
    learning_rate: Float[Array, ""]


def scale_by_kl(
    start: float, target: float, bounds: tuple[float, float], axis_name: str
) -> optax.GradientTransformationExtraArgs:
    """Follows an optimiser whose own rate is 1. `update` needs `metrics`, with this device's "kl_mean"."""

    def update(
        updates: Any, state: Any, params: Any = None, *, metrics: Mapping[str, Array], **_: Any
    ) -> tuple[Any, AdaptiveRate]:
        kl, rate = lax.pmean(metrics["kl_mean"], axis_name), state.learning_rate
        lower, higher = jnp.maximum(rate / _FACTOR, bounds[0]), jnp.minimum(rate * _FACTOR, bounds[1])
        rate = jnp.where(kl > 2 * target, lower, jnp.where(kl < target / 2, higher, rate))
        return optax.tree.scale(rate, updates), AdaptiveRate(rate)

    return optax.GradientTransformationExtraArgs(lambda params: AdaptiveRate(jnp.float32(start)), update)
