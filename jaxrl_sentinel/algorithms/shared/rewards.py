"""Reward normalisation: rewards over the running spread of the discounted return, as in Stable-Baselines3."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.rl.statistics import Normalizer


class Returns(NamedTuple):
    """The discounted sum of each episode's rewards so far."""

    in_batch: Float[Array, "*B T"]
    carried: Float[Array, "*B"]
    """Into the next batch."""

    @classmethod
    def zero(cls, length: int) -> Self:
        return cls(jnp.zeros(length, jnp.float32), jnp.float32(0))

    def after(self, batch: Batch, discount: float) -> "Returns":
        def advance(so_far: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            reward, ended = step
            total = discount * so_far + reward.astype(so_far.dtype)
            return jnp.where(ended | ~jnp.isfinite(total), 0, total), total

        carried, totals = lax.scan(advance, self.carried, (batch.reward, batch.ended))
        return Returns(totals.T, carried)


def normalized(rewards: Array, returns: Normalizer) -> Array:
    """Unlike Stable-Baselines3, it clips nothing. Rewards that have never varied stay as they are."""
    return rewards / jnp.where(returns.variance > 0, jnp.sqrt(returns.variance), 1)
