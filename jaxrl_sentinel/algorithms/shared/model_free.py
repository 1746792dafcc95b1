"""What PPO and V-trace share: an agent that learns from a batch by gradient descent."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.algorithms import signs
from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.algorithms.rollout import Batch, shifted
from jaxrl_sentinel.algorithms.shared import rewards
from jaxrl_sentinel.algorithms.shared.agent import AgentPolicy, Learner
from jaxrl_sentinel.algorithms.shared.descent import Point, after_normalizer
from jaxrl_sentinel.algorithms.shared.model_free_config import ModelFreeConfig
from jaxrl_sentinel.algorithms.shared.recurrent_agent import RecurrentAgent, restarts
from jaxrl_sentinel.algorithms.state import Diagnostics
from jaxrl_sentinel.envs.base import Env, Spec
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.rl.distributions import Distribution
from jaxrl_sentinel.rl.spikes import winsorized
from jaxrl_sentinel.rl.statistics import Normalizer, moments


class LearnerWithReturns(NamedTuple):
    params: Any
    opt_state: Any
    normalizer: Normalizer
    returns: Normalizer
    """The running statistics that normalise rewards."""


class ModelFree(Algorithm):
    config: ModelFreeConfig

    def __init__(self, env: Env | Spec, config: Any = None, episode_length: int = 1000) -> None:
        super().__init__(env, config, episode_length)
        self.agent = self.config.agent(self.spec)
        self.optimizer = self.config.make_optimizer(self.config.descents_per_update, self.steps_per_update)

    @abc.abstractmethod
    def improve(
        self, start: Point, normalizer: Normalizer, batch: Batch, keys: PRNGKeyArray
    ) -> tuple[Point, Diagnostics]:
        """Takes the update's optimiser steps. `batch` is this device's `[T, B]` share; `keys` is `[B]`."""

    def init_learner(self, key: PRNGKeyArray) -> Any:
        params, normalizer = self.agent.init(key)
        learner = Learner(params, self.optimizer.init(params), normalizer)
        if self.config.normalize_rewards:
            return LearnerWithReturns(*learner, Normalizer.create(()))
        return learner

    def init_buffer(self) -> Any:
        return rewards.Returns.zero(self.batch_length) if self.config.normalize_rewards else ()

    def store(self, buffer: Any, batch: Batch) -> Any:
        if not self.config.normalize_rewards:
            return buffer
        for_statistics = batch._replace(reward=winsorized(batch.reward, batch.valid, AXIS))
        return buffer.after(for_statistics, self.config.discounting)

    def policy(self, learner: Learner) -> Policy:
        return AgentPolicy(self.agent, learner.params, learner.normalizer)

    def policy_state(self, learner: Learner) -> Learner:
        return learner._replace(opt_state=None)

    def learn(self, learner: Any, batch: Batch, keys: PRNGKeyArray) -> tuple[Any, Diagnostics]:
        if type(policy := self.policy(learner)).act_with_log_prob is Policy.act_with_log_prob:
            raise UsageError(
                f"{type(self).__name__} needs the log-probability of each action, so its policy "
                f"{type(policy).__name__} must define act_with_log_prob."
            )
        if self.config.normalize_rewards:
            returns = learner.returns.update(moments(batch.buffer.in_batch.T, batch.valid, AXIS))
            learner = learner._replace(returns=returns)
            batch = batch._replace(reward=rewards.normalized(batch.reward, returns))
        # The loss must see the inputs that the policy acted on, so the normaliser moves only afterwards.
        start = learner.params, learner.opt_state
        (params, opt_state), found = self.improve(start, learner.normalizer, batch, keys)
        normalizer = self.agent.observe(learner.normalizer, batch.obs, batch.valid)
        actions = {} if self.spec.discrete else signs.of_actions(self.agent.action(batch.sample), self.spec)
        found = after_normalizer(normalizer, found._replace(signs=found.signs | actions))
        return learner._replace(params=params, opt_state=opt_state, normalizer=normalizer), found

    def policy_and_values(
        self, params: Any, normalizer: Normalizer, batch: Batch
    ) -> tuple[Distribution, Array, Array]:
        """The action distribution and the value before each step, and the value after it.

        After a step that terminated, the value means nothing.
        """
        if isinstance(self.agent, RecurrentAgent):
            after, distribution, values = self.agent.unroll(
                params, normalizer, batch.obs, batch.carry, restarts(batch)
            )
            carries = jax.tree.map(lambda x: lax.stop_gradient(x[-len(batch.next_obs_tail) :]), after)
        else:
            carries, (distribution, values) = (), self.agent.apply(params, normalizer, batch.obs)

        def value_of(carry: Any, obs: Array) -> Array:
            return self.agent.step(lax.stop_gradient(params), normalizer, carry, obs)[2]

        return distribution, values, _next_values(value_of, values, carries, batch)


def _next_values(value_of: Callable[[Any, Array], Array], values: Array, carries: Any, batch: Batch) -> Array:
    """Most are the next step's `values`. The network runs for the last step, and where a rollout was cut."""
    tail = carries, batch.next_obs_tail
    if len(batch.next_obs_tail) < len(values):
        return shifted(values, value_of(*tail))
    follows = shifted(batch.obs, batch.next_obs_tail[-1:]) == batch.next_obs_tail
    cut = (batch.truncated | ~follows.all(range(2, follows.ndim))) & ~batch.terminated

    def with_one_cut_each() -> Array:
        first, envs = cut.argmax(0), jnp.arange(values.shape[1])
        at_cut, last = value_of(*jax.tree.map(lambda x: jnp.stack([x[first, envs], x[-1]]), tail))
        return jnp.where(cut, at_cut, shifted(lax.stop_gradient(values), last[None]))

    return lax.cond(cut.sum(0).max() <= 1, with_one_cut_each, lambda: value_of(*tail))
