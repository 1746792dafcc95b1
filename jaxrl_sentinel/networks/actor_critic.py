"""A policy and a value function behind one `(init, apply)` pair."""

import flax.linen as nn
from jaxtyping import Array, Float

from jaxrl_sentinel.networks.mlp import MLP


class ActorCritic(nn.Module):
    """Two separate perceptrons. Under `jit`, a caller that ignores one output does not pay for it."""

    policy_outputs: int
    policy_hidden_sizes: tuple[int, ...]
    value_hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(
        self, obs: Float[Array, "*B features"]
    ) -> tuple[Float[Array, "*B outputs"], Float[Array, "*B"]]:
        outputs = MLP(self.policy_hidden_sizes, self.policy_outputs, head_scale=0.01, name="policy")(obs)
        return outputs, MLP(self.value_hidden_sizes, 1, name="value")(obs)[..., 0]
