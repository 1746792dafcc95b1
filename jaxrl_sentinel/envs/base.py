"""The protocol for environments that run on the device."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray


class Spec(NamedTuple):
    observation_shape: tuple[int, ...]
    action_size: int
    """The length of a continuous action in [-1, 1], or the number of discrete actions."""
    discrete: bool = False
    observation_dtype: str = "float32"
    """Or "uint8", which stays as it is until it is on the device."""
    low: Any = None
    high: Any = None
    """The bounds of the environment's own actions, as numbers or nested lists, if it has others."""

    @property
    def policy_outputs(self) -> int:
        """A logit for each choice, or a mean and a scale for each dimension."""
        return self.action_size * (1 if self.discrete else 2)

    def scaled(self, action: Array) -> Array:
        """An action in [-1, 1], or a choice counted from 0, as the environment takes it."""
        if self.low is None:
            return action
        if self.discrete:
            return action + self.low
        low, high = jnp.float32(self.low), jnp.float32(self.high)
        action = action.reshape(action.shape[:-1] + low.shape)
        return jnp.clip((low + high) / 2 + action * (high - low) / 2, low, high)


class TimeStep(NamedTuple):
    obs: Float[Array, "*observation"]
    reward: Float[Array, ""]
    terminated: Bool[Array, ""]
    metrics: dict[str, Float[Array, ""]]
    """Extra quantities, which evaluation sums over each episode."""


class Env(Protocol):
    """One environment as two pure functions. Batching, time limits and resets are the caller's job."""

    @property
    def spec(self) -> Spec: ...

    def reset(self, key: PRNGKeyArray) -> tuple[Any, TimeStep]: ...

    def step(self, state: Any, action: Array) -> tuple[Any, TimeStep]: ...
