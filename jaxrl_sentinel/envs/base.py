"""The protocol for environments that run on the device."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray


def is_privileged(key: str) -> bool:
    """Whether only the value function may see this entry of an observation."""
    return key.startswith("privileged")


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
    parts: Any = None
    """If the observation is a dictionary, its shapes by key. It travels as one vector, in this order."""

    @property
    def policy_outputs(self) -> int:
        """A logit for each choice, or a mean and a scale for each dimension."""
        return self.action_size * (1 if self.discrete else 2)

    def packed(self, obs: Any) -> Array:
        """Privileged entries may be missing, since the policy does not read them."""
        if not isinstance(obs, Mapping):
            return jnp.asarray(obs)
        parts = self.parts or {}
        if not parts or (missing := [key for key in parts if key not in obs and not is_privileged(key)]):
            raise ValueError(
                f"The observation lacks {missing}." if parts else "The observation must be an array."
            )
        given = {key: jnp.asarray(obs[key]) for key in parts if key in obs}
        batch = next(x.shape[: x.ndim - len(parts[key])] for key, x in given.items())
        for key, x in given.items():
            if x.shape != (*batch, *parts[key]):
                raise ValueError(
                    f"The observation's {key!r} must have the shape {(*batch, *parts[key])}, not {x.shape}."
                )
        flat = {key: (*batch, math.prod(shape)) for key, shape in parts.items()}
        return jnp.concatenate([given.get(key, jnp.zeros(flat[key])).reshape(flat[key]) for key in parts], -1)

    def unpacked(self, obs: Float[Array, "N *observation"]) -> Any:
        if self.parts is None:
            return obs
        ends = itertools.accumulate(map(math.prod, self.parts.values()))
        pieces = zip(self.parts.items(), jnp.split(obs, list(ends)[:-1], axis=-1), strict=True)
        return {key: piece.reshape(len(obs), *shape) for (key, shape), piece in pieces}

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
    """One environment as two pure functions. Batching, time limits and resets are the caller's job.

    If it has a `vmap`, that is used in place of JAX's.
    """

    @property
    def spec(self) -> Spec: ...

    def reset(self, key: PRNGKeyArray) -> tuple[Any, TimeStep]: ...

    def step(self, state: Any, action: Array) -> tuple[Any, TimeStep]: ...
