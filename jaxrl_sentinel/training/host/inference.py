"""The policy as the host calls it, once for each arrival."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.algorithms.agent import Agent


class Decision(NamedTuple):
    sample: Any
    log_prob: Any
    """Not finite if the policy was not."""
    action: Any
    """Always one that the environment accepts: where the policy was not finite, a stand-in."""


class Inference:
    """Compiled for `count` observations on one device. Without a `key` it takes the likeliest actions."""

    def __init__(self, agent: Agent, device: Any, count: int, key: PRNGKeyArray | None) -> None:
        self._agent, self._key = agent, key
        self._sharding = jax.device_put(0, device).sharding
        obs = np.zeros((count, *agent.spec.observation_shape), agent.spec.observation_dtype)
        weights = jax.eval_shape(agent.init, jax.random.key(0))
        decide = jax.jit(self._decide, in_shardings=self._sharding, out_shardings=self._sharding)
        self._compiled = decide.lower(weights, obs, np.zeros(count, np.uint32)).compile()

    def weights(self, learner: Any) -> Any:
        """What the policy needs of a replicated learner, on this device."""
        one_copy = jax.tree.map(lambda x: x.addressable_data(0), (learner.params, learner.normalizer))
        return jax.device_put(one_copy, self._sharding)

    def __call__(self, weights: Any, obs: np.ndarray, tickets: np.ndarray) -> Decision:
        """A row's ticket fixes its random draw, whichever rows it is batched with."""
        return Decision(*map(np.asarray, self._compiled(weights, obs, tickets)))

    def _decide(self, weights: Any, obs: Array, tickets: Array) -> Decision:
        distribution, _ = self._agent.apply(weights[0], weights[1], obs)
        if (key := self._key) is None:
            sample = distribution.mode()
        else:
            sample = jax.vmap(lambda one, n: one.sample(jax.random.fold_in(key, n)))(distribution, tickets)
        action = self._agent.spec.scaled(distribution.action(jnp.nan_to_num(sample)))
        return Decision(sample, distribution.log_prob(sample), action)
