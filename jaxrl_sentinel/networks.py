"""Flax modules for a policy and a value function. Algorithms see only their `init` and `apply`.

A recurrent network has `initial_carry`, and three methods for a batch of `N` environments: `encode`,
`remember` and `decode`. Only `remember` runs step by step. In training, the other two take a whole sequence
at once.
"""

import functools
from collections.abc import Callable
from itertools import filterfalse
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.packing import is_privileged
from jaxrl_sentinel.envs.rows import repeat_rows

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
        dense = functools.partial(nn.Dense, dtype=x.dtype, param_dtype=weights, dot_general=dot_general)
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


ObsKeys = tuple[str | None, str | None]
"""The one entry of a dictionary that the policy reads, and the one that the value function reads."""


def inputs(obs: PyTree, keys: ObsKeys) -> tuple[Float[Array, "N policy"], Float[Array, "N value"]]:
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
    def __call__(self, obs: PyTree) -> tuple[Float[Array, "N A"], Float[Array, "N"]]:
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


_RELU_INIT = nn.initializers.he_uniform()


class NatureCNN(nn.Module):
    """Mnih et al., 2015."""

    SMALLEST_SIDE = 36
    activation: Activation = "auto"

    @nn.compact
    def __call__(self, images: Float[Array, "N *image"]) -> Float[Array, "N features"]:
        x, activate = channels_last(images), function_of(self.activation, auto="relu")
        for channels, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            conv = _conv(channels, (size, size), stride, "VALID", dtype=x.dtype, kernel_init=_RELU_INIT)
            x = activate(conv(x))
        return activate(nn.Dense(512, dtype=x.dtype, kernel_init=_RELU_INIT)(x.reshape(len(x), -1)))


class ImpalaResNet(nn.Module):
    """The large network of Espeholt et al., 2018, up to its LSTM."""

    activation: Activation = "auto"

    @nn.compact
    def __call__(self, images: Float[Array, "N *image"]) -> Float[Array, "N features"]:
        x, activate = channels_last(images), function_of(self.activation, auto="relu")
        for channels in (16, 32, 32):
            conv = functools.partial(_conv, channels, (3, 3), dtype=x.dtype)
            x = nn.max_pool(conv()(x), (3, 3), (2, 2), "SAME")
            for _ in range(2):
                x += conv()(activate(conv()(activate(x))))
        return activate(nn.Dense(256, dtype=x.dtype)(activate(x).reshape(len(x), -1)))


class BoardCNN(nn.Module):
    """A small network, for a board or for a dictionary that has some.

    Each board has a convolution, and the other entries join them at the dense layer.
    """

    activation: Activation = "auto"

    @nn.compact
    def __call__(self, obs: PyTree) -> Float[Array, "N features"]:
        activate, features = function_of(self.activation, auto="relu"), []
        for x in jax.tree.leaves(obs):
            if is_board(x.shape[1:]):
                strides = [-(-side // 16) for side in x.shape[1:3]]  # a large board is no more work
                window = [2 + stride for stride in strides]
                x = activate(_conv(16, window, strides, "VALID", dtype=x.dtype, kernel_init=_RELU_INIT)(x))
            features.append(x.reshape(len(x), -1))
        return activate(nn.Dense(128, dtype=x.dtype, kernel_init=_RELU_INIT)(jnp.hstack(features)))


TORSOS = {"nature": NatureCNN, "impala": ImpalaResNet, "board": BoardCNN}


class SharedTorso(nn.Module):
    """For images. The policy and the value share one torso."""

    torso: Callable[..., nn.Module]
    policy_outputs: int
    activation: Activation = "auto"
    constant_scale: bool = False

    @nn.compact
    def __call__(self, obs: Float[Array, "N *image"]) -> tuple[Float[Array, "N A"], Float[Array, "N"]]:
        features = self.torso(self.activation, name="torso")(obs)
        policy = MLP((), self.policy_outputs, 0.01, constant_scale=self.constant_scale, name="policy")
        return policy(features), MLP((), 1, name="value")(features)[:, 0]


def is_board(shape: tuple[int, ...]) -> bool:
    """Whether an array of this shape can be read as `[height, width, channels]`."""
    return len(shape) == 3 and min(shape[:2]) >= 4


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

    def initial_carry(self) -> PyTree:
        zeros = jnp.zeros(self.size, jnp.float32)
        return (zeros, zeros) if self.kind == "lstm" else zeros

    def encode(self, obs: PyTree) -> Features:
        return inputs(self.torso(obs) if self.torso else obs, self.obs_keys)

    def remember(self, carry: PyTree, features: Features) -> tuple[PyTree, Float[Array, "N size"]]:
        return self.cell(carry, features[0])

    def decode(self, features: Features, memory: Array) -> tuple[Float[Array, "N A"], Float[Array, "N"]]:
        for_policy, for_value = (jnp.hstack([x, memory.astype(x.dtype)]) for x in features)
        return self.policy(for_policy), self.value(for_value)[:, 0]


def is_recurrent(module: nn.Module) -> bool:
    return hasattr(module, "initial_carry")


def one_step(module: Recurrent, carry: PyTree, obs: PyTree) -> tuple[PyTree, tuple[Array, Array]]:
    """A `method` for `module.apply`. It gives the next carry, and the policy's outputs with the value."""
    features = module.encode(obs)
    carry, memory = module.remember(carry, features)
    return carry, module.decode(features, memory)


def two_steps(module: Recurrent, obs: PyTree) -> tuple[Array, Array]:
    """A `method` that starts an episode, and so takes and returns what a network with no memory does."""
    carry = repeat_rows(module.initial_carry(), len(jax.tree.leaves(obs)[0]))
    return one_step(module, one_step(module, carry, obs)[0], obs)[1]


_NARROW = 4


def dot_general(x: Array, weights: Array, axes: lax.DotDimensionNumbers, **options: Any) -> Array:
    """The product of a `flax.linen.Dense`, with a derivative that is quicker on a CPU.

    The weights' gradient is `x.T @ g`. XLA leaves a product with a transposed left side to a library that
    takes twice as long, so the derivative here transposes `x` first. For a narrow layer, such as a head, it
    is `(g.T @ x).T`, which transposes less and has rows long enough for SIMD.
    """
    if jax.default_backend() == "cpu" and x.ndim == 2:
        return _matmul(x, weights)
    return lax.dot_general(x, weights, axes, **options)


@jax.custom_jvp
def _matmul(x: Float[Array, "N in"], weights: Float[Array, "in out"]) -> Float[Array, "N out"]:
    return x @ weights


def _from_weights(tangent: Array, _: Array, x: Array, weights: Array) -> Array:
    fence, (inputs, outputs) = lax.optimization_barrier, weights.shape
    if outputs * _NARROW <= inputs:
        return fence(lax.dot_general(fence(tangent.T), x, (([1], [1]), ([], [])))).T
    return lax.dot_general(fence(x.T), tangent, (([0], [0]), ([], [])))


_matmul.defjvps(lambda tangent, _, x, weights: tangent @ weights, _from_weights)


_Strides = tuple[int, int]
_Pads = tuple[tuple[int, int], ...]

_convolve = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def convolution(x: Array, kernel: Array, strides: _Strides, padding: str, **_: object) -> Array:
    """The convolution of a plain `flax.linen.Conv`, with a gradient that stays fast inside a loop on a CPU.

    XLA's CPU kernel takes one layout. JAX's own gradient uses others, which XLA converts only outside loops,
    so in a scan over minibatches it falls back to code that is over ten times slower. This gradient is the
    same sum, written in that one layout.
    """
    pads = tuple(lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding))
    return (_convolve_on_cpu if jax.default_backend() == "cpu" else _convolve)(x, kernel, strides, pads)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve_on_cpu(
    x: Float[Array, "N H W I"], kernel: Float[Array, "h w I O"], strides: _Strides, pads: _Pads
) -> Array:
    return _convolve(x, kernel, strides, pads)


def _forward(x: Array, kernel: Array, strides: _Strides, pads: _Pads) -> tuple[Array, tuple[Array, Array]]:
    return _convolve(x, kernel, strides, pads), (x, kernel)


def _backward(strides: _Strides, pads: _Pads, saved: tuple[Array, Array], pull: Array) -> tuple[Array, Array]:
    x, kernel = saved
    x_pads, kernel_pads = [], []
    for axis, (stride, (before, _)) in enumerate(zip(strides, pads, strict=True)):
        size, window, spread = x.shape[axis + 1], kernel.shape[axis], (pull.shape[axis + 1] - 1) * stride + 1
        x_pads.append((window - 1 - before, size + before - spread))
        kernel_pads.append((before, spread + window - 1 - before - size))
    to_x = _convolve(pull, kernel[::-1, ::-1].swapaxes(2, 3), (1, 1), x_pads, lhs_dilation=strides)
    # For the kernel, the batch is what is summed over, so it trades places with the channels.
    to_kernel = _convolve(
        x.swapaxes(0, 3), pull.transpose(1, 2, 0, 3), (1, 1), kernel_pads, rhs_dilation=strides
    )
    return to_x, to_kernel.transpose(1, 2, 0, 3)


_convolve_on_cpu.defvjp(_forward, _backward)
_conv = functools.partial(nn.Conv, conv_general_dilated=convolution)
