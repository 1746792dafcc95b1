"""PPO's update: advantages once, then several epochs of minibatches."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.algorithms import signs
from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.config import Preset
from jaxrl_sentinel.algorithms.ppo import presets
from jaxrl_sentinel.algorithms.ppo.config import Config as PPOConfig
from jaxrl_sentinel.algorithms.ppo.loss import Samples, loss, stray
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.algorithms.shared.descent import Point, descend, shuffled_epochs
from jaxrl_sentinel.algorithms.shared.model_free import ModelFree
from jaxrl_sentinel.algorithms.shared.recurrent_agent import RecurrentAgent, restarts
from jaxrl_sentinel.algorithms.state import Diagnostics
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.rl.distributions import Distribution
from jaxrl_sentinel.rl.gae import gae
from jaxrl_sentinel.rl.spikes import tempered
from jaxrl_sentinel.rl.statistics import Normalizer, moments
from jaxrl_sentinel.sentinel.audit.fingerprint import nonfinite_sum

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

    Config = PPOConfig
    name = "ppo"
    config: PPOConfig

    @classmethod
    def preset(cls, accelerator: bool, on_host: bool) -> Preset:
        return dict(presets.ON_HOST if on_host else presets.ON_ACCELERATOR if accelerator else {})

    def learn(self, learner: Any, batch: Batch, keys: PRNGKeyArray) -> tuple[Any, Diagnostics]:
        learner, found = super().learn(learner, batch, keys)
        if self.config.desired_kl is not None:
            found = found._replace(metrics=found.metrics | learner.opt_state[-1]._asdict())
        return learner, found

    def outputs(self, params: Any, normalizer: Normalizer, samples: Samples) -> tuple[Distribution, Array]:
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

    def loss(self, params: Any, normalizer: Normalizer, samples: Samples) -> tuple[Array, dict[str, Array]]:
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
        total, metrics = loss(self.config, distribution, value, samples)
        return total + self.config.stray_cost * stray(distribution, samples), metrics

    def improve(
        self, start: Point, normalizer: Normalizer, batch: Batch, keys: PRNGKeyArray
    ) -> tuple[Point, Diagnostics]:
        config, samples = self.config, self.samples(start[0], normalizer, batch)

        def objective(params: Any, minibatch: Samples) -> tuple[Array, dict[str, Array]]:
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

    def samples(self, params: Any, normalizer: Normalizer, batch: Batch) -> Samples:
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
        if (size := self.config.batch_size) % (devices := lax.axis_size(AXIS)):
            raise UsageError(
                f"A recurrent network learns from whole trajectories, so batch_size ({size}) must be "
                f"divisible by the {devices} devices."
            )
        length = self.config.unroll_length
        return jax.tree.map(lambda x: x.reshape(-1, length, *x.shape[1:]).swapaxes(1, 2), samples)
