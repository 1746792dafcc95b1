"""Multilayer perceptrons."""

import functools
from collections.abc import Callable
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_sentinel.networks import matmul

Activation = Literal["auto", "swish", "relu", "tanh", "elu", "gelu"]


def function_of(activation: Activation, auto: Activation) -> Callable[[Array], Array]:
    return getattr(nn, auto if activation == "auto" else activation)


class MLP(nn.Module):
    """Hidden layers and a linear head. The weights' type does not depend on the input's."""

    hidden_sizes: tuple[int, ...]
    outputs: int
    head_scale: float = 1.0
    """A small head makes a new policy all but ignore its observations, however they are scaled."""
    weight_dtype: str = "float32"
    activation: Activation = "auto"
    layer_norm: bool = False
    constant_scale: bool = False
    """The second half of the outputs, which is a Gaussian's log scale, is learned but ignores the input."""

    @nn.compact
    def __call__(self, x: Float[Array, "*B features"]) -> Float[Array, "*B outputs"]:
        weights = jax.dtypes.canonicalize_dtype(self.weight_dtype)
        dense = functools.partial(
            nn.Dense, dtype=x.dtype, param_dtype=weights, dot_general=matmul.dot_general
        )
        for layer, size in enumerate(self.hidden_sizes):
            x = dense(size, kernel_init=nn.initializers.lecun_uniform(), name=f"hidden_{layer}")(x)
            if self.layer_norm:
                x = nn.LayerNorm(dtype=x.dtype, param_dtype=weights, name=f"norm_{layer}")(x)
            x = function_of(self.activation, auto="swish")(x)
        head = nn.initializers.variance_scaling(self.head_scale**2, "fan_in", "uniform")
        if not self.constant_scale:
            return dense(self.outputs, kernel_init=head, name="head")(x)
        loc = dense(self.outputs // 2, kernel_init=head, name="head")(x)
        log_scale = self.param("log_scale", nn.initializers.zeros, loc.shape[-1:], weights)
        return jnp.concatenate([loc, jnp.broadcast_to(log_scale.astype(loc.dtype), loc.shape)], -1)
