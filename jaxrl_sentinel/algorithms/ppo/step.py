"""PPO on environments that run on the device: collect, then learn."""

import math
from typing import Any, NamedTuple

import jax
import optax
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.algorithms.agent import Agent
from jaxrl_sentinel.algorithms.base import Algorithm, Policy
from jaxrl_sentinel.algorithms.ppo.config import Config
from jaxrl_sentinel.algorithms.ppo.learn import Learner, learn
from jaxrl_sentinel.algorithms.rollout import collect, split_each
from jaxrl_sentinel.algorithms.state import AXIS, Counters, Proposal, State
from jaxrl_sentinel.envs.base import Env, Spec
from jaxrl_sentinel.envs.batch import EnvBatch, Episodes
from jaxrl_sentinel.rl.distributions import Distribution


class Local(NamedTuple):
    episodes: Episodes
    keys: PRNGKeyArray


def make_agent(config: Config, spec: Spec) -> Agent:
    return Agent(spec, config.policy_hidden_sizes, config.value_hidden_sizes, config.normalize_observations)


def learning_rate(config: Config) -> optax.ScalarOrSchedule:
    """Decay stops short of zero, so that a run which is resumed with more steps still learns."""
    if config.decay_steps is None:
        return config.learning_rate
    updates = config.decay_steps / config.steps_per_update
    minibatches = math.ceil(updates * config.num_updates_per_batch * config.num_minibatches)
    return optax.linear_schedule(config.learning_rate, config.learning_rate / 10, min(minibatches, 2**31 - 1))


class PPO(Algorithm):
    def __init__(self, env: Env, config: Config, episode_length: int = 1000) -> None:
        self.config = config
        self.envs = EnvBatch(env, episode_length)
        self.agent = make_agent(config, env.spec)
        self.optimizer = optax.adam(learning_rate(config))

    @property
    def steps_per_update(self) -> int:
        return self.config.steps_per_update

    def init(self, key: PRNGKeyArray) -> State:
        agent_key, env_key = jax.random.split(key)
        params, normalizer = self.agent.init(agent_key)
        keys, reset_keys = split_each(jax.random.split(env_key, self.config.num_envs), 2)
        learner = Learner(params, self.optimizer.init(params), normalizer)
        return State(learner, Counters.zero(), Local(self.envs.stagger(self.envs.reset(reset_keys)), keys))

    def propose(self, state: State, batch: Any = None) -> Proposal:
        self.config.require_divisible(lax.axis_size(AXIS))

        def act(obs: Array) -> Distribution:
            return self.agent.apply(state.learner.params, state.learner.normalizer, obs)[0]

        keys, rollout_keys, learn_keys = split_each(state.local.keys, 3)
        length = self.steps_per_update // self.config.num_envs
        rollout = collect(self.envs, state.local.episodes, act, rollout_keys, length)
        learner, evidence = learn(
            self.config, self.agent, self.optimizer, state.learner, rollout.batch, learn_keys
        )
        return Proposal(
            learner=learner,
            local=Local(rollout.episodes, keys),
            metrics=evidence.metrics,
            tally=rollout.tally,
            stages=evidence.stages,
            environment=rollout.residue,
            trail=evidence.trail,
        )

    def policy(self, learner: Learner) -> Policy:
        return self.agent.policy(learner.params, learner.normalizer)
