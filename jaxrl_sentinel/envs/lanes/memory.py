"""Decides where XLA's fused kernels end.

Left alone, XLA computes a value again inside the kernel of each piece that is read from it, until the kernel
is too tangled for SIMD. A layout constraint is the one fence that every supported version keeps on a CPU.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint


class Memory:
    """For the values of one jaxpr. It holds on to them, so that their ids stay their own."""

    def __init__(self) -> None:
        self._stored: dict[int, tuple[jax.Array, jax.Array]] = {}
        self._pieces: dict[tuple[int, int], tuple[jax.Array, list[jax.Array]]] = {}

    def stored(self, x: jax.Array) -> jax.Array:
        """`x`, written to memory once."""
        if id(x) not in self._stored:
            floating = jnp.issubdtype(x.dtype, jnp.floating)
            kept = with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if floating else x
            self._stored[id(x)] = x, self.view(kept)
        return self._stored[id(x)][1]

    def view(self, part: jax.Array) -> jax.Array:
        """Notes that `part` is read straight from a stored value, and so needs no storing itself."""
        self._stored[id(part)] = part, part
        return part

    def pieces(self, x: jax.Array, axis: int) -> list[jax.Array]:
        """Slices of length one. As one split, their gradient is one concatenation and not a sum of pads."""
        if (id(x), axis) not in self._pieces:
            self._pieces[id(x), axis] = x, list(lax.split(x, [1] * x.shape[axis], axis))
        return self._pieces[id(x), axis][1]
