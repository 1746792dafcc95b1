"""Finds the copies that an array has on its devices, and reads each from its own buffer.

`np.asarray` is not enough, because it reads only the first device of an array that is declared replicated.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_sentinel.sentinel import processes


class Copy(NamedTuple):
    replica: int
    device: str | None
    process: int | None
    offset: tuple[int, ...]
    """Where this block starts in the whole array."""
    values: np.ndarray


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype == bool or jax.dtypes.issubdtype(leaf.dtype, np.number)
    return isinstance(leaf, jax.Array | int | float | complex)


def is_on_mesh(leaf: Any) -> bool:
    return isinstance(getattr(leaf, "sharding", None), jax.NamedSharding)


def is_inexact(values: np.ndarray) -> bool:
    return jax.dtypes.issubdtype(values.dtype, np.inexact)


def finite(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.isfinite(values)) if is_inexact(values) else np.broadcast_to(True, values.shape)


def is_stacked(leaf: Any, stacked: bool | None) -> bool:
    """Whether the leading axis counts replicas. Unless the caller says, it does in an output of `pmap`."""
    return bool(_is_pmap_output(leaf) if stacked is None else stacked) and np.ndim(leaf) > 0


def local(leaf: Any, stacked: bool | None) -> list[Copy]:
    """The copies of the leaf's blocks that this process holds."""
    stacked = is_stacked(leaf, stacked)
    return [copy for shard in _shards(leaf) for copy in (_rows(shard) if stacked else [shard])]


def by_block(held: list[Copy]) -> list[list[Copy]]:
    blocks: dict[tuple[int, ...], list[Copy]] = defaultdict(list)
    for copy in held:
        blocks[copy.offset].append(copy)
    return [sorted(block, key=lambda copy: copy.replica) for _, block in sorted(blocks.items())]


def _is_pmap_output(leaf: Any) -> bool:
    """`pmap` leaves one row on each device of a mesh with a single automatic axis."""
    if not is_on_mesh(leaf):
        return False
    mesh = leaf.sharding.mesh
    return (
        mesh.axis_types == (jax.sharding.AxisType.Auto,)
        and tuple(leaf.sharding.spec)[:1] == mesh.axis_names
        and leaf.shape[0] == mesh.size
    )


def _shards(leaf: Any) -> list[Copy]:
    if not isinstance(leaf, jax.Array):
        values = np.asarray(float(leaf) if np.asarray(leaf).dtype == object else leaf)  # a huge Python int
        return [Copy(0, None, None, (0,) * values.ndim, values)]
    if isinstance(leaf.sharding, jax.NamedSharding):
        order = list(np.ravel(leaf.sharding.mesh.devices))
    else:
        order = sorted(leaf.sharding.device_set, key=lambda device: device.id)
    shards = []
    for shard in leaf.addressable_shards:
        values = np.asarray(jax.random.key_data(shard.data) if is_key(leaf) else shard.data)
        offset = tuple(part.start or 0 for part in shard.index[: leaf.ndim])
        offset += (0,) * (values.ndim - leaf.ndim)
        device, process = shard.device, processes.number(shard.device.process_index)
        shards.append(Copy(order.index(device), processes.name(device), process, offset, values))
    return shards


def _rows(shard: Copy) -> list[Copy]:
    return [
        shard._replace(replica=shard.offset[0] + row, offset=shard.offset[1:], values=np.asarray(values))
        for row, values in enumerate(shard.values)
    ]
