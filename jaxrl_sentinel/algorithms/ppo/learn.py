"""PPO's update on one batch, wherever the batch came from."""

from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.algorithms.agent import Agent
from jaxrl_sentinel.algorithms.descent import Evidence, descend, shuffled_epochs
from jaxrl_sentinel.algorithms.ppo.config import Config
from jaxrl_sentinel.algorithms.ppo.loss import Samples, loss
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.algorithms.state import AXIS
from jaxrl_sentinel.rl.gae import gae
from jaxrl_sentinel.rl.statistics import Normalizer, moments
from jaxrl_sentinel.sentinel.fingerprint import fingerprint, residue


class Learner(NamedTuple):
    params: Any
    opt_state: optax.OptState
    normalizer: Normalizer


def learn(
    config: Config,
    agent: Agent,
    optimizer: optax.GradientTransformation,
    learner: Learner,
    batch: Batch,
    keys: PRNGKeyArray,
) -> tuple[Learner, Evidence]:
    """`batch` is this device's `[T, B]` share, and `keys` is `[B]`."""
    normalizer = agent.observe(learner.normalizer, batch.obs, batch.valid)
    samples = _samples(config, agent, learner.params, normalizer, batch)

    def objective(params: Any, minibatch: Samples) -> tuple[Array, dict[str, Array]]:
        return loss(config, *agent.apply(params, normalizer, minibatch.obs), minibatch)

    indices = shuffled_epochs(keys, len(batch.obs), config.num_minibatches, config.num_updates_per_batch)
    start = (learner.params, learner.opt_state)
    (params, opt_state), evidence = descend(
        objective, optimizer, config.max_grad_norm, start, samples, indices
    )
    prepared = OrderedDict(batch=batch, normalizer=normalizer, advantages=samples.advantage)
    return Learner(params, opt_state, normalizer), Evidence(
        metrics=evidence.metrics,
        stages=residue(prepared) | evidence.stages,
        trail=OrderedDict(normaliser=fingerprint(normalizer)) | evidence.trail,
    )


def _samples(config: Config, agent: Agent, params: Any, normalizer: Normalizer, batch: Batch) -> Samples:
    _, values = agent.apply(params, normalizer, batch.obs)
    _, next_values = agent.apply(params, normalizer, batch.next_obs)
    rewards = batch.reward * config.reward_scaling
    cut = batch.truncated | ~batch.valid
    advantages = gae(
        rewards, values, next_values, batch.terminated, cut, config.discounting, config.gae_lambda
    )
    spread = moments(advantages, batch.valid, AXIS)
    total = batch.valid.size * lax.axis_size(AXIS)
    samples = Samples(
        obs=batch.obs,
        sample=batch.sample,
        log_prob=batch.log_prob,
        advantage=(advantages - spread.mean) / (jnp.sqrt(spread.variance) + 1e-8),
        value_target=advantages + values,
        weight=batch.valid * (total / jnp.maximum(spread.size, 1)),
    )
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), samples)
