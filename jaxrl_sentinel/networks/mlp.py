"""Multilayer perceptrons."""

import flax.linen as nn
from jaxtyping import Array, Float


class MLP(nn.Module):
    """Swish layers and a linear head, with float32 weights whatever the input's type."""

    hidden_sizes: tuple[int, ...]
    outputs: int
    head_scale: float = 1.0
    """A small head makes a new policy all but ignore its observations, however they are scaled."""

    @nn.compact
    def __call__(self, x: Float[Array, "*B features"]) -> Float[Array, "*B outputs"]:
        for layer, size in enumerate(self.hidden_sizes):
            x = nn.swish(
                nn.Dense(size, kernel_init=nn.initializers.lecun_uniform(), name=f"hidden_{layer}")(x)
            )
        head = nn.initializers.variance_scaling(self.head_scale**2, "fan_in", "uniform")
        return nn.Dense(self.outputs, kernel_init=head, name="head")(x)
