"""Scalars that summarise an array on its device: a hash of its bits, and a sum of its non-finite values."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_sentinel.sentinel.audit.copies import is_key


def fingerprint(tree: Any) -> jax.Array:
    """A 32-bit hash that depends on every bit and on its position. All NaNs hash alike.

    Each word goes through a bijection keyed by its position before the words are summed. So a change to
    one word always shows, and any other change is missed about once in 2**32.
    """
    total = jnp.uint32(0)
    for leaf in jax.tree.leaves(tree):
        total = _hash_into(total, jax.random.key_data(leaf) if is_key(leaf) else jnp.asarray(leaf))
    return total


@jax.jit  # so that leaves of one shape are traced once
def _hash_into(total: jax.Array, leaf: jax.Array) -> jax.Array:
    bits = words(leaf).ravel()
    salt = lax.iota(jnp.uint32, bits.size) * jnp.uint32(0x9E3779B9)
    return _mix(total) + _mix(bits + salt).sum(dtype=jnp.uint32)


def nonfinite_sum(tree: Any) -> Any:
    """One float32 for each leaf: zero if the leaf is finite, else infinity or NaN.

    Unlike a boolean flag, this sum is computed from the faulty values, so `locate` can follow it back.
    """
    return jax.tree.map(_nonfinite_sum, tree)


def _nonfinite_sum(leaf: Any) -> jax.Array:
    if is_key(leaf) or not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
        return jnp.float32(0)
    if jnp.iscomplexobj(leaf):
        return _nonfinite_sum(jnp.real(leaf)) + _nonfinite_sum(jnp.imag(leaf))
    # Absolute values are summed, so that opposite infinities do not make a new NaN here.
    return jnp.where(jnp.isfinite(leaf), jnp.zeros_like(leaf), jnp.abs(leaf)).astype(jnp.float32).sum()


def words(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return jnp.stack([words(x.real), words(x.imag)])
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{jnp.finfo(x.dtype).bits}"))
        x = jnp.where(jnp.isnan(x), ~jnp.zeros_like(bits), bits)
    return lax.bitcast_convert_type(x, jnp.uint32) if x.dtype.itemsize >= 4 else x.astype(jnp.uint32)


def _mix(x: jax.Array) -> jax.Array:
    """The finaliser of MurmurHash3: a bijection in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
