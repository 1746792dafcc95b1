"""Operations on the rows of a batch, where each row is one environment."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

Tree = TypeVar("Tree")


def finite_rows(x: Array) -> Bool[Array, "B"]:
    return jnp.isfinite(x).all(range(1, x.ndim))


def repeat_rows(tree: Tree, count: int) -> Tree:
    """`count` rows of one environment's values, in strong types, which a loop can carry."""

    def repeated(x: ArrayLike) -> Array:
        return jnp.broadcast_to(jnp.asarray(x, jnp.result_type(x)), (count, *jnp.shape(x)))

    return jax.tree.map(repeated, tree)


def select_rows(mask: Bool[Array, "*B"], chosen: Tree, others: Tree) -> Tree:
    """`where` over the leading axes of two pytrees. Multiplying by the mask instead would keep a NaN."""

    def select(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(mask, range(mask.ndim, a.ndim)), a, b)

    return jax.tree.map(select, chosen, others)


def keep_rows(mask: Bool[Array, "*B"], tree: Tree) -> Tree:
    """`tree` with zeros in the rows where `mask` is false."""
    return select_rows(mask, tree, jax.tree.map(jnp.zeros_like, tree))
