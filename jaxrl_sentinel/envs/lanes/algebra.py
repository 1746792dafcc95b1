"""Sums, products and factorisations of small matrices, written out as arithmetic on whole lanes.

XLA would hand each to a library, which takes one environment's matrix at a time and fuses with nothing.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_sentinel.envs.lanes.fused_sum import WRITTEN_OUT, broadcast, fused_sum
from jaxrl_sentinel.envs.lanes.site import SHORT, Site, spread_each, varies
from jaxrl_sentinel.jaxprs import aval

_MOST_TERMS, _MOST_ROWS = 256, 40
"""Larger sums and matrices are left to the libraries, since writing them out lengthens compilation."""
_FUSED_TERMS = 32
"""XLA writes the terms of a longer reduction to memory first."""
_LARGE_PRODUCT = 64
"""With this many entries, the factors of 32 terms would not stay in the fastest cache."""


def total(site: Site, x: Array) -> Array | None:
    axes = site.eqn.params["axes"]
    if not axes or not all(_is_small(site, x.shape[axis], _MOST_TERMS) for axis in axes):
        return None
    for axis in sorted(axes, reverse=True):
        others = [other for other in range(x.ndim) if other != axis]
        x = _sum(site, _blocks(site, x, axis, others, _FUSED_TERMS))
    return x


def product(site: Site, left: Array, right: Array) -> Array | None:
    (summed, batched), dtype = site.eqn.params["dimension_numbers"], aval(site.eqn.outvars[0]).dtype
    if len(summed[0]) != 1 or not _is_small(site, jnp.shape(left)[summed[0][0]], _MOST_TERMS):
        return None
    size = WRITTEN_OUT if math.prod(site.shape[:-1]) >= _LARGE_PRODUCT else _FUSED_TERMS
    factors, position = [], len(batched[0])
    for x, var, (axis,), batch in zip((left, right), site.eqn.invars, summed, batched, strict=True):
        free = [i for i in range(aval(var).ndim) if i != axis and i not in batch]
        others = [*batch, *free, *range(aval(var).ndim, jnp.ndim(x))]
        places = [*range(len(batch)), *range(position, position + len(free)), site.last][: len(others)]
        whole = jnp.asarray(site.memory.stored(x) if varies(x, var) else x, dtype)
        blocks, axes = _blocks(site, whole, axis, others, size), [0, *(place + 1 for place in places)]
        widen = broadcast if whole.shape[axis] > SHORT else lax.broadcast_in_dim
        factors.append([widen(block, (len(block), *site.shape), axes) for block in blocks])
        position += len(free)
    return _sum(site, list(map(lax.mul, *factors)))


def _blocks(site: Site, x: Array, axis: int, others: list[int], size: int) -> list[Array]:
    """The terms along `axis`, in blocks that have it first and then the `others`. A few terms come singly."""
    terms = x.shape[axis]
    if terms <= SHORT:
        blocks = site.memory.pieces(x, axis)
    else:
        blocks = jnp.split(site.memory.stored(x), list(range(size, terms, size)), axis)
    return [lax.transpose(block, [axis, *others]) for block in blocks]


def _sum(site: Site, blocks: list[Array]) -> Array:
    if len(blocks[0]) == 1:
        return functools.reduce(lax.add, (lax.squeeze(x, [0]) for x in blocks))
    so_far = site.memory.stored(fused_sum(blocks[0]))
    for block in blocks[1:]:
        so_far = site.memory.stored(so_far + fused_sum(block))
    return so_far


def cholesky(site: Site, matrix: Array) -> Array | None:
    """Each column from those before it, and the roots last. As in JAX, all is NaN if there is no factor."""
    size, stored = len(matrix), site.memory.stored
    if matrix.ndim != 3 or not _is_small(site, size, _MOST_ROWS):
        return None
    matrix, columns, inverses = stored(matrix), list[Array](), list[Array]()
    for j in range(size):
        earlier = (x[j - k :] * (x[j - k] * inverses[k]) for k, x in enumerate(columns))
        columns.append(stored(functools.reduce(jnp.subtract, earlier, matrix[j:, j])))
        inverses.append(stored(1 / columns[j][0]))
    packed, starts = stored(jnp.concatenate(columns)), np.cumsum([0, *range(size, 1, -1)])
    pivots = packed[starts]
    scales = stored(lax.rsqrt(jnp.where((pivots <= 0).any(0), -1, pivots)))
    row, column = np.indices((size, size))
    entries = packed[starts[column] + np.maximum(row - column, 0)]
    return stored(jnp.where((row >= column)[..., None], entries, 0) * scales)


def triangular_solve(site: Site, *operands: Array) -> Array | None:
    """By substitution, a few unknowns at a time."""
    (matrix, rest), options = spread_each(operands, site.eqn.invars, site.lanes), site.eqn.params
    size, stored = len(matrix), site.memory.stored
    plain = matrix.ndim == 3 and options["left_side"] and not options["unit_diagonal"]
    if not plain or not _is_small(site, size, _MOST_ROWS):
        return None
    matrix, rest = stored(matrix), stored(rest)
    inverses = stored(1 / matrix[np.diag_indices(size)])
    matrix = matrix.swapaxes(0, 1) if options["transpose_a"] else matrix
    upwards = options["lower"] == options["transpose_a"]
    if upwards:
        matrix, rest, inverses = matrix[::-1, ::-1], rest[::-1], inverses[::-1]
    blocks = []
    for start in range(0, size, SHORT):
        rows, unknowns = range(start, min(start + SHORT, size)), list[Array]()
        for row in rows:
            known = (matrix[row, k] * x for k, x in zip(rows, unknowns, strict=False))
            unknowns.append(functools.reduce(jnp.subtract, known, rest[row - start]) * inverses[row])
        blocks.append(stored(jnp.stack(unknowns)))
        known = (matrix[rows.stop :, k, None] * blocks[-1][k - start] for k in rows)
        rest = stored(functools.reduce(jnp.subtract, known, rest[len(rows) :]))
    solution = stored(jnp.concatenate(blocks))
    return site.memory.view(solution[::-1] if upwards else solution)


def _is_small(site: Site, size: int, limit: int) -> bool:
    """Types narrower than float32 are left to XLA, which sums them in a wider one."""
    return aval(site.eqn.outvars[0]).dtype in (jnp.float32, jnp.float64) and 0 < size <= limit
