"""Proves a large leaf healthy where it lies, so that only a verdict travels to the host."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_sentinel.sentinel import copies
from jaxrl_sentinel.sentinel.fingerprint import words

_LARGE = 2**15
"""A smaller leaf is quicker to read than to compile a comparison for."""
_TYPES = ("bool", "int", "uint", "float16", "bfloat16", "float32", "float64", "complex")


def sound_copies(leaf: Any, stacked: bool | None) -> int | None:
    """The leaf's number of copies if all are finite and have the same bits. None leaves it to the host."""
    if not _is_suitable(leaf):
        return None
    stacked = copies.is_stacked(leaf, stacked)
    blocks: dict[Any, list[jax.Array]] = {}
    for shard in leaf.addressable_shards:
        blocks.setdefault(tuple(part.start for part in shard.index[stacked:]), []).append(shard.data)
    with jax.set_mesh(None), jax.enable_x64(True), jax.debug_nans(False), jax.debug_infs(False):
        for first, *others in blocks.values():
            if not _is_sound(first, first, stacked):
                return None
            # One at a time, so that a device holds at most one more block.
            if not all(_is_sound(first, jax.device_put(other, first.sharding), stacked) for other in others):
                return None
    return len(leaf) if stacked else max(map(len, blocks.values()))


def _is_suitable(leaf: Any) -> bool:
    return (
        isinstance(leaf, jax.Array)
        and leaf.size >= _LARGE
        and leaf.dtype.name.startswith(_TYPES)
        and leaf.dtype.name not in ("int2", "int4", "uint2", "uint4")
        and leaf.sharding.memory_kind == "device"
        and not isinstance(jnp.zeros(()), jax.core.Tracer)  # under jit, the comparison would only be staged
    )


@functools.partial(jax.jit, static_argnums=2)
def _is_sound(reference: jax.Array, copy: jax.Array, stacked: bool) -> jax.Array:
    """`reference` has the shape of `copy`, but if they are `stacked` only its first row counts."""
    return (words(copy) == words(reference[:1] if stacked else reference)).all() & jnp.isfinite(copy).all()
