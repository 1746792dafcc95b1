"""What PPO and V-trace share: experience comes from the device or from the host, and they learn from it."""

import abc
from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.algorithms import delivery, rollout
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.descent import Evidence, Point
from jaxrl_sentinel.algorithms.model_free_config import ModelFreeConfig
from jaxrl_sentinel.algorithms.rollout import Batch, Local, split_each
from jaxrl_sentinel.algorithms.state import AXIS, Counters, Proposal, State
from jaxrl_sentinel.envs.base import Env, Spec
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.rl.distributions import Distribution
from jaxrl_sentinel.rl.statistics import Normalizer
from jaxrl_sentinel.sentinel.audit.fingerprint import fingerprint, nonfinite_sum


class Learner(NamedTuple):
    params: Any
    opt_state: optax.OptState
    normalizer: Normalizer


class ModelFree(Algorithm):
    """Given only a `Spec`, it has no environments of its own, and each step takes `Trajectories`."""

    config: ModelFreeConfig

    def __init__(self, env: Env | Spec, config: ModelFreeConfig, episode_length: int = 1000) -> None:
        super().__init__(config, env if isinstance(env, Spec) else env.spec)
        self.envs = None if isinstance(env, Spec) else EnvBatch(env, episode_length)
        self.optimizer = config.make_optimizer(config.descents_per_update)

    @abc.abstractmethod
    def improve(
        self, start: Point, normalizer: Normalizer, batch: Batch, keys: PRNGKeyArray
    ) -> tuple[Point, Evidence]:
        """`batch` is this device's `[T, B]` share, and `keys` is `[B]`."""

    def init(self, key: PRNGKeyArray) -> State:
        agent_key, env_key = jax.random.split(key)
        params, normalizer = self.agent.init(agent_key)
        if self.envs is None:
            local = Local(None, jax.random.split(env_key, self.config.trajectories))
        else:
            local = Local.start(self.envs, env_key, self.config.num_envs)
        return State(Learner(params, self.optimizer.init(params), normalizer), Counters.zero(), local)

    def propose(self, state: State, batch: Any = None) -> Proposal:
        self.config.require_divisible(lax.axis_size(AXIS), on_host=self.envs is None)

        def act(obs: Array) -> Distribution:
            return self.agent.apply(state.learner.params, state.learner.normalizer, obs)[0]

        keys, rollout_keys, learn_keys = split_each(state.local.keys, 3)
        if self.envs is None:
            episodes, experience = None, delivery.screen(batch)
            metrics, stages = delivery.lag(batch), nonfinite_sum(OrderedDict(actions=batch.log_prob))
        else:
            length, metrics, stages = self.steps_per_update // self.config.num_envs, {}, OrderedDict()
            episodes, experience = rollout.collect(self.envs, state.local.episodes, act, rollout_keys, length)
        learner, evidence = self.learn(state.learner, experience.batch, learn_keys)
        return Proposal(
            learner=learner,
            local=Local(episodes, keys),
            metrics=metrics | evidence.metrics,
            tally=experience.tally,
            stages=stages | evidence.stages,
            environment=experience.residue,
            trail=evidence.trail,
        )

    def learn(self, learner: Learner, batch: Batch, keys: PRNGKeyArray) -> tuple[Learner, Evidence]:
        """The update on one batch, wherever the batch came from."""
        normalizer = self.agent.observe(learner.normalizer, batch.obs, batch.valid)
        end, evidence = self.improve((learner.params, learner.opt_state), normalizer, batch, keys)
        return Learner(*end, normalizer), evidence._replace(
            stages=nonfinite_sum(OrderedDict(batch=batch, normalizer=normalizer)) | evidence.stages,
            trail=OrderedDict(normaliser=fingerprint(normalizer)) | evidence.trail,
        )

    def appraise(
        self, params: Any, normalizer: Normalizer, batch: Batch
    ) -> tuple[Distribution, Array, Array]:
        """The policy and the value before each step, and the value after it."""
        distribution, values = self.agent.apply(params, normalizer, batch.obs)
        _, last_values = self.agent.apply(lax.stop_gradient(params), normalizer, batch.next_obs)
        earlier = values[1 : 1 + len(values) - len(last_values)]
        return distribution, values, jnp.concatenate([earlier, last_values])
