"""Fits the terminal value to λ-returns, as short-horizon actor-critic does."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.algorithms.apg.config import Config
from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.algorithms.shared.descent import Point, descend, shuffled_epochs
from jaxrl_sentinel.algorithms.state import Diagnostics
from jaxrl_sentinel.rl.gae import gae
from jaxrl_sentinel.rl.spikes import tempered

_LAMBDA, _MINIBATCHES = 0.95, 4


def fit(
    config: Config,
    value: Callable[[Any, Array], Array],
    optimizer: optax.GradientTransformation,
    start: Point,
    target: Any,
    batch: Batch,
    keys: PRNGKeyArray,
) -> tuple[Point, Diagnostics]:
    """`value(params, obs)` is what is fitted. The λ-returns bootstrap from the `target` parameters."""
    values, next_values = value(target, batch.obs), value(target, batch.next_obs)
    rewards, cut = batch.reward * config.reward_scaling, batch.truncated | ~batch.valid
    errors = gae(rewards, values, next_values, batch.terminated, cut, config.discounting, _LAMBDA)
    targets = values + tempered(errors, batch.valid, AXIS)
    samples = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (batch.obs, targets, batch.valid))

    def loss(params: Any, minibatch: tuple[Array, Array, Array]) -> tuple[Array, dict[str, Array]]:
        obs, target, valid = minibatch
        return 0.5 * jnp.square(jnp.where(valid, value(params, obs) - target, 0)).mean(), {}

    indices = shuffled_epochs(keys, len(values), math.gcd(len(values), _MINIBATCHES), config.critic_epochs)
    return descend(loss, optimizer, config.max_grad_norm, start, samples, indices)
