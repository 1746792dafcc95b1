"""Multilayer perceptrons."""

import functools

import flax.linen as nn
import jax
from jaxtyping import Array, Float


class MLP(nn.Module):
    """Swish layers and a linear head. The weights' type does not depend on the input's."""

    hidden_sizes: tuple[int, ...]
    outputs: int
    head_scale: float = 1.0
    """A small head makes a new policy all but ignore its observations, however they are scaled."""
    weight_dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Float[Array, "*B features"]) -> Float[Array, "*B outputs"]:
        weights = jax.dtypes.canonicalize_dtype(self.weight_dtype)
        dense = functools.partial(nn.Dense, dtype=x.dtype, param_dtype=weights)
        for layer, size in enumerate(self.hidden_sizes):
            x = nn.swish(dense(size, kernel_init=nn.initializers.lecun_uniform(), name=f"hidden_{layer}")(x))
        head = nn.initializers.variance_scaling(self.head_scale**2, "fan_in", "uniform")
        return dense(self.outputs, kernel_init=head, name="head")(x)
