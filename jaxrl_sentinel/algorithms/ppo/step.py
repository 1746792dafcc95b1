"""PPO on environments that run on the device: collect, then learn."""

from typing import Any

import jax
import optax
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.ppo.config import Config
from jaxrl_sentinel.algorithms.ppo.learn import Learner, learn
from jaxrl_sentinel.algorithms.rollout import Local, collect, split_each
from jaxrl_sentinel.algorithms.state import AXIS, Counters, Proposal, State
from jaxrl_sentinel.envs.base import Env
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.rl.distributions import Distribution


class PPO(Algorithm):
    config: Config

    def __init__(self, env: Env, config: Config, episode_length: int = 1000) -> None:
        super().__init__(config, env.spec)
        self.envs = EnvBatch(env, episode_length)
        self.optimizer = optax.adam(config.schedule(config.num_updates_per_batch * config.num_minibatches))

    def init(self, key: PRNGKeyArray) -> State:
        agent_key, env_key = jax.random.split(key)
        params, normalizer = self.agent.init(agent_key)
        learner = Learner(params, self.optimizer.init(params), normalizer)
        return State(learner, Counters.zero(), Local.start(self.envs, env_key, self.config.num_envs))

    def propose(self, state: State, batch: Any = None) -> Proposal:
        self.config.require_divisible(lax.axis_size(AXIS))

        def act(obs: Array) -> Distribution:
            return self.agent.apply(state.learner.params, state.learner.normalizer, obs)[0]

        keys, rollout_keys, learn_keys = split_each(state.local.keys, 3)
        length = self.steps_per_update // self.config.num_envs
        episodes, experience = collect(self.envs, state.local.episodes, act, rollout_keys, length)
        learner, evidence = learn(
            self.config, self.agent, self.optimizer, state.learner, experience.batch, learn_keys
        )
        return Proposal(
            learner=learner,
            local=Local(episodes, keys),
            metrics=evidence.metrics,
            tally=experience.tally,
            stages=evidence.stages,
            environment=experience.residue,
            trail=evidence.trail,
        )
