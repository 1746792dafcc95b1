"""A policy as a robot calls it: one array of observations, and one vector for any carry."""

import json
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.packing import is_privileged


class Interface:
    def __init__(self, policy: Policy, spec: Spec, obs_key: str | None, action_repeat: int = 1) -> None:
        """Of a dictionary, the input has the entry `obs_key`, or else those that are not privileged."""
        self.policy, self.spec, self._action_repeat = policy, spec, action_repeat
        self.initial_carry, self._unravel = ravel_pytree(policy.initial_carry())
        self._sizes = {key: math.prod(shape) for key, shape in (spec.parts or {}).items()}
        self._read = [key for key in self._sizes if (key == obs_key if obs_key else not is_privileged(key))]
        shape = (sum(self._sizes[key] for key in self._read),) if spec.parts else spec.observation_shape
        self.inputs, self.outputs = {"obs": jax.ShapeDtypeStruct(shape, spec.observation_dtype)}, ["action"]
        if self.initial_carry.size:
            self.inputs["carry"] = jax.ShapeDtypeStruct(self.initial_carry.shape, jnp.float32)
            self.outputs.append("next_carry")

    def __call__(self, obs: Array, *carry: Array) -> list[Array]:
        """The `outputs` from the `inputs`."""
        if self._sizes:
            cuts = np.cumsum([self._sizes[key] for key in self._read])[:-1]
            given = dict(zip(self._read, jnp.split(obs, cuts), strict=True))
            obs = jnp.concatenate([given.get(key, jnp.zeros(size)) for key, size in self._sizes.items()])
        return self.from_whole(obs, *carry)

    def from_whole(self, obs: Array, *carry: Array) -> list[Array]:
        """Likewise, from the observation as training had it."""
        if not carry:
            return [self.policy.act(self.policy.initial_carry(), obs)[1]]
        after, action = self.policy.act(self._unravel(carry[0].astype(self.initial_carry.dtype)), obs)
        return [action, ravel_pytree(after)[0].astype(jnp.float32)]

    def as_input(self, whole: np.ndarray) -> np.ndarray:
        """The part of a batch of observations that the model takes."""
        return (
            whole[:, np.repeat([key in self._read for key in self._sizes], list(self._sizes.values()))]
            if self._sizes
            else whole
        )

    def metadata(self) -> dict[str, str]:
        """What a caller needs to know beyond the shapes, as JSON."""
        facts: dict[str, Any] = {
            "obs_entries": {key: self._sizes[key] for key in self._read},
            "one_hot": self.spec.choices,
            "initial_carry": self.initial_carry.tolist(),
            "action_repeat": self._action_repeat if self._action_repeat > 1 else None,
        }
        return {name: json.dumps(value) for name, value in facts.items() if value}
