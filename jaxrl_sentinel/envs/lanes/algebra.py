"""Sums, products and factorisations of small matrices, written out as arithmetic on whole lanes.

XLA would hand each to a library, which takes one environment's matrix at a time and fuses with nothing.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxrl_sentinel.envs.lanes.fused_sum import broadcast, fused_sum
from jaxrl_sentinel.envs.lanes.site import SHORT, Rule, Site, spread_each, varies

_MOST_TERMS, _MOST_ROWS = 256, 32
"""Larger sums and matrices are left to the libraries, since writing them out lengthens compilation."""
_FUSED_TERMS = 32
"""XLA writes the terms of a longer reduction to memory first."""


def _sum(site: Site, x: Any) -> Any:
    axes = site.eqn.params["axes"]
    if len(axes) != 1 or not _is_small(site, x.shape[axes[0]], _MOST_TERMS):
        return None
    return _total(site, _blocks(site, x, axes[0], [axis for axis in range(x.ndim) if axis not in axes]))


def _dot(site: Site, left: Any, right: Any) -> Any:
    (summed, batched), dtype = site.eqn.params["dimension_numbers"], site.eqn.outvars[0].aval.dtype
    if len(summed[0]) != 1 or not _is_small(site, jnp.shape(left)[summed[0][0]], _MOST_TERMS):
        return None
    factors, position = [], len(batched[0])
    for x, var, (axis,), batch in zip((left, right), site.eqn.invars, summed, batched, strict=True):
        free = [i for i in range(var.aval.ndim) if i != axis and i not in batch]
        others = [*batch, *free, *range(var.aval.ndim, jnp.ndim(x))]
        places = [*range(len(batch)), *range(position, position + len(free)), site.last][: len(others)]
        whole = jnp.asarray(site.memory.stored(x) if varies(x, var) else x, dtype)
        blocks, axes = _blocks(site, whole, axis, others), [0, *(place + 1 for place in places)]
        widen = broadcast if whole.shape[axis] > SHORT else lax.broadcast_in_dim
        factors.append([widen(block, (len(block), *site.shape), axes) for block in blocks])
        position += len(free)
    return _total(site, list(map(lax.mul, *factors)))


def _blocks(site: Site, x: Any, axis: int, others: list[int]) -> list[Any]:
    """The terms along `axis`, in blocks that have it first and then the `others`. A few terms come singly."""
    if (terms := x.shape[axis]) <= SHORT:
        blocks = site.memory.pieces(x, axis)
    else:
        blocks = jnp.split(site.memory.stored(x), list(range(_FUSED_TERMS, terms, _FUSED_TERMS)), axis)
    return [lax.transpose(block, [axis, *others]) for block in blocks]


def _total(site: Site, blocks: list[Any]) -> Any:
    sums = (site.memory.stored(fused_sum(x)) if len(x) > 1 else lax.squeeze(x, [0]) for x in blocks)
    return functools.reduce(lax.add, sums)


def _cholesky(site: Site, matrix: Any) -> Any:
    """One column at a time. As in JAX, all of it is NaN if the matrix is not positive definite."""
    if matrix.ndim != 3 or not _is_small(site, size := len(matrix), _MOST_ROWS):
        return None
    columns, pivots = [], []
    for done in range(size):
        matrix = site.memory.stored(matrix)
        pivots.append(pivot := matrix[:1, 0])
        column = site.memory.stored(matrix[:, 0] / lax.sqrt(pivot))
        columns.append(jnp.pad(column, ((done, 0), (0, 0))))
        matrix = matrix[1:, 1:] - column[1:, None] * column[None, 1:]
    return jnp.where((jnp.stack(pivots) <= 0).any(0), column, jnp.stack(columns, 1))  # by then it is NaN


def _triangular_solve(site: Site, *operands: Any) -> Any:
    """By substitution, one unknown at a time."""
    (matrix, rest), options = spread_each(operands, site.eqn.invars, site.lanes), site.eqn.params
    plain = matrix.ndim == 3 and options["left_side"] and not options["unit_diagonal"]
    if not plain or not _is_small(site, size := len(matrix), _MOST_ROWS):
        return None
    matrix, unknowns = site.memory.stored(matrix), []
    downwards = options["lower"] != options["transpose_a"]
    for row in range(size) if downwards else reversed(range(size)):
        column = (matrix[row] if options["transpose_a"] else matrix[:, row])[:, None]
        rest = site.memory.stored(rest)
        unknowns.append(unknown := rest[0 if downwards else -1] / column[row])
        rest = rest[1:] - column[row + 1 :] * unknown if downwards else rest[:-1] - column[:row] * unknown
    return jnp.stack(unknowns if downwards else unknowns[::-1])


def _is_small(site: Site, size: int, limit: int) -> bool:
    """Types narrower than float32 are left to XLA, which sums them in a wider one."""
    return site.eqn.outvars[0].aval.dtype in (jnp.float32, jnp.float64) and 0 < size <= limit


RULES: dict[str, Rule] = {
    "cholesky": _cholesky,
    "dot_general": _dot,
    "reduce_sum": _sum,
    "triangular_solve": _triangular_solve,
}
