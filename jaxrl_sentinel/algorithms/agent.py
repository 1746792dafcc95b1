"""From raw observations to an action distribution and a value."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_sentinel.algorithms.base import Policy
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.networks.actor_critic import ActorCritic
from jaxrl_sentinel.rl.distributions import Categorical, Distribution, TanhGaussian
from jaxrl_sentinel.rl.statistics import Normalizer
from jaxrl_sentinel.sentinel.probe import probe


@dataclasses.dataclass(frozen=True)
class Agent:
    spec: Spec
    policy_hidden_sizes: tuple[int, ...]
    value_hidden_sizes: tuple[int, ...]
    normalize_observations: bool

    def init(self, key: PRNGKeyArray) -> tuple[Any, Normalizer]:
        shape = self.spec.observation_shape
        return self._network.init(key, jnp.zeros(math.prod(shape)))["params"], Normalizer.create(shape)

    def apply(
        self, params: Any, normalizer: Normalizer, obs: Array
    ) -> tuple[Distribution, Float[Array, "*B"]]:
        shape = self.spec.observation_shape
        batch = obs.shape[: obs.ndim - len(shape)]
        if obs.shape != batch + shape:
            raise ValueError(f"Expected observations of shape {shape}, or a batch of them, not {obs.shape}.")
        if self.normalize_observations:
            obs = normalizer.normalize(obs)
        heads: Any = self._network.apply({"params": params}, obs.reshape(*batch, math.prod(shape)))
        outputs, value = probe(heads, "policy")
        return Categorical(outputs) if self.spec.discrete else TanhGaussian.from_outputs(outputs), value

    def policy(self, params: Any, normalizer: Normalizer) -> Policy:
        def policy(obs: Array, key: PRNGKeyArray | None = None) -> Array:
            distribution, _ = self.apply(params, normalizer, jnp.asarray(obs, jnp.float32))
            return distribution.action(distribution.mode() if key is None else distribution.sample(key))

        return policy

    @property
    def _network(self) -> ActorCritic:
        outputs = self.spec.action_size * (1 if self.spec.discrete else 2)
        return ActorCritic(outputs, self.policy_hidden_sizes, self.value_hidden_sizes)
