"""Turns trajectories from the host into experience, and quarantines what went non-finite."""

from collections import OrderedDict

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrl_sentinel.algorithms.rollout import Batch, Experience, in_broken_episode
from jaxrl_sentinel.algorithms.state import AXIS, Tally
from jaxrl_sentinel.envs.host.trajectories import Trajectories
from jaxrl_sentinel.envs.rows import keep_rows
from jaxrl_sentinel.sentinel.audit.fingerprint import nonfinite_sum


def quarantine(given: Trajectories) -> Experience:
    broken = ~(jnp.isfinite(given.reward) & jnp.isfinite(given.obs_nonfinite))
    ended = given.terminated | given.truncated | broken
    valid = given.usable & ~in_broken_episode(broken, ended)
    # The step after an episode's end keeps its observation, which is what a time limit bootstraps from.
    obs = keep_rows(jnp.pad(valid, ((0, 1), (0, 0))) | jnp.pad(valid, ((1, 0), (0, 0))), given.obs)
    sample, log_prob, reward, carry = keep_rows(
        valid, (given.sample, given.log_prob, given.reward, given.carry)
    )
    batch = Batch(
        obs[:-1], sample, log_prob, reward, obs[-1:], given.terminated, given.truncated, valid, carry
    )
    tally = Tally(
        ended=ended.sum(dtype=jnp.uint32),
        quarantined=broken.sum(dtype=jnp.uint32),
        finished=(given.length > 0).sum(dtype=jnp.uint32),
        total_reward=given.score.sum(),
        total_length=given.length.sum(dtype=jnp.float32),
    )
    return Experience(
        batch,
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
