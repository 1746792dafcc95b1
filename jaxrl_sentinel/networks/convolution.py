"""A convolution whose gradient stays fast inside a loop on the CPU.

XLA's CPU kernel takes one layout. JAX's own gradient uses others, which XLA converts only outside loops, so
in a scan over minibatches it falls back to code that is over ten times slower. This gradient is the same
sum, written in that one layout.
"""

import functools
from typing import Any

import jax
from jax import lax
from jaxtyping import Array, Float

_convolve = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def convolution(x: Array, kernel: Array, strides: tuple[int, int], padding: str, **_: Any) -> Array:
    """Stands in for `lax.conv_general_dilated` in a plain `flax.linen.Conv`."""
    pads = tuple(lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding))
    return (_on_cpu if jax.default_backend() == "cpu" else _convolve)(x, kernel, strides, pads)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _on_cpu(x: Float[Array, "N H W I"], kernel: Float[Array, "h w I O"], strides: Any, pads: Any) -> Array:
    return _convolve(x, kernel, strides, pads)


def _forward(x: Array, kernel: Array, strides: Any, pads: Any) -> tuple[Array, tuple[Array, Array]]:
    return _convolve(x, kernel, strides, pads), (x, kernel)


def _backward(strides: Any, pads: Any, saved: tuple[Array, Array], pull: Array) -> tuple[Array, Array]:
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


_on_cpu.defvjp(_forward, _backward)
