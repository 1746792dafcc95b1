"""Networks with a memory.

A recurrent network has `initial_carry`, and three methods for a batch of `N` environments: `encode`,
`remember` and `decode`. Only `remember` runs step by step. In training, the other two take a whole sequence
at once.
"""

from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_sentinel.envs.rows import repeat_rows
from jaxrl_sentinel.networks.actor_critic import ObsKeys, inputs
from jaxrl_sentinel.networks.images import channels_last
from jaxrl_sentinel.networks.mlp import MLP, Activation

CELLS = {"gru": nn.GRUCell, "lstm": nn.OptimizedLSTMCell}

Features = tuple[Float[Array, "N policy"], Float[Array, "N value"]]


class Recurrent(nn.Module):
    """One cell, which sees what the policy may see. Each head reads its output and the present features."""

    kind: Literal["gru", "lstm"]
    size: int
    policy_outputs: int
    policy_hidden_sizes: tuple[int, ...] = ()
    value_hidden_sizes: tuple[int, ...] = ()
    make_torso: Callable[[Activation], nn.Module] | None = None
    """For images."""
    obs_keys: ObsKeys = (None, None)
    activation: Activation = "auto"
    constant_scale: bool = False

    def setup(self) -> None:
        self.torso = self.make_torso and self.make_torso(self.activation)
        self.cell = CELLS[self.kind](self.size)
        self.policy = MLP(
            self.policy_hidden_sizes,
            self.policy_outputs,
            0.01,
            activation=self.activation,
            constant_scale=self.constant_scale,
        )
        self.value = MLP(self.value_hidden_sizes, 1, activation=self.activation)

    def initial_carry(self) -> Any:
        zeros = jnp.zeros(self.size, jnp.float32)
        return (zeros, zeros) if self.kind == "lstm" else zeros

    def encode(self, obs: Any) -> Features:
        return inputs(self.torso(channels_last(obs)) if self.torso else obs, self.obs_keys)

    def remember(self, carry: Any, features: Features) -> tuple[Any, Float[Array, "N size"]]:
        return self.cell(carry, features[0])

    def decode(self, features: Features, memory: Array) -> tuple[Float[Array, "N A"], Float[Array, "N"]]:
        for_policy, for_value = (jnp.hstack([x, memory.astype(x.dtype)]) for x in features)
        return self.policy(for_policy), self.value(for_value)[:, 0]


def is_recurrent(module: nn.Module) -> bool:
    return hasattr(module, "initial_carry")


def one_step(module: Any, carry: Any, obs: Any) -> tuple[Any, tuple[Array, Array]]:
    """A `method` for `module.apply`. It gives the next carry, and the policy's outputs with the value."""
    carry, memory = module.remember(carry, features := module.encode(obs))
    return carry, module.decode(features, memory)


def two_steps(module: Any, obs: Any) -> tuple[Array, Array]:
    """A `method` that starts an episode, and so takes and returns what a network with no memory does."""
    carry = repeat_rows(module.initial_carry(), len(jax.tree.leaves(obs)[0]))
    return one_step(module, one_step(module, carry, obs)[0], obs)[1]
