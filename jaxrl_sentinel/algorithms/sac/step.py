"""SAC's update: store the batch, then take many steps of the optimiser on draws from the replay buffer."""

import functools
import math
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_sentinel.algorithms import signs
from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.config import Preset
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.algorithms.rollout import Batch, split_each
from jaxrl_sentinel.algorithms.sac import presets
from jaxrl_sentinel.algorithms.sac.config import Config as SACConfig
from jaxrl_sentinel.algorithms.sac.critics import TwinQ
from jaxrl_sentinel.algorithms.sac.replay import Replay, Transitions
from jaxrl_sentinel.algorithms.shared import descent
from jaxrl_sentinel.algorithms.shared.agent import AgentPolicy, LearnerWithTarget
from jaxrl_sentinel.algorithms.state import Diagnostics
from jaxrl_sentinel.envs.base import Env, Spec
from jaxrl_sentinel.envs.rows import keep_rows
from jaxrl_sentinel.rl.spikes import tempered
from jaxrl_sentinel.sentinel.audit.fingerprint import nonfinite_sum
from jaxrl_sentinel.sentinel.probe import probe

_CRITIC_AND_TEMPERATURE = ("q", "log_temperature")
_FIRST_TEMPERATURE = 0.2


class SAC(Algorithm):
    """Soft actor-critic (Haarnoja et al., 2018), for continuous actions.

    Its learner's `params` hold the policy's network, the two critics as "q", and the "log_temperature". The
    replay buffer is in the per-device state, so checkpoints hold it too. To change the objective, override
    `loss`.

    Args:
        env: a `js.Env`, or only a `js.Spec` if the environments run on the host.
        config: a `js.SAC.Config`. By default, one with every default.
        episode_length: the time limit of an episode.

    Example:
        >>> import jaxrl_sentinel as js
        >>> from jaxrl_sentinel.envs import brax
        >>> js.SAC(brax.load("fast"), js.SAC.Config(num_envs=4, unroll_length=8)).steps_per_update
        32
    """

    Config = SACConfig
    name = "sac"
    config: SACConfig

    def __init__(self, env: Env | Spec, config: Any = None, episode_length: int = 1000) -> None:
        super().__init__(env, config, episode_length)
        config = self.config
        self.agent = config.agent(self.spec)
        self.critics = TwinQ(
            config.value_hidden_sizes,
            config.obs_keys(self.spec),
            config.activation,
            config.q_network_layer_norm,
        )
        self.optimizer = config.make_optimizer(config.descents_per_update, self.steps_per_update)

    @classmethod
    def preset(cls, accelerator: bool, on_host: bool) -> Preset:
        return dict(presets.ON_ACCELERATOR if accelerator else presets.ON_CPU)

    def init_learner(self, key: PRNGKeyArray) -> LearnerWithTarget:
        policy_key, q_key = jax.random.split(key)
        (params, normalizer), spec = self.agent.init(policy_key), self.spec
        obs, action = spec.unpacked(jnp.zeros((1, *spec.observation_shape))), jnp.zeros((1, spec.action_size))
        q = self.critics.init(q_key, obs, action)["params"]
        params = params | {"q": q, "log_temperature": jnp.float32(math.log(_FIRST_TEMPERATURE))}
        return LearnerWithTarget(params, self.optimizer.init(params), normalizer, target=q)

    def init_buffer(self) -> Replay:
        return Replay.empty(self.spec, self.config.replay_length)

    def store(self, buffer: Replay, batch: Batch) -> Replay:
        return buffer.add(batch)

    def policy(self, learner: LearnerWithTarget) -> Policy:
        return AgentPolicy(self.agent, learner.params, learner.normalizer)

    def policy_state(self, learner: LearnerWithTarget) -> LearnerWithTarget:
        params = {name: x for name, x in learner.params.items() if name not in _CRITIC_AND_TEMPERATURE}
        return LearnerWithTarget(params, None, learner.normalizer, None)

    def loss(
        self, params: Any, learner: LearnerWithTarget, steps: Transitions, noise: Float[Array, "2 N A"]
    ) -> tuple[Array, dict[str, Array]]:
        """The sum of the critics', the policy's and the temperature's losses, on one device.

        Args:
            params: with respect to which the total is differentiated.
            learner: for its `normalizer`, and the `target` critics' parameters.
            steps: `N` transitions, with the fields `obs`, `action`, `reward`, `next_obs`, `terminated` and
                `valid`. Actions are in [-1, 1].
            noise: standard normal draws, for an action in `obs` and one in `next_obs`.

        Returns:
            The total, and a dictionary of metrics. Each is averaged and logged as `training/NAME`.
        """
        config, fixed = self.config, lax.stop_gradient(params)
        temperature = jnp.exp(fixed["log_temperature"])
        weight = steps.valid / jnp.maximum(lax.pmean(steps.valid.mean(), AXIS), 1 / config.batch_size)

        def mean(x: Array) -> Array:
            return (weight * x).mean()

        def q(params: Any, obs: Array, action: Array) -> Any:
            return self.critics.apply(
                {"params": params}, self.agent.inputs(learner.normalizer, obs)[1], action
            )

        def act(params: Any, obs: Array, noise: Array) -> tuple[Array, Array]:
            distribution: Any = self.agent.apply(params, learner.normalizer, obs)[0]
            sample = distribution.loc + distribution.scale * noise
            return distribution.action(sample), distribution.log_prob(sample)

        next_action, next_log_prob = act(fixed, steps.next_obs, noise[1])
        next_value = q(learner.target, steps.next_obs, next_action).min(0) - temperature * next_log_prob
        target = steps.reward * config.reward_scaling + config.discounting * jnp.where(
            steps.terminated, 0, next_value
        )
        values = q(params["q"], steps.obs, steps.action)
        before = lax.stop_gradient(values)
        targets = before + tempered(target - before, jnp.stack([steps.valid] * 2), AXIS)
        q_loss = mean(0.5 * jnp.square(values - targets).sum(0))

        action, log_prob = act(params, steps.obs, noise[0])
        policy_loss = mean(temperature * log_prob - q(fixed["q"], steps.obs, action).min(0))
        excess = lax.stop_gradient(mean(-log_prob - config.entropy_per_action * self.spec.action_size))
        return probe(q_loss + policy_loss + params["log_temperature"] * excess, "loss"), {
            "q_loss": q_loss,
            "policy_loss": policy_loss,
            "entropy": mean(-log_prob),
            "temperature": temperature,
            "q_mean": mean(values.mean(0)),
        }

    def learn(
        self, learner: LearnerWithTarget, batch: Batch, keys: PRNGKeyArray
    ) -> tuple[LearnerWithTarget, Diagnostics]:
        config, replay = self.config, batch.buffer
        start = learner._replace(normalizer=self.agent.observe(learner.normalizer, batch.obs, batch.valid))
        descend = functools.partial(self._descend_once, replay)
        end, found = lax.scan(descend, start, split_each(keys, config.descents_per_update))
        is_ready = replay.filled[0] >= math.ceil(config.min_replay_size / config.num_envs)
        end, found = jax.tree.map(functools.partial(jnp.where, is_ready), end, start), descent.combined(found)
        actions = signs.of_actions(self.agent.action(batch.sample), self.spec)
        return end, descent.after_normalizer(start.normalizer, found._replace(signs=found.signs | actions))

    def _descend_once(
        self, replay: Replay, learner: LearnerWithTarget, keys: PRNGKeyArray
    ) -> tuple[LearnerWithTarget, Diagnostics]:
        config, (draw_keys, noise_keys) = self.config, split_each(keys, 2)
        count = config.batch_size // config.num_envs
        steps = replay.draw(draw_keys, count)
        steps = keep_rows(steps.valid, steps)
        noise = jax.vmap(lambda key: jax.random.normal(key, (2, count, self.spec.action_size)), out_axes=1)(
            noise_keys
        )

        def objective(params: Any, steps: Transitions) -> tuple[Array, dict[str, Array]]:
            return self.loss(params, learner, steps, lax.collapse(noise, 1, 3))

        start = learner.params, learner.opt_state
        (params, opt_state), found = descent.descend_once(
            objective, self.optimizer, config.max_grad_norm, start, steps
        )
        target = optax.incremental_update(params["q"], learner.target, config.tau)
        stages = nonfinite_sum(OrderedDict(replay=steps)) | found.stages
        return LearnerWithTarget(params, opt_state, learner.normalizer, target), found._replace(stages=stages)
