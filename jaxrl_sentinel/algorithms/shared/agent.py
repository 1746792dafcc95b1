"""From raw observations to an action distribution and a value."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.rl.distributions import Categorical, Distribution, TanhGaussian
from jaxrl_sentinel.rl.statistics import Normalizer, moments
from jaxrl_sentinel.sentinel.probe import probe


class Learner(NamedTuple):
    params: Any
    opt_state: Any
    normalizer: Normalizer


@dataclasses.dataclass(frozen=True)
class Agent:
    spec: Spec
    network: Any
    """Has `init` and `apply`, and maps `[N, *observation]` to `[N, policy_outputs]` and a value `[N]`."""
    normalize_observations: bool
    dtype: str = "float32"
    noise: float = 1.0
    """Multiplies the spread of continuous actions."""
    bfloat16: bool = False

    def init(self, key: PRNGKeyArray) -> tuple[Any, Normalizer]:
        shape = self.spec.observation_shape
        params = self.network.init(key, self.spec.unpacked(jnp.zeros((1, *shape), self.dtype)))["params"]
        params = jax.tree.map(lambda x: x.astype(self.dtype), params)
        return params, Normalizer.create(shape if self.normalize_observations else (), self.dtype)

    def observe(self, normalizer: Normalizer, obs: Array, valid: Bool[Array, "*B"]) -> Normalizer:
        """Adds the valid observations of all devices to the running statistics."""
        if not self.normalize_observations:
            return normalizer
        return normalizer.update(moments(obs.astype(self.dtype), valid, AXIS))

    def apply(
        self, params: Any, normalizer: Normalizer, obs: Array
    ) -> tuple[Distribution, Float[Array, "*B"]]:
        """The action distribution and the value of raw observations, which may have any batch axes."""
        shape = self.spec.observation_shape
        batch = obs.shape[: obs.ndim - len(shape)]
        if obs.shape != batch + shape:
            raise ValueError(f"Expected observations of shape {shape}, or a batch of them, not {obs.shape}.")
        obs = obs.astype(self.dtype)
        if self.normalize_observations:
            obs = normalizer.normalize(obs)
        elif self.spec.observation_dtype == "uint8":
            obs *= 1 / 255
        inputs = obs.reshape(-1, *shape).astype(jnp.bfloat16 if self.bfloat16 else self.dtype)
        heads = self.network.apply({"params": params}, self.spec.unpacked(inputs))
        outputs, value = (x.astype(self.dtype) for x in heads)
        outputs, value = probe((outputs.reshape(*batch, -1), value.reshape(batch)), "policy")
        if self.spec.discrete:
            return Categorical(outputs), value
        return TanhGaussian.from_outputs(outputs, self.noise), value


@dataclasses.dataclass(frozen=True, eq=False)
class AgentPolicy(Policy):
    """Samples from an agent's distribution. It has no memory, and takes one observation or a batch."""

    agent: Agent
    params: Any = dataclasses.field(repr=False)
    normalizer: Normalizer = dataclasses.field(repr=False)

    def act(self, carry: Any, obs: Any, key: PRNGKeyArray | None = None) -> tuple[Any, Array]:
        return self.act_with_log_prob(carry, obs, key)[:2]

    def act_with_log_prob(
        self, carry: Any, obs: Any, key: PRNGKeyArray | None = None
    ) -> tuple[Any, Array, Array, Array]:
        # Outside `jax.enable_x64`, a float64 policy computes in float32.
        agent = dataclasses.replace(self.agent, dtype=jax.dtypes.canonicalize_dtype(self.agent.dtype).name)
        distribution, _ = agent.apply(self.params, self.normalizer, agent.spec.packed(obs))
        sample = distribution.mode() if key is None else distribution.sample(key)
        return carry, agent.spec.scaled(distribution.action(sample)), sample, distribution.log_prob(sample)
