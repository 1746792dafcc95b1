"""Tests for NaN and infinity."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, SameArray
from jaxrl_sentinel.sentinel.replay.program import Op, Var


def nonfinite(x: np.ndarray) -> np.ndarray:
    """A mask of the elements that are NaN or infinite."""
    return np.asarray(~np.isfinite(x)) if is_float(x.dtype) else np.zeros(x.shape, bool)


def nans(x: np.ndarray) -> np.ndarray:
    """A mask of the elements that are NaN."""
    return np.asarray(np.isnan(x)) if is_float(x.dtype) else np.zeros(x.shape, bool)


def any_nonfinite(x: np.ndarray) -> bool:
    return is_float(x.dtype) and not np.isfinite(x).all()


def made_finite(x: np.ndarray) -> np.ndarray:
    """`x` with a typical element of its own in place of each non-finite one."""
    if not any_nonfinite(x):
        return x
    finite = x[np.isfinite(x)]
    return np.where(nonfinite(x), finite[finite.size // 2] if finite.size else np.ones((), x.dtype), x)


def gave_nonfinite(op: Op, results: Arrays) -> bool:
    """The `keep` test that records the operations which the search may need."""
    return any(map(any_nonfinite, results))


def prefer_nonfinite(copy: SameArray) -> SameArray:
    """The `prefer` test that keeps a NaN or an infinity which only one device's copy of an array holds."""
    return cast(SameArray, ~jnp.isfinite(copy) if isinstance(copy, jax.Array) else nonfinite(copy))


def has_infinite_float16_factor(op: Op) -> bool:
    """Whether `op` multiplies data by a constant that became infinite when it was cast to float16.

    JAX casts a Python number while it traces, so `x * 1e5` and `x * jnp.inf` give the same jaxpr. We take
    both for faults, because nobody applies a mask that way. `jnp.ones(n) * jnp.inf` does build a mask, but
    all of its operands are constants.
    """
    if op.name != "mul" or op.outs[0].dtype != np.float16:
        return False
    infinite = any(var.value is not None and np.isinf(var.value).all() for var in op.ins)
    return infinite and (op.site.backward or not all(map(_is_constant, op.ins)))


def _is_constant(var: Var) -> bool:
    while var.producer is not None and len(var.producer.ins) == 1:
        var = var.producer.ins[0]
    return var.value is not None
