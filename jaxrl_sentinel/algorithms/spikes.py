"""Clips spikes in a batch, before they reach a normaliser, a value function or a replay buffer."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.rl.spikes import Distances, Range, usual_range

_OBSERVATION = Distances(if_rare=500, if_uncommon=5000, among_zeros=5000)
_REWARD = Distances(if_rare=5000, if_uncommon=5000, among_zeros=1e6)
"""Higher, since to clip an honest reward changes the task."""


class Spike(NamedTuple):
    """The largest in a batch, for the warning."""

    entries: Int[Array, ""]
    """How many entries had one."""
    entry: Int[Array, ""]
    value: Float[Array, ""]
    usual: Range


def clipped(batch: Batch) -> tuple[Batch, dict[str, Any]]:
    """The batch, and signs that say what was clipped. A batch with no spike stays as it is, bit for bit."""
    limits, spike = _limits(batch.reward, batch.valid, _REWARD)
    batch = batch._replace(reward=jnp.clip(batch.reward, *limits))
    if batch.obs.dtype == jnp.uint8:
        return batch, {"reward_spike": spike}
    limits, in_obs = _limits(batch.obs, batch.valid, _OBSERVATION)
    obs, tail = (jnp.clip(x, *limits) for x in (batch.obs, batch.next_obs_tail))
    return batch._replace(obs=obs, next_obs_tail=tail), {"reward_spike": spike, "observation_spike": in_obs}


def _limits(x: Array, valid: Array, least: Distances) -> tuple[list[Array], Spike]:
    table = lax.stop_gradient(x).reshape(valid.size, -1)
    whole, usual = usual_range(table, valid.ravel(), least, AXIS)
    above, below = whole.high - usual.high, usual.low - whole.low
    spiked, entry = (above > 0) | (below > 0), jnp.maximum(above, below).argmax()
    value = jnp.where(above > below, whole.high, whole.low)[entry]
    largest = jnp.finfo(x.dtype).max
    limits = [
        jnp.where(spiked, end, sign * largest) for end, sign in zip(usual.widened(), (-1, 1), strict=True)
    ]
    spike = Spike(spiked.sum(), entry, value, Range(usual.low[entry], usual.high[entry]))
    return [limit.reshape(x.shape[2:]) for limit in limits], spike
