"""V-trace's update: one step of the optimiser for each batch."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_sentinel.algorithms import signs
from jaxrl_sentinel.algorithms.axis import AXIS, average, call_mapped
from jaxrl_sentinel.algorithms.config import Preset
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.algorithms.shared.descent import Point, descend_once
from jaxrl_sentinel.algorithms.shared.model_free import ModelFree
from jaxrl_sentinel.algorithms.state import Diagnostics
from jaxrl_sentinel.algorithms.vtrace import presets
from jaxrl_sentinel.algorithms.vtrace.config import Config as VTraceConfig
from jaxrl_sentinel.rl.distributions import Distribution
from jaxrl_sentinel.rl.spikes import tempered
from jaxrl_sentinel.rl.statistics import Normalizer
from jaxrl_sentinel.rl.vtrace import vtrace
from jaxrl_sentinel.sentinel.probe import probe


class VTrace(ModelFree):
    """The V-trace actor-critic of IMPALA (Espeholt et al., 2018). To change the objective, override `loss`.

    Args:
        env: a `js.Env`, or only a `js.Spec` if the environments run on the host.
        config: a `js.VTrace.Config`. By default, one with every default.
        episode_length: the time limit of an episode.

    Attributes:
        agent: its `apply(params, normalizer, obs)` gives the action distribution and the value.

    Example:
        >>> import jaxrl_sentinel as js
        >>> from jaxrl_sentinel.envs import brax
        >>> js.VTrace(brax.load("fast"), js.VTrace.Config(unroll_length=20)).steps_per_update
        1280
    """

    Config = VTraceConfig
    name, title = "vtrace", "V-trace"
    config: VTraceConfig

    @classmethod
    def preset(cls, accelerator: bool, on_host: bool) -> Preset:
        return dict(presets.ON_HOST if on_host else presets.ON_ACCELERATOR if accelerator else presets.ON_CPU)

    def loss(self, params: Any, normalizer: Normalizer, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """The loss of one device's batch. As in IMPALA, it has the scale of a sum over the batch's steps.

        Args:
            params: the network's parameters, with respect to which the total is differentiated.
            normalizer: the running statistics of the observations, for `self.agent.apply`.
            batch: this device's `js.Batch`.

        Returns:
            The total, and a dictionary of metrics. Each is averaged and logged as `training/NAME`.
        """
        return loss(self.config, *self.policy_and_values(params, normalizer, batch), batch)

    def improve(
        self, start: Point, normalizer: Normalizer, batch: Batch, keys: PRNGKeyArray
    ) -> tuple[Point, Diagnostics]:
        def objective(params: Any, batch: Batch) -> tuple[Array, dict[str, Array]]:
            return self.loss(params, normalizer, batch)

        end, found = descend_once(objective, self.optimizer, self.config.max_grad_norm, start, batch)
        metrics = found.metrics | {"total_loss": found.metrics["total_loss"] / self.config.steps_per_update}
        metrics = average(metrics)
        explained = {name: metrics.pop(name) for name in ["explained_variance"] if name in metrics}
        return end, found._replace(metrics=metrics, signs=found.signs | explained)


def loss(
    config: VTraceConfig,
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
    before = lax.stop_gradient(values)
    errors, advantages = call_mapped(
        lambda: [tempered(x, batch.valid, AXIS) for x in (targets - before, advantages)]
    )
    targets = before + errors
    policy_loss = -mean(advantages * log_prob)
    v_loss = config.vf_coefficient * mean(0.5 * jnp.square(values - targets))
    entropy = mean(distribution.entropy())
    entropy_loss = -config.entropy_cost * entropy
    total = policy_loss + v_loss + entropy_loss
    return probe(total * config.steps_per_update, "loss"), {
        "policy_loss": policy_loss,
        "v_loss": v_loss,
        "entropy_loss": entropy_loss,
        "entropy": entropy,
        "kl_mean": mean(-log_ratios),
        "explained_variance": signs.explained_variance(values, targets, batch.valid),
    }
