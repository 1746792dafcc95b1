"""Networks for images, in which the policy and the value share one torso."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_sentinel.networks.convolution import convolution
from jaxrl_sentinel.networks.mlp import MLP, Activation, function_of

_RELU_INIT = nn.initializers.he_uniform()
_conv = functools.partial(nn.Conv, conv_general_dilated=convolution)


class NatureCNN(nn.Module):
    """Mnih et al., 2015."""

    SMALLEST_SIDE = 36
    activation: Activation = "auto"

    @nn.compact
    def __call__(self, x: Float[Array, "N H W C"]) -> Float[Array, "N features"]:
        activate = function_of(self.activation, auto="relu")
        for channels, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            x = activate(
                _conv(channels, (size, size), stride, "VALID", dtype=x.dtype, kernel_init=_RELU_INIT)(x)
            )
        return activate(nn.Dense(512, dtype=x.dtype, kernel_init=_RELU_INIT)(x.reshape(len(x), -1)))


class ImpalaResNet(nn.Module):
    """The large network of Espeholt et al., 2018, up to its LSTM."""

    activation: Activation = "auto"

    @nn.compact
    def __call__(self, x: Float[Array, "N H W C"]) -> Float[Array, "N features"]:
        activate = function_of(self.activation, auto="relu")
        for channels in (16, 32, 32):
            conv = functools.partial(_conv, channels, (3, 3), dtype=x.dtype)
            x = nn.max_pool(conv()(x), (3, 3), (2, 2), "SAME")
            for _ in range(2):
                x += conv()(activate(conv()(activate(x))))
        return activate(nn.Dense(256, dtype=x.dtype)(activate(x).reshape(len(x), -1)))


TORSOS = {"nature": NatureCNN, "impala": ImpalaResNet}


class SharedTorso(nn.Module):
    torso: Callable[..., nn.Module]
    policy_outputs: int
    activation: Activation = "auto"
    constant_scale: bool = False

    @nn.compact
    def __call__(self, obs: Float[Array, "N *image"]) -> tuple[Float[Array, "N A"], Float[Array, "N"]]:
        features = self.torso(self.activation, name="torso")(channels_last(obs))
        outputs = MLP((), self.policy_outputs, 0.01, constant_scale=self.constant_scale, name="policy")(
            features
        )
        return outputs, MLP((), 1, name="value")(features)[:, 0]


def channels_last(images: Float[Array, "N *image"]) -> Float[Array, "N H W C"]:
    """The channels are at whichever end is shorter: first in EnvPool's frames, and last in Gymnasium's."""
    if images.ndim == 3:
        return images[..., None]
    return jnp.moveaxis(images, 1, -1) if images.shape[1] < images.shape[-1] else images


def shortest_side(shape: tuple[int, ...]) -> int:
    """Of an image of this shape, or 0 if no image has it."""
    if len(shape) == 3:
        return min(shape[1], max(shape[0], shape[2]))
    return min(shape) if len(shape) == 2 else 0
