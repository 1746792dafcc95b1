"""From raw observations to an action distribution and a value."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrl_sentinel.algorithms.state import AXIS
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.rl.distributions import Categorical, Distribution, TanhGaussian
from jaxrl_sentinel.rl.statistics import Normalizer, moments
from jaxrl_sentinel.sentinel.probe import probe

Policy = Callable[..., Array]
"""`policy(obs)` gives the likeliest action, and `policy(obs, key)` draws one. Observations may be batched."""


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

    def policy(self, params: Any, normalizer: Normalizer) -> Policy:
        def policy(obs: Any, key: PRNGKeyArray | None = None) -> Array:
            # Outside `jax.enable_x64`, a float64 policy computes in float32.
            agent = dataclasses.replace(self, dtype=jax.dtypes.canonicalize_dtype(self.dtype).name)
            distribution, _ = agent.apply(params, normalizer, self.spec.packed(obs))
            sample = distribution.mode() if key is None else distribution.sample(key)
            return self.spec.scaled(distribution.action(sample))

        return policy
