"""Turns trajectories from the host into experience."""

from collections import OrderedDict

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrl_sentinel.algorithms.rollout import Batch, Experience
from jaxrl_sentinel.algorithms.state import AXIS, Tally
from jaxrl_sentinel.envs.host.trajectories import Trajectories
from jaxrl_sentinel.sentinel.audit.fingerprint import nonfinite_sum


def as_experience(given: Trajectories) -> Experience:
    broken = ~(jnp.isfinite(given.reward) & jnp.isfinite(given.obs_nonfinite))
    ended = given.terminated | given.truncated | broken
    ends = given.terminated, given.truncated
    obs, last = given.obs[:-1], given.obs[-1:]
    batch = Batch(obs, given.sample, given.log_prob, given.reward, last, *ends, given.usable, given.carry)
    tally = Tally(
        ended=ended.sum(dtype=jnp.uint32),
        quarantined=broken.sum(dtype=jnp.uint32),
        finished=(given.length > 0).sum(dtype=jnp.uint32),
        total_reward=given.score.sum(),
        total_length=given.length.sum(dtype=jnp.float32),
    )
    return Experience(
        batch,
        broken,
        lax.psum(tally, AXIS),
        nonfinite_sum(OrderedDict(obs=given.obs_nonfinite, reward=given.reward)),
    )


def lag(given: Trajectories) -> dict[str, Float[Array, ""]]:
    """Over the steps that are learned from."""
    lags = jnp.float32(jnp.where(given.usable, given.lag, 0))
    total, count = lax.psum(jnp.stack([lags.sum(), given.usable.sum(dtype=jnp.float32)]), AXIS)
    return {
        "policy_lag": total / jnp.maximum(count, 1),
        "policy_lag_max": lax.pmax(lags.max(), AXIS),
        "usable_share": count / (lags.size * lax.axis_size(AXIS)),
    }
