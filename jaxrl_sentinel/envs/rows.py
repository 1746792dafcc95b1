"""Operations on the rows of a batch, where each row is one environment."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool


def finite_rows(x: Array) -> Bool[Array, "B"]:
    return jnp.isfinite(x).all(range(1, x.ndim))


def select_rows(mask: Bool[Array, "*B"], chosen: Any, others: Any) -> Any:
    """`where` over the leading axes of two pytrees. Multiplying by the mask instead would keep a NaN."""

    def select(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(mask, range(mask.ndim, a.ndim)), a, b)

    return jax.tree.map(select, chosen, others)


def keep_rows(mask: Bool[Array, "*B"], tree: Any) -> Any:
    """`tree` with zeros in the rows where `mask` is false."""
    return select_rows(mask, tree, jax.tree.map(jnp.zeros_like, tree))
