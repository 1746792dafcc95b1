"""A policy and a value function behind one `(init, apply)` pair."""

from itertools import filterfalse
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_sentinel.envs.base import is_privileged
from jaxrl_sentinel.networks.mlp import MLP


class ActorCritic(nn.Module):
    """Two separate perceptrons. Under `jit`, a caller that ignores one output does not pay for it."""

    policy_outputs: int
    policy_hidden_sizes: tuple[int, ...]
    value_hidden_sizes: tuple[int, ...] | None
    """With None there is no value function, and every value is zero."""
    weight_dtype: str = "float32"
    obs_keys: tuple[str | None, str | None] = (None, None)
    """The one entry of a dictionary that the policy reads, and the one that the value function reads."""

    @nn.compact
    def __call__(self, obs: Any) -> tuple[Float[Array, "N A"], Float[Array, "N"]]:
        """Without a key, the policy reads the entries that are not privileged, and the value reads all."""
        entries = obs if isinstance(obs, dict) else {"": obs}
        flat = {key: entry.reshape(len(entry), -1) for key, entry in entries.items()}
        policy_key, value_key = self.obs_keys
        seen = jnp.hstack(
            [flat[key] for key in ([policy_key] if policy_key else filterfalse(is_privileged, flat))]
        )
        policy = MLP(self.policy_hidden_sizes, self.policy_outputs, 0.01, self.weight_dtype, name="policy")
        if self.value_hidden_sizes is None:
            return policy(seen), jnp.zeros(len(seen), seen.dtype)
        value = MLP(self.value_hidden_sizes, 1, 1.0, self.weight_dtype, name="value")
        return policy(seen), value(flat[value_key] if value_key else jnp.hstack(list(flat.values())))[:, 0]
