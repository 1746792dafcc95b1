"""A policy and a value function behind one `(init, apply)` pair."""

import functools
from itertools import filterfalse
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_sentinel.envs.packing import is_privileged
from jaxrl_sentinel.networks.mlp import MLP, Activation

ObsKeys = tuple[str | None, str | None]
"""The one entry of a dictionary that the policy reads, and the one that the value function reads."""


def inputs(obs: Any, keys: ObsKeys) -> tuple[Float[Array, "N policy"], Float[Array, "N value"]]:
    """Without a key, the policy reads the entries that are not privileged, and the value reads all."""
    entries = obs if isinstance(obs, dict) else {"": obs}
    flat = {key: entry.reshape(len(entry), -1) for key, entry in entries.items()}
    policy_key, value_key = keys
    seen = [flat[key] for key in ([policy_key] if policy_key else filterfalse(is_privileged, flat))]
    return jnp.hstack(seen), flat[value_key] if value_key else jnp.hstack(list(flat.values()))


class ActorCritic(nn.Module):
    """Two separate perceptrons. Under `jit`, a caller that ignores one output does not pay for it."""

    policy_outputs: int
    policy_hidden_sizes: tuple[int, ...]
    value_hidden_sizes: tuple[int, ...] | None
    """With None there is no value function, and every value is zero."""
    weight_dtype: str = "float32"
    obs_keys: ObsKeys = (None, None)
    activation: Activation = "auto"
    constant_scale: bool = False

    @nn.compact
    def __call__(self, obs: Any) -> tuple[Float[Array, "N A"], Float[Array, "N"]]:
        for_policy, for_value = inputs(obs, self.obs_keys)
        mlp = functools.partial(MLP, weight_dtype=self.weight_dtype, activation=self.activation)
        outputs = mlp(
            self.policy_hidden_sizes,
            self.policy_outputs,
            0.01,
            constant_scale=self.constant_scale,
            name="policy",
        )(for_policy)
        if self.value_hidden_sizes is None:
            return outputs, jnp.zeros(len(outputs), outputs.dtype)
        return outputs, mlp(self.value_hidden_sizes, 1, name="value")(for_value)[:, 0]
