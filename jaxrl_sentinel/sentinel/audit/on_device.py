"""Compares the copies of a large leaf on their devices, so that a healthy one is never sent to the host."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_sentinel.sentinel.audit import copies
from jaxrl_sentinel.sentinel.audit.fingerprint import words

_LARGE = 2**23
"""A smaller leaf is quicker to read than to compile a comparison for, which each new shape needs."""
_READ_IN_PLACE = {"cpu"}
"""NumPy reads these platforms' buffers without a copy, and compares them faster."""
_PIECE = 2**20
_TYPES = ("bool", "int", "uint", "float16", "bfloat16", "float32", "float64", "complex")


def sound_copies(leaf: Any, stacked: bool | None) -> int | None:
    """The leaf's number of copies if all are finite and identical. None means that the host must check."""
    if not _is_suitable(leaf):
        return None
    stacked = copies.is_stacked(leaf, stacked)
    blocks: dict[Any, list[jax.Shard]] = {}
    for shard in leaf.addressable_shards:
        blocks.setdefault(tuple(part.start for part in shard.index[stacked:]), []).append(shard)
    try:
        no_mesh = jax.set_mesh(None)
    except ValueError:  # the caller is being traced, so the comparison would only be staged
        return None
    with (
        no_mesh,
        jax.enable_x64(True),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        if not all(_agree(block, stacked) for block in blocks.values()):
            return None
    return len(leaf) if stacked else max(map(len, blocks.values()))


def _is_suitable(leaf: Any) -> bool:
    return (
        isinstance(leaf, jax.Array)
        and leaf.size >= _LARGE
        and leaf.dtype.name.startswith(_TYPES)
        and leaf.dtype.name not in ("int2", "int4", "uint2", "uint4")
        and next(iter(leaf.devices())).platform not in _READ_IN_PLACE
        and leaf.sharding.memory_kind == "device"
    )


def _agree(shards: list[jax.Shard], stacked: bool) -> bool:
    """Whether the shards are finite and identical. They are compared in pieces, to limit memory."""
    block = [jax.device_put(shard.data, shard.device) for shard in shards]  # off any mesh, without a copy
    rows = len(block[0]) if stacked else 1
    for start in range(0, block[0].size // rows, _PIECE):
        reference, *others = (_piece(copy, start, rows) for copy in block)
        pieces = (jax.device_put(other, reference.sharding) for other in others)
        if not all(_is_finite_and_equal(reference, piece) for piece in itertools.chain([reference], pieces)):
            return False
    return True


@functools.partial(jax.jit, static_argnums=2)
def _piece(copy: jax.Array, start: int, rows: int) -> jax.Array:
    """`[rows, columns]`. The last piece overlaps the one before, so that all have the same shape."""
    table = copy.reshape(rows, -1)
    return jax.lax.dynamic_slice_in_dim(table, start, min(_PIECE, table.shape[1]), axis=1)


@jax.jit
def _is_finite_and_equal(reference: jax.Array, piece: jax.Array) -> jax.Array:
    return (words(piece) == words(reference[:1])).all() & jnp.isfinite(piece).all()
