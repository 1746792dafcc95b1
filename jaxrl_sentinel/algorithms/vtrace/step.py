"""V-trace's update: one step of the optimiser for each batch."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_sentinel.algorithms.descent import Evidence, Point, average, descend_once
from jaxrl_sentinel.algorithms.model_free import ModelFree
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.algorithms.vtrace.config import Config
from jaxrl_sentinel.rl.distributions import Distribution
from jaxrl_sentinel.rl.statistics import Normalizer
from jaxrl_sentinel.rl.vtrace import vtrace
from jaxrl_sentinel.sentinel.probe import probe


class VTrace(ModelFree):
    config: Config

    def improve(
        self, start: Point, normalizer: Normalizer, batch: Batch, keys: PRNGKeyArray
    ) -> tuple[Point, Evidence]:
        def objective(params: Any, batch: Batch) -> tuple[Array, dict[str, Array]]:
            return loss(self.config, *self.appraise(params, normalizer, batch), batch)

        end, evidence = descend_once(objective, self.optimizer, self.config.max_grad_norm, start, batch)
        return end, evidence._replace(metrics=average(evidence.metrics))


def loss(
    config: Config,
    distribution: Distribution,
    values: Float[Array, "T B"],
    next_values: Float[Array, "T B"],
    batch: Batch,
) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
    """Averaged over the devices, this is the sum over the batch, for which IMPALA's constants were chosen."""

    def mean(x: Array) -> Array:
        return jnp.where(batch.valid, x, 0).mean()

    log_prob = distribution.log_prob(batch.sample)
    log_ratios = log_prob - batch.log_prob
    rewards, cut = batch.reward * config.reward_scaling, batch.truncated | ~batch.valid
    steps = lax.stop_gradient((rewards, values, next_values, batch.terminated, cut, log_ratios))
    targets, advantages = vtrace(*steps, config.discounting, config.vtrace_lambda, config.max_rho)
    policy_loss = -mean(advantages * log_prob)
    v_loss = config.vf_coefficient * mean(0.5 * jnp.square(values - targets))
    entropy = mean(distribution.entropy())
    entropy_loss = -config.entropy_cost * entropy
    total = policy_loss + v_loss + entropy_loss
    return probe(total * config.steps_per_update, "loss"), {
        "total_loss": total,
        "policy_loss": policy_loss,
        "v_loss": v_loss,
        "entropy_loss": entropy_loss,
        "entropy": entropy,
        "kl_mean": mean(-log_ratios),
    }
