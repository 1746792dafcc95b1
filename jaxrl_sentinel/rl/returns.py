"""Advantages and value targets, from a batch's rewards."""

import math

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxrl_sentinel.aliases import PyTree


def gae(
    rewards: Float[Array, "T *B"],
    values: Float[Array, "T *B"],
    next_values: Float[Array, "T *B"],
    terminated: Bool[Array, "T *B"],
    truncated: Bool[Array, "T *B"],
    discount: float,
    lambda_: float,
) -> Float[Array, "T *B"]:
    """Generalised advantage estimation (Schulman et al., 2016). Add `values` to get the λ-returns.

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


def vtrace(
    rewards: Float[Array, "T *B"],
    values: Float[Array, "T *B"],
    next_values: Float[Array, "T *B"],
    terminated: Bool[Array, "T *B"],
    truncated: Bool[Array, "T *B"],
    log_ratios: Float[Array, "T *B"],
    discount: float,
    lambda_: float = 1.0,
    max_rho: float = 1.0,
) -> tuple[Float[Array, "T *B"], Float[Array, "T *B"]]:
    """V-trace (Espeholt et al., 2018): the value targets, and the advantages for the policy gradient.

    `log_ratios` compare the learner's policy with the one that acted. They are clipped before `exp`, which
    could overflow: at `max_rho` for the errors, and at 1 for the traces. Episodes end as in `gae`.
    """
    chex.assert_equal_shape([rewards, values, next_values, terminated, truncated, log_ratios])
    rhos = jnp.exp(jnp.minimum(log_ratios, math.log(max_rho)))
    traces = jnp.exp(jnp.minimum(log_ratios, 0))
    errors = rewards + discount * jnp.where(terminated, 0, next_values) - values

    def accumulate(later: Array, step: tuple[Array, ...]) -> tuple[Array, PyTree]:
        error, rho, trace, ended = step
        carried = discount * lambda_ * jnp.where(ended, 0, later)
        correction = rho * error + trace * carried
        return correction, (correction, rho * (error + carried))

    steps = (errors, rhos, traces, terminated | truncated)
    _, (corrections, advantages) = lax.scan(accumulate, jnp.zeros_like(errors[0]), steps, reverse=True)
    return values + corrections, advantages
