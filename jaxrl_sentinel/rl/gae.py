"""Generalised advantage estimation (Schulman et al., 2016)."""

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float


def gae(
    rewards: Float[Array, "T *B"],
    values: Float[Array, "T *B"],
    next_values: Float[Array, "T *B"],
    terminated: Bool[Array, "T *B"],
    truncated: Bool[Array, "T *B"],
    discount: float,
    lambda_: float,
) -> Float[Array, "T *B"]:
    """The advantages. Add `values` to get the λ-returns.

    `next_values` are those of the observations that each step led to, before any reset. An episode that
    terminated is worth nothing more; one that a time limit truncated is worth its final observation.
    """
    chex.assert_equal_shape([rewards, values, next_values, terminated, truncated])
    errors = rewards + discount * jnp.where(terminated, 0, next_values) - values

    def accumulate(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        error, ended = step
        advantage = error + discount * lambda_ * jnp.where(ended, 0, later)
        return advantage, advantage

    return lax.scan(accumulate, jnp.zeros_like(errors[0]), (errors, terminated | truncated), reverse=True)[1]
