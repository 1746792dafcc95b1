"""What every rule works with. A value that varies has the environment axis after its variable's own axes."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import JaxprEqn

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.jaxprs import Atom, aval

SHORT = 4
"""An axis up to this long is taken apart, so that its pieces fuse with the arithmetic around them."""


class Memory:
    """Decides where XLA's fused kernels end, for the values of one jaxpr.

    Left alone, XLA computes a value again inside the kernel of each piece that is read from it, until the
    kernel is too tangled for SIMD. A layout constraint is the one fence that every supported version keeps on
    a CPU. This holds on to the values, so that their ids stay their own.
    """

    def __init__(self) -> None:
        self._stored: dict[int, tuple[Array, Array]] = {}
        self._pieces: dict[tuple[int, int], tuple[Array, list[Array]]] = {}

    def stored(self, x: Array) -> Array:
        """`x`, written to memory once."""
        if id(x) not in self._stored:
            floating = jnp.issubdtype(x.dtype, jnp.floating)
            kept = with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if floating else x
            self._stored[id(x)] = x, self.view(kept)
        return self._stored[id(x)][1]

    def view(self, part: Array) -> Array:
        """Notes that `part` is read straight from a stored value, and so needs no storing itself."""
        self._stored[id(part)] = part, part
        return part

    def holds(self, x: Array) -> bool:
        """Whether `x` is a stored value, or a view of one."""
        return id(x) in self._stored and self._stored[id(x)][1] is x

    def cheapest(self, x: Array) -> Array:
        """The stored copy of `x`, if there is one."""
        return self._stored.get(id(x), (x, x))[1]

    def pieces(self, x: Array, axis: int) -> list[Array]:
        """Slices of length one. As one split, their gradient is one concatenation and not a sum of pads."""
        if (id(x), axis) not in self._pieces:
            self._pieces[id(x), axis] = x, list(lax.split(x, [1] * x.shape[axis], axis))
        return self._pieces[id(x), axis][1]


class Site(NamedTuple):
    """One equation of an environment's jaxpr."""

    eqn: JaxprEqn
    lanes: int
    memory: Memory

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result, for all environments."""
        return (*aval(self.eqn.outvars[0]).shape, self.lanes)

    @property
    def last(self) -> int:
        """The result's environment axis."""
        return len(self.shape) - 1


def varies(x: Array, var: Atom) -> bool:
    return bool(jnp.ndim(x) > aval(var).ndim)


def spread(x: Array, shape: tuple[int, ...], lanes: int) -> Array:
    """`x`, which has `shape` in one environment, with a copy for each if it does not vary."""
    return x if jnp.ndim(x) > len(shape) else lax.broadcast_in_dim(x, (*shape, lanes), range(len(shape)))


def spread_each(values: Sequence[Array], variables: Sequence[Atom], lanes: int) -> list[Array]:
    """`spread`, for the values of a jaxpr's variables."""
    return [spread(x, aval(var).shape, lanes) for x, var in zip(values, variables, strict=True)]


def bind(eqn: JaxprEqn, *operands: Array, **changes: object) -> PyTree:
    return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
