"""Proximal policy optimisation (Schulman et al., 2017): advantages once, then epochs of minibatches."""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrl_sentinel.algorithms import signs
from jaxrl_sentinel.algorithms.agent import RecurrentAgent, restarts
from jaxrl_sentinel.algorithms.agent_config import is_ready_made
from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.config import WHOLE_RUN, Layout, Preset
from jaxrl_sentinel.algorithms.descent import Point, descend, shuffled_epochs
from jaxrl_sentinel.algorithms.model_free import ModelFree, ModelFreeConfig
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.algorithms.state import Diagnostics
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.rl.distributions import Distribution
from jaxrl_sentinel.rl.gradients import scale_by_kl
from jaxrl_sentinel.rl.returns import gae
from jaxrl_sentinel.rl.spikes import tempered
from jaxrl_sentinel.rl.statistics import Normalizer, moments
from jaxrl_sentinel.schema import setting
from jaxrl_sentinel.sentinel.audit import nonfinite_sum
from jaxrl_sentinel.sentinel.probe import probe


@dataclasses.dataclass(frozen=True)
class Config(ModelFreeConfig):
    """An update collects `batch_size × num_minibatches × unroll_length` steps."""

    discounting: float = 0.97
    num_minibatches: int = setting(8, "Minibatches collected for each update.")
    num_updates_per_batch: int = setting(4, "Epochs: passes over the minibatches of an update.")
    gae_lambda: float = setting(0.95, "The λ of advantage estimation.", high=1, zero=True)
    clipping_epsilon: float = setting(0.3, "How far the probability ratio may move from 1.")
    clipping_epsilon_value: float | None = setting(None, "How far the value may move in one update.")
    normalize_advantage: bool = setting(True, "Standardise the advantages of each update.")
    stray_cost: float = setting(3.0, "Pulls back a probability ratio that has halved or doubled.", zero=True)
    desired_kl: float | None = setting(None, "Adapt the learning rate to keep the KL divergence near this.")
    min_learning_rate: float = setting(1e-5, "The lowest rate to which desired_kl may lead.")
    max_learning_rate: float = setting(1e-2, "The highest rate to which desired_kl may lead.")

    @property
    def minibatches(self) -> int:
        return self.num_minibatches

    @property
    def descents_per_update(self) -> int:
        return self.num_updates_per_batch * self.num_minibatches

    def fit(self, layout: Layout, fixed: Collection[str]) -> Self:
        """`desired_kl` replaces a preset's decay."""
        fitted = super().fit(layout, fixed)
        if self.desired_kl is None or "decay_steps" in fixed:
            return fitted
        return dataclasses.replace(fitted, decay_steps=None)

    def make_optimizer(self, descents: int, steps: int, **adam: Any) -> optax.GradientTransformation:
        if self.desired_kl is None:
            return super().make_optimizer(descents, steps, **adam)
        if self.decay_steps is not None or is_ready_made(self.optimizer):
            other = "decay_steps" if self.decay_steps else "a ready-made optimizer"
            raise UsageError(f"desired_kl and {other} would both set the learning rate. Choose one.")
        low, high = self.min_learning_rate, self.max_learning_rate
        if low > high:
            raise UsageError(f"min_learning_rate ({low}) is above max_learning_rate ({high}).")
        at_unit_rate = dataclasses.replace(self, learning_rate=1.0, desired_kl=None)
        return optax.chain(
            at_unit_rate.make_optimizer(descents, steps, **adam),
            scale_by_kl(self.learning_rate, self.desired_kl, (low, high), AXIS),
        )

    def speed_advice(self) -> dict[str, str]:
        return {
            "learning": "Lower --num-updates-per-batch; on accelerators, try --bfloat16 or more --devices.",
            "transfer": "Use --algo vtrace, which transfers while it learns.",
        }


# Brax's network sizes and batch shape.
_ON_ACCELERATOR: Preset = {
    "steps": 50_000_000,
    "num_evals": 11,
    "num_eval_envs": 128,
    "num_envs": 2048,
    "unroll_length": 10,
    "batch_size": 1024,
    "num_minibatches": 32,
    "learning_rate": 3e-4,
    "policy_hidden_sizes": (32,) * 4,
    "value_hidden_sizes": (256,) * 5,
}

_ON_HOST: Preset = {
    "steps": 491_520,
    "decay_steps": WHOLE_RUN,
    "num_envs": 32,
    "unroll_length": 64,
    "batch_size": 4,
    "clipping_epsilon": 0.2,
    "discounting": 0.99,
    "reward_scaling": 0.1,
    "value_hidden_sizes": (64, 64),
}


_MAX_LOG_RATIO = 20.0
"""Far beyond any clip range, and far below where `exp` overflows."""


class Samples(NamedTuple):
    """A minibatch of `N` transitions. `sample` is the action before it was squashed into its bounds.

    For a recurrent network they are whole trajectories, and `N` stands for `[T, B]`.
    """

    obs: Float[Array, "N *observation"]
    sample: Array
    log_prob: Float[Array, "N"]
    advantage: Float[Array, "N"]
    value_target: Float[Array, "N"]
    weight: Float[Array, "N"]
    """Zero for transitions that are left out. The mean over the whole batch is one."""
    value: Float[Array, "N"] | None = None
    """From before the update."""
    carry: PyTree = ()
    restart: Bool[Array, "N"] | None = None
    """Where a recurrent network starts from the recorded `carry`."""


_MOST_UNEVEN = 5
"""Of a batch's errors. The limit is tight, because the value function is fitted to them for many steps."""


class PPO(ModelFree):
    """Proximal policy optimisation (Schulman et al., 2017). To change the objective, override `loss`.

    Args:
        env: a `js.Env`, or only a `js.Spec` if the environments run on the host.
        config: a `js.PPO.Config`. By default, one with every default.
        episode_length: the time limit of an episode.

    Attributes:
        agent: its `apply(params, normalizer, obs)` gives the action distribution and the value.

    Example:
        >>> import jax
        >>> import optax
        >>> import jaxrl_sentinel as js
        >>> from jaxrl_sentinel.envs import brax
        >>> class DecayedPPO(js.PPO):
        ...     def loss(self, params, normalizer, samples):
        ...         total, metrics = super().loss(params, normalizer, samples)
        ...         decay = 1e-4 * optax.tree.norm(params, squared=True)
        ...         return total + decay, metrics | {"decay": decay}
        >>> ppo = DecayedPPO(brax.load("fast"))  # or js.train("fast", algo=DecayedPPO)
        >>> state = jax.eval_shape(ppo.init, jax.random.key(0))
        >>> "decay" in jax.eval_shape(ppo.step, state)[1].metrics
        True
    """

    config: Config
    Config = Config
    name = "ppo"

    @classmethod
    def preset(cls, accelerator: bool, on_host: bool) -> Preset:
        if on_host:
            return dict(_ON_HOST)
        return dict(_ON_ACCELERATOR) if accelerator else {}  # on CPU cores, the defaults of `Config` serve

    def learn(self, learner: PyTree, batch: Batch, keys: PRNGKeyArray) -> tuple[PyTree, Diagnostics]:
        learner, found = super().learn(learner, batch, keys)
        if self.config.desired_kl is not None:
            found = found._replace(metrics=found.metrics | learner.opt_state[-1]._asdict())
        return learner, found

    def outputs(self, params: PyTree, normalizer: Normalizer, samples: Samples) -> tuple[Distribution, Array]:
        """Runs the network on a minibatch, whether or not it is recurrent.

        Args:
            params: as for `loss`.
            normalizer: as for `loss`.
            samples: as for `loss`.

        Returns:
            The action distribution, and the value.
        """
        if isinstance(self.agent, RecurrentAgent) and samples.restart is not None:
            return self.agent.unroll(params, normalizer, samples.obs, samples.carry, samples.restart)[1:]
        return self.agent.apply(params, normalizer, samples.obs)

    def loss(
        self, params: PyTree, normalizer: Normalizer, samples: Samples
    ) -> tuple[Array, dict[str, Array]]:
        """One minibatch's loss on one device: the clipped objective, value error, entropy and stray cost.

        Args:
            params: the network's parameters, with respect to which the total is differentiated.
            normalizer: the running statistics of the observations, for `self.outputs`.
            samples: `N` transitions, with the fields `obs`, `sample`, `log_prob`, `advantage`,
                `value_target` and `weight`. `sample` is the action before it was squashed into its bounds.
                `weight` is zero for steps that are left out, so take a mean as `(samples.weight * x).mean()`.
                With a recurrent network, they are whole trajectories, and each field starts with `[T, B]`.

        Returns:
            The total, and a dictionary of metrics. Each is averaged and logged as `training/NAME`.
        """
        distribution, value = self.outputs(params, normalizer, samples)
        total, metrics = clipped_objective(self.config, distribution, value, samples)
        return total + self.config.stray_cost * stray(distribution, samples), metrics

    def improve(
        self, start: Point, normalizer: Normalizer, batch: Batch, keys: PRNGKeyArray
    ) -> tuple[Point, Diagnostics]:
        config, samples = self.config, self.samples(start[0], normalizer, batch)

        def objective(params: PyTree, minibatch: Samples) -> tuple[Array, dict[str, Array]]:
            if minibatch.restart is not None:
                minibatch = jax.tree.map(lambda x: x.swapaxes(0, 1), minibatch)
            return self.loss(params, normalizer, minibatch)

        indices = shuffled_epochs(
            keys, len(samples.obs) // len(keys), config.num_minibatches, config.num_updates_per_batch
        )
        end, found = descend(objective, self.optimizer, config.max_grad_norm, start, samples, indices)
        stages = nonfinite_sum(OrderedDict(advantages=samples.advantage)) | found.stages
        explained = signs.explained_variance(samples.value, samples.value_target, samples.weight > 0)
        return end, found._replace(stages=stages, signs=found.signs | {"explained_variance": explained})

    def samples(self, params: PyTree, normalizer: Normalizer, batch: Batch) -> Samples:
        """What is dealt into minibatches: transitions, or `[N, T]` trajectories for a recurrent network."""
        config, (_, values, next_values) = self.config, self.policy_and_values(params, normalizer, batch)
        scaled, cut = batch.reward * config.reward_scaling, batch.truncated | ~batch.valid
        advantages = gae(
            scaled, values, next_values, batch.terminated, cut, config.discounting, config.gae_lambda
        )
        advantages = tempered(advantages, batch.valid, AXIS, _MOST_UNEVEN)
        spread = moments(advantages, batch.valid, AXIS)
        standardized = (advantages - spread.mean) / (jnp.sqrt(spread.variance) + 1e-8)
        total = batch.valid.size * lax.axis_size(AXIS)
        samples = Samples(
            obs=batch.obs,
            sample=batch.sample,
            log_prob=batch.log_prob,
            advantage=standardized if config.normalize_advantage else advantages,
            value_target=advantages + values,
            weight=batch.valid * (total / jnp.maximum(spread.size, 1)),
            value=values,
        )
        if isinstance(self.agent, RecurrentAgent):
            samples = self._in_trajectories(samples._replace(carry=batch.carry, restart=restarts(batch)))
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), samples)

    def _in_trajectories(self, samples: Samples) -> Samples:
        """From `[K × T, B]` to `[K, B, T]`, since an environment may give several trajectories in a row."""
        size, devices = self.config.batch_size, lax.axis_size(AXIS)
        if size % devices:
            raise UsageError(
                f"A recurrent network learns from whole trajectories, so batch_size ({size}) must be "
                f"divisible by the {devices} devices."
            )
        length = self.config.unroll_length
        return jax.tree.map(lambda x: x.reshape(-1, length, *x.shape[1:]).swapaxes(1, 2), samples)


def clipped_objective(
    config: Config, distribution: Distribution, value: Float[Array, "N"], samples: Samples
) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
    def mean(x: Array) -> Array:
        return (samples.weight * x).mean()

    log_ratio = jnp.minimum(distribution.log_prob(samples.sample) - samples.log_prob, _MAX_LOG_RATIO)
    ratio = jnp.exp(log_ratio)
    clipped = jnp.clip(ratio, 1 - config.clipping_epsilon, 1 + config.clipping_epsilon)
    policy_loss = -mean(jnp.minimum(ratio * samples.advantage, clipped * samples.advantage))
    error = jnp.square(value - samples.value_target)
    limit = config.clipping_epsilon_value
    if samples.value is not None and limit is not None:
        held = jnp.clip(value, samples.value - limit, samples.value + limit)
        error = jnp.maximum(error, jnp.square(held - samples.value_target))
    v_loss = config.vf_coefficient * mean(0.5 * error)
    entropy = mean(distribution.entropy())
    entropy_loss = -config.entropy_cost * entropy
    return probe(policy_loss + v_loss + entropy_loss, "loss"), {
        "policy_loss": policy_loss,
        "v_loss": v_loss,
        "entropy_loss": entropy_loss,
        "entropy": entropy,
        "kl_mean": mean(ratio - 1 - log_ratio),
        "clip_fraction": mean(ratio != clipped),
    }


def stray(distribution: Distribution, samples: Samples) -> Float[Array, ""]:
    """Grows once a probability ratio has halved or doubled.

    The clipped objective does not pull such a ratio back. So the other samples' steps can carry the action in
    a rare state far away, until the right one is never tried there again. The logarithm keeps one ratio that
    is far gone from outweighing its minibatch.
    """
    log_ratio = distribution.log_prob(samples.sample) - samples.log_prob
    return (samples.weight * jnp.log1p(jax.nn.relu(jnp.abs(log_ratio) - math.log(2)))).mean()
