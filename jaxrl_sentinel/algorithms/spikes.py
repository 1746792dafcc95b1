"""Clips spikes in a batch, before they reach a normaliser, a value function or a replay buffer."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.rl.spikes import Range, usual_range

_OBSERVATION, _OBSERVATION_AMONG_ZEROS = 500.0, 5000.0
# Clipping an honest reward changes the task, so the limits are higher. A sparse reward is among zeros, and a
# prize usually ends its episode.
_REWARD, _SPARSE_OR_FINAL_REWARD = 5000.0, 1e6


class Spike(NamedTuple):
    """The largest in a batch, for the warning."""

    entries: Int[Array, ""]
    """How many entries had one."""
    entry: Int[Array, ""]
    value: Float[Array, ""]
    usual: Range


def clipped(batch: Batch) -> tuple[Batch, dict[str, Any]]:
    """The batch, and signs that say what was clipped. A batch with no spike stays as it is, bit for bit."""
    counted = batch.valid & ~(batch.terminated & (jnp.abs(batch.reward) < _SPARSE_OR_FINAL_REWARD))
    limits, spike = _limits(batch.reward, counted, _REWARD, _SPARSE_OR_FINAL_REWARD)
    batch = batch._replace(reward=jnp.where(counted, jnp.clip(batch.reward, *limits), batch.reward))
    if batch.obs.dtype == jnp.uint8:
        return batch, {"reward_spike": spike}
    limits, in_obs = _limits(batch.obs, batch.valid, _OBSERVATION, _OBSERVATION_AMONG_ZEROS)
    obs, tail = (jnp.clip(x, *limits) for x in (batch.obs, batch.next_obs_tail))
    return batch._replace(obs=obs, next_obs_tail=tail), {"reward_spike": spike, "observation_spike": in_obs}


def _limits(x: Array, valid: Array, least: float, least_among_zeros: float) -> tuple[list[Array], Spike]:
    table = lax.stop_gradient(x).reshape(valid.size, -1)
    whole, usual = usual_range(table, valid.ravel(), least, least_among_zeros, AXIS)
    above, below = whole.high - usual.high, usual.low - whole.low
    spiked, entry = (above > 0) | (below > 0), jnp.maximum(above, below).argmax()
    value = jnp.where(above > below, whole.high, whole.low)[entry]
    largest = jnp.finfo(x.dtype).max
    limits = [
        jnp.where(spiked, end, sign * largest) for end, sign in zip(usual.widened(), (-1, 1), strict=True)
    ]
    spike = Spike(spiked.sum(), entry, value, Range(usual.low[entry], usual.high[entry]))
    return [limit.reshape(x.shape[2:]) for limit in limits], spike
