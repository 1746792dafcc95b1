"""One operation for many environments. Any without a rule goes through `jax.vmap`.

A value that varies has the environment axis after its variable's own axes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import JaxprEqn

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.lanes.fused_sum import broadcast, fused_sum
from jaxrl_sentinel.jaxprs import Atom, aval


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

    def pieces(self, x: Array, axis: int) -> list[Array]:
        """Slices of length one. As one split, their gradient is one concatenation and not a sum of pads."""
        if (id(x), axis) not in self._pieces:
            self._pieces[id(x), axis] = x, list(lax.split(x, [1] * x.shape[axis], axis))
        return self._pieces[id(x), axis][1]


SHORT = 4
"""An axis up to this long is taken apart, so that its pieces fuse with the arithmetic around them."""


Rule = Callable[..., Array | list[Array] | None]
"""It takes a `Site` and the operands, of which at least one varies. It gives None where it does not apply."""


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


_ELEMENTWISE = """abs add add_any and ceil clamp convert_element_type div eq exp floor ge gt integer_pow
    is_finite le log log1p logistic lt max min mul ne neg not or rem round rsqrt select_n sign sqrt square
    sub tanh xor"""
_COSTLY = "acos asin atan atan2 cos pow sin tan"
_ALONG_AXES = """argmax argmin concatenate copy cumsum reduce_and reduce_max reduce_min reduce_or reduce_prod
    rev split squeeze stack stop_gradient unstack"""


def apply(site: Site, operands: list[Array]) -> Array | list[Array]:
    rule = _RULES.get(site.eqn.primitive.name)
    result = None if rule is None else rule(site, *operands)
    if result is not None:
        return result
    axes = [-1 if varies(x, var) else None for x, var in zip(operands, site.eqn.invars, strict=True)]
    return jax.vmap(functools.partial(bind, site.eqn), axes, out_axes=-1)(*operands)


def _elementwise(site: Site, *operands: Array) -> Array:
    takes_scalars = site.eqn.primitive.name not in ("clamp", "select_n")

    def widened(x: Array, var: Atom) -> Array:
        if jnp.ndim(x) > site.last or (jnp.ndim(x) == 0 and takes_scalars):
            return x
        return lax.broadcast_in_dim(x, site.shape, [site.last] if varies(x, var) else range(jnp.ndim(x)))

    return bind(site.eqn, *map(widened, operands, site.eqn.invars))


def _costly(site: Site, *operands: Array) -> Array:
    """A call into the maths library for each element, which XLA would repeat for each use."""
    return site.memory.stored(_elementwise(site, *operands))


def _along_axes(site: Site, *operands: Array) -> Array | list[Array]:
    """Its parameters count axes from the front, so they hold as they are."""
    return bind(site.eqn, *spread_each(operands, site.eqn.invars, site.lanes))


def _broadcast(site: Site, x: Array) -> Array:
    return lax.broadcast_in_dim(x, site.shape, (*site.eqn.params["broadcast_dimensions"], site.last))


def _slice(site: Site, x: Array) -> Array:
    start, limit, strides = (site.eqn.params[name] for name in ("start_indices", "limit_indices", "strides"))
    x, cut = site.memory.stored(x), [axis for axis, size in enumerate(site.shape) if size != x.shape[axis]]
    if len(cut) == 1 and site.shape[cut[0]] == 1 and x.shape[cut[0]] <= SHORT:
        return site.memory.view(site.memory.pieces(x, cut[0])[start[cut[0]]])
    return site.memory.view(lax.slice(x, (*start, 0), (*limit, site.lanes), strides and (*strides, 1)))


def _transpose(site: Site, x: Array) -> Array:
    return lax.transpose(x, (*site.eqn.params["permutation"], site.last))


def _reshape(site: Site, x: Array) -> Array | None:
    return lax.reshape(x, site.shape) if site.eqn.params["dimensions"] is None else None


def _tile(site: Site, x: Array) -> Array:
    return bind(site.eqn, x, reps=(*site.eqn.params["reps"], 1))


def _pad(site: Site, x: Array, fill: Array) -> Array | None:
    return None if jnp.ndim(fill) else lax.pad(x, fill, (*site.eqn.params["padding_config"], (0, 0, 0)))


def _gather(site: Site, x: Array, indices: Array) -> Array | None:
    if varies(indices, site.eqn.invars[1]):
        return None
    axes, sizes = site.eqn.params["dimension_numbers"], (*site.eqn.params["slice_sizes"], site.lanes)
    axes = axes._replace(offset_dims=(*axes.offset_dims, site.last))
    return bind(site.eqn, site.memory.stored(x), indices, dimension_numbers=axes, slice_sizes=sizes)


def _dynamic_slice(site: Site, x: Array, *starts: Array) -> Array | None:
    """Each environment's own choice among a few rows is a selection. A gather would not use SIMD."""
    shape, sizes = aval(site.eqn.invars[0]).shape, site.eqn.params["slice_sizes"]
    cut = [axis for axis, size in enumerate(sizes) if size != shape[axis]]
    if len(cut) != 1 or sizes[cut[0]] != 1 or shape[cut[0]] > SHORT:
        return None
    which = jnp.broadcast_to(jnp.clip(starts[cut[0]], 0, shape[cut[0]] - 1), site.shape)
    return lax.select_n(which, *site.memory.pieces(spread(x, shape, site.lanes), cut[0]))


def _scatter(site: Site, x: Array, indices: Array, updates: Array) -> Array | None:
    if varies(indices, site.eqn.invars[1]):
        return None
    x = spread(x, site.shape[:-1], site.lanes)
    updates = spread(updates, aval(site.eqn.invars[2]).shape, site.lanes)
    axes = site.eqn.params["dimension_numbers"]
    axes = axes._replace(update_window_dims=(*axes.update_window_dims, updates.ndim - 1))
    return bind(site.eqn, x, indices, updates, dimension_numbers=axes)


# Sums, products and factorisations of small matrices are written out as arithmetic on whole lanes. XLA would
# hand each to a library, which takes one environment's matrix at a time and fuses with nothing.

_MOST_TERMS, _MOST_ROWS = 256, 32
"""Larger sums and matrices are left to the libraries, since writing them out lengthens compilation."""
_FUSED_TERMS = 32
"""XLA writes the terms of a longer reduction to memory first."""


def _sum(site: Site, x: Array) -> Array | None:
    axes = site.eqn.params["axes"]
    if len(axes) != 1 or not _is_small(site, x.shape[axes[0]], _MOST_TERMS):
        return None
    return _total(site, _blocks(site, x, axes[0], [axis for axis in range(x.ndim) if axis not in axes]))


def _dot(site: Site, left: Array, right: Array) -> Array | None:
    (summed, batched), dtype = site.eqn.params["dimension_numbers"], aval(site.eqn.outvars[0]).dtype
    if len(summed[0]) != 1 or not _is_small(site, jnp.shape(left)[summed[0][0]], _MOST_TERMS):
        return None
    factors, position = [], len(batched[0])
    for x, var, (axis,), batch in zip((left, right), site.eqn.invars, summed, batched, strict=True):
        free = [i for i in range(aval(var).ndim) if i != axis and i not in batch]
        others = [*batch, *free, *range(aval(var).ndim, jnp.ndim(x))]
        places = [*range(len(batch)), *range(position, position + len(free)), site.last][: len(others)]
        whole = jnp.asarray(site.memory.stored(x) if varies(x, var) else x, dtype)
        blocks, axes = _blocks(site, whole, axis, others), [0, *(place + 1 for place in places)]
        widen = broadcast if whole.shape[axis] > SHORT else lax.broadcast_in_dim
        factors.append([widen(block, (len(block), *site.shape), axes) for block in blocks])
        position += len(free)
    return _total(site, list(map(lax.mul, *factors)))


def _blocks(site: Site, x: Array, axis: int, others: list[int]) -> list[Array]:
    """The terms along `axis`, in blocks that have it first and then the `others`. A few terms come singly."""
    terms = x.shape[axis]
    if terms <= SHORT:
        blocks = site.memory.pieces(x, axis)
    else:
        blocks = jnp.split(site.memory.stored(x), list(range(_FUSED_TERMS, terms, _FUSED_TERMS)), axis)
    return [lax.transpose(block, [axis, *others]) for block in blocks]


def _total(site: Site, blocks: list[Array]) -> Array:
    sums = (site.memory.stored(fused_sum(x)) if len(x) > 1 else lax.squeeze(x, [0]) for x in blocks)
    return functools.reduce(lax.add, sums)


def _cholesky(site: Site, matrix: Array) -> Array | None:
    """One column at a time. As in JAX, all of it is NaN if the matrix is not positive definite."""
    size = len(matrix)
    if matrix.ndim != 3 or not _is_small(site, size, _MOST_ROWS):
        return None
    columns, pivots = [], []
    for done in range(size):
        matrix = site.memory.stored(matrix)
        pivot = matrix[:1, 0]
        pivots.append(pivot)
        column = site.memory.stored(matrix[:, 0] / lax.sqrt(pivot))
        columns.append(jnp.pad(column, ((done, 0), (0, 0))))
        matrix = matrix[1:, 1:] - column[1:, None] * column[None, 1:]
    return jnp.where((jnp.stack(pivots) <= 0).any(0), column, jnp.stack(columns, 1))  # by then it is NaN


def _triangular_solve(site: Site, *operands: Array) -> Array | None:
    """By substitution, one unknown at a time."""
    (matrix, rest), options = spread_each(operands, site.eqn.invars, site.lanes), site.eqn.params
    plain = matrix.ndim == 3 and options["left_side"] and not options["unit_diagonal"]
    size = len(matrix)
    if not plain or not _is_small(site, size, _MOST_ROWS):
        return None
    matrix, unknowns = site.memory.stored(matrix), []
    downwards = options["lower"] != options["transpose_a"]
    for row in range(size) if downwards else reversed(range(size)):
        column = (matrix[row] if options["transpose_a"] else matrix[:, row])[:, None]
        rest = site.memory.stored(rest)
        unknown = rest[0 if downwards else -1] / column[row]
        unknowns.append(unknown)
        rest = rest[1:] - column[row + 1 :] * unknown if downwards else rest[:-1] - column[:row] * unknown
    return jnp.stack(unknowns if downwards else unknowns[::-1])


def _is_small(site: Site, size: int, limit: int) -> bool:
    """Types narrower than float32 are left to XLA, which sums them in a wider one."""
    return aval(site.eqn.outvars[0]).dtype in (jnp.float32, jnp.float64) and 0 < size <= limit


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_COSTLY.split(), _costly),
    **dict.fromkeys(_ALONG_AXES.split(), _along_axes),
    "broadcast_in_dim": _broadcast,
    "cholesky": _cholesky,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "reduce_sum": _sum,
    "reshape": _reshape,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "slice": _slice,
    "tile": _tile,
    "transpose": _transpose,
    "triangular_solve": _triangular_solve,
}
