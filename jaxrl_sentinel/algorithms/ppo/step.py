"""PPO's update: advantages once, then several epochs of minibatches."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.algorithms.descent import Evidence, Point, descend, shuffled_epochs
from jaxrl_sentinel.algorithms.model_free import ModelFree
from jaxrl_sentinel.algorithms.ppo.config import Config
from jaxrl_sentinel.algorithms.ppo.loss import Samples, loss
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.algorithms.state import AXIS
from jaxrl_sentinel.rl.gae import gae
from jaxrl_sentinel.rl.statistics import Normalizer, moments
from jaxrl_sentinel.sentinel.audit.fingerprint import nonfinite_sum


class PPO(ModelFree):
    config: Config

    def improve(
        self, start: Point, normalizer: Normalizer, batch: Batch, keys: PRNGKeyArray
    ) -> tuple[Point, Evidence]:
        config, samples = self.config, self.samples(start[0], normalizer, batch)

        def objective(params: Any, minibatch: Samples) -> tuple[Array, dict[str, Array]]:
            return loss(config, *self.agent.apply(params, normalizer, minibatch.obs), minibatch)

        indices = shuffled_epochs(keys, len(batch.obs), config.num_minibatches, config.num_updates_per_batch)
        end, evidence = descend(objective, self.optimizer, config.max_grad_norm, start, samples, indices)
        stages = nonfinite_sum(OrderedDict(advantages=samples.advantage)) | evidence.stages
        return end, evidence._replace(stages=stages)

    def samples(self, params: Any, normalizer: Normalizer, batch: Batch) -> Samples:
        config, (_, values, next_values) = self.config, self.appraise(params, normalizer, batch)
        rewards, cut = batch.reward * config.reward_scaling, batch.truncated | ~batch.valid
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
