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
from jaxrl_sentinel.algorithms.ppo.loss import Samples, loss
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.algorithms.shared.descent import Point, descend, shuffled_epochs
from jaxrl_sentinel.algorithms.shared.model_free import ModelFree
from jaxrl_sentinel.algorithms.state import Diagnostics
from jaxrl_sentinel.rl.gae import gae
from jaxrl_sentinel.rl.statistics import Normalizer, moments
from jaxrl_sentinel.sentinel.audit.fingerprint import nonfinite_sum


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

    def loss(self, params: Any, normalizer: Normalizer, samples: Samples) -> tuple[Array, dict[str, Array]]:
        """The loss of one minibatch on one device: the clipped objective, the value error and the entropy.

        Args:
            params: the network's parameters, with respect to which the total is differentiated.
            normalizer: the running statistics of the observations, for `self.agent.apply`.
            samples: `N` transitions, with the fields `obs`, `sample`, `log_prob`, `advantage`,
                `value_target` and `weight`. `sample` is the action before it was squashed into its bounds.
                `weight` is zero for quarantined steps, so take a mean as `(samples.weight * x).mean()`.

        Returns:
            The total, and a dictionary of metrics. Each is averaged and logged as `training/NAME`.
        """
        return loss(self.config, *self.agent.apply(params, normalizer, samples.obs), samples)

    def improve(
        self, start: Point, normalizer: Normalizer, batch: Batch, keys: PRNGKeyArray
    ) -> tuple[Point, Diagnostics]:
        config, samples = self.config, self.samples(start[0], normalizer, batch)

        def objective(params: Any, minibatch: Samples) -> tuple[Array, dict[str, Array]]:
            return self.loss(params, normalizer, minibatch)

        indices = shuffled_epochs(keys, len(batch.obs), config.num_minibatches, config.num_updates_per_batch)
        end, found = descend(objective, self.optimizer, config.max_grad_norm, start, samples, indices)
        stages = nonfinite_sum(OrderedDict(advantages=samples.advantage)) | found.stages
        explained = signs.explained_variance(samples.value, samples.value_target, samples.weight > 0)
        return end, found._replace(stages=stages, signs=found.signs | {"explained_variance": explained})

    def samples(self, params: Any, normalizer: Normalizer, batch: Batch) -> Samples:
        config, (_, values, next_values) = self.config, self.policy_and_values(params, normalizer, batch)
        rewards, cut = batch.reward * config.reward_scaling, batch.truncated | ~batch.valid
        advantages = gae(
            rewards, values, next_values, batch.terminated, cut, config.discounting, config.gae_lambda
        )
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
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), samples)
