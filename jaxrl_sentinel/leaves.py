"""Tests of what a leaf of a pytree holds."""

import functools
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


@functools.cache
def is_float(dtype: DTypeLike) -> bool:
    """Whether the dtype can hold a NaN. Unlike NumPy's own test, this knows bfloat16 and PRNG keys."""
    return jnp.issubdtype(dtype, jnp.inexact)


def is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_array(leaf: object) -> TypeGuard[jax.Array | np.ndarray]:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm")


def is_numeric(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype == bool or jax.dtypes.issubdtype(leaf.dtype, np.number)
    return isinstance(leaf, jax.Array | int | float | complex)


def holds_floats(leaf: object) -> TypeGuard[float | jax.Array | np.ndarray | np.generic]:
    return isinstance(leaf, float) or (
        isinstance(leaf, jax.Array | np.ndarray | np.generic) and is_float(leaf.dtype)
    )
