"""A policy and a value function behind one `(init, apply)` pair."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_sentinel.networks.mlp import MLP


class ActorCritic(nn.Module):
    """Two separate perceptrons. Under `jit`, a caller that ignores one output does not pay for it."""

    policy_outputs: int
    policy_hidden_sizes: tuple[int, ...]
    value_hidden_sizes: tuple[int, ...] | None
    """With None there is no value function, and every value is zero."""
    weight_dtype: str = "float32"

    @nn.compact
    def __call__(self, obs: Float[Array, "N *observation"]) -> tuple[Float[Array, "N A"], Float[Array, "N"]]:
        x = obs.reshape(len(obs), -1)
        outputs = MLP(self.policy_hidden_sizes, self.policy_outputs, 0.01, self.weight_dtype, name="policy")(
            x
        )
        if self.value_hidden_sizes is None:
            return outputs, jnp.zeros(len(x), x.dtype)
        return outputs, MLP(self.value_hidden_sizes, 1, 1.0, self.weight_dtype, name="value")(x)[:, 0]
