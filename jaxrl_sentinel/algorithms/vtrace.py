"""IMPALA's V-trace actor-critic (Espeholt et al., 2018): one step of the optimiser for each batch."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_sentinel.algorithms import signs
from jaxrl_sentinel.algorithms.axis import AXIS, average, call_mapped
from jaxrl_sentinel.algorithms.config import WHOLE_RUN, Preset
from jaxrl_sentinel.algorithms.descent import Point, descend_once
from jaxrl_sentinel.algorithms.model_free import ModelFree, ModelFreeConfig
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.algorithms.state import Diagnostics
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.rl.distributions import Distribution
from jaxrl_sentinel.rl.returns import vtrace
from jaxrl_sentinel.rl.spikes import tempered
from jaxrl_sentinel.rl.statistics import Normalizer
from jaxrl_sentinel.schema import setting
from jaxrl_sentinel.sentinel.probe import probe


@dataclasses.dataclass(frozen=True)
class Config(ModelFreeConfig):
    """An update collects `batch_size × unroll_length` steps."""

    batch_size: int = 64
    max_grad_norm: float = 40.0
    vtrace_lambda: float = setting(1.0, "The λ that shortens V-trace's traces.", high=1, zero=True)
    max_rho: float = setting(1.0, "Clips the importance ratio ρ.", low=1)
    queue_size: int = setting(1, "Batches that the actor may run ahead of the learner.", high=1024)

    @property
    def minibatches(self) -> int:
        return 1

    @property
    def batches_ahead(self) -> int:
        return self.queue_size

    def speed_advice(self) -> dict[str, str]:
        return {
            "learning": "Raise --batch-size; on accelerators, try --bfloat16 or more --devices.",
            "transfer": "Raise --batch-size.",
        }


# Each step is learned from once, so a run on the device is twice as long as PPO's.
_ON_CPU: Preset = {"steps": 1_000_000, "decay_steps": WHOLE_RUN, "discounting": 0.97}

_ON_ACCELERATOR: Preset = _ON_CPU | {
    "steps": 100_000_000,
    "num_evals": 11,
    "num_eval_envs": 128,
    "num_envs": 2048,
    "batch_size": 2048,
}

_ON_HOST: Preset = {
    "steps": 1_998_848,
    "decay_steps": WHOLE_RUN,
    "learning_rate": 2e-3,
    "reward_scaling": 0.1,
    "value_hidden_sizes": (64, 64),
}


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

    config: Config
    Config = Config
    name, title = "vtrace", "V-trace"

    @classmethod
    def preset(cls, accelerator: bool, on_host: bool) -> Preset:
        if on_host:
            return dict(_ON_HOST)
        return dict(_ON_ACCELERATOR if accelerator else _ON_CPU)

    def loss(self, params: PyTree, normalizer: Normalizer, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """The loss of one device's batch. As in IMPALA, it has the scale of a sum over the batch's steps.

        Args:
            params: the network's parameters, with respect to which the total is differentiated.
            normalizer: the running statistics of the observations, for `self.agent.apply`.
            batch: this device's `js.Batch`.

        Returns:
            The total, and a dictionary of metrics. Each is averaged and logged as `training/NAME`.
        """
        return actor_critic_loss(self.config, *self.policy_and_values(params, normalizer, batch), batch)

    def improve(
        self, start: Point, normalizer: Normalizer, batch: Batch, keys: PRNGKeyArray
    ) -> tuple[Point, Diagnostics]:
        def objective(params: PyTree, batch: Batch) -> tuple[Array, dict[str, Array]]:
            return self.loss(params, normalizer, batch)

        end, found = descend_once(objective, self.optimizer, self.config.max_grad_norm, start, batch)
        metrics = found.metrics | {"total_loss": found.metrics["total_loss"] / self.config.steps_per_update}
        metrics = average(metrics)
        explained = {name: metrics.pop(name) for name in ["explained_variance"] if name in metrics}
        return end, found._replace(metrics=metrics, signs=found.signs | explained)


def actor_critic_loss(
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
