"""SAC's two Q functions."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_sentinel.networks.actor_critic import ObsKeys, inputs
from jaxrl_sentinel.networks.mlp import MLP, Activation


class TwinQ(nn.Module):
    hidden_sizes: tuple[int, ...]
    obs_keys: ObsKeys
    activation: Activation
    layer_norm: bool

    @nn.compact
    def __call__(self, obs: Any, action: Float[Array, "N A"]) -> Float[Array, "2 N"]:
        x = jnp.hstack([inputs(obs, self.obs_keys)[1], action])
        critics = (
            MLP(self.hidden_sizes, 1, activation=self.activation, layer_norm=self.layer_norm, name=name)
            for name in ("first", "second")
        )
        return jnp.stack([critic(x)[:, 0] for critic in critics])
