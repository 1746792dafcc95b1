"""Finds the copies that an array has on its devices, and reads each from its own buffer.

`np.asarray` is not enough, because it reads only the first device of an array that is declared replicated.
If an array spans several processes, each of them must make the same calls.
"""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrl_sentinel.leaves import is_float, is_key
from jaxrl_sentinel.sentinel import processes


class Copy(NamedTuple):
    replica: int
    device: str | None
    process: int | None
    offset: tuple[int, ...]
    """Where this block starts in the whole array."""
    values: np.ndarray


def is_on_mesh(leaf: object) -> bool:
    return isinstance(getattr(leaf, "sharding", None), jax.NamedSharding)


def finite(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.isfinite(values)) if is_float(values.dtype) else np.broadcast_to(True, values.shape)


def is_stacked(leaf: ArrayLike, stacked: bool | None) -> bool:
    """Whether the leading axis counts replicas. Unless the caller says, it does in an output of `pmap`."""
    return bool(_is_pmap_output(leaf) if stacked is None else stacked) and np.ndim(leaf) > 0


def local(leaf: ArrayLike, stacked: bool | None) -> list[Copy]:
    """The copies of the leaf's blocks that this process holds."""
    stacked = is_stacked(leaf, stacked)
    return [copy for shard in _shards(leaf) for copy in (_rows(shard) if stacked else [shard])]


def by_block(held: list[Copy]) -> list[list[Copy]]:
    blocks: dict[tuple[int, ...], list[Copy]] = defaultdict(list)
    for copy in held:
        blocks[copy.offset].append(copy)
    return [sorted(block, key=lambda copy: copy.replica) for _, block in sorted(blocks.items())]


def _is_pmap_output(leaf: ArrayLike) -> bool:
    """`pmap` leaves one row on each device of a mesh with a single automatic axis."""
    if not (isinstance(leaf, jax.Array) and isinstance(leaf.sharding, jax.NamedSharding)):
        return False
    mesh = leaf.sharding.mesh
    return (
        mesh.axis_types == (jax.sharding.AxisType.Auto,)
        and tuple(leaf.sharding.spec)[:1] == mesh.axis_names
        and leaf.shape[0] == mesh.size
    )


def _shards(leaf: ArrayLike) -> list[Copy]:
    if not isinstance(leaf, jax.Array):
        values = np.asarray(leaf)
        if values.dtype == object:  # a huge Python int
            values = values.astype(float)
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


def sound_in_all_processes(leaves: Sequence[ArrayLike], stacked: bool | None) -> list[int | None]:
    """For each leaf, its number of copies if hashes show them all finite and identical, and else None."""
    if not leaves:
        return []
    mine = [[(c.offset, c.replica, _digest(c.values)) for c in local(x, stacked)] for x in leaves]
    return [_count(sum(held, [])) for held in zip(*processes.share(mine), strict=True)]  # noqa: RUF017


def groups(leaf: ArrayLike, stacked: bool | None) -> list[list[Copy]]:
    """The leaf's blocks, each as the list of copies that ought to be equal, from all processes."""
    held = local(leaf, stacked)
    if processes.spans_processes(leaf):
        held = [_decode(*copy) for sent in processes.share(list(map(_encode, held))) for copy in sent]
    return by_block(held)


def replicas(leaf: jax.Array) -> list[np.ndarray]:
    """What each device holds of a replicated array, in the order of the mesh."""
    return [copy.values for copy in groups(leaf, stacked=False)[0]]


def _digest(values: np.ndarray) -> str | None:
    return hashlib.sha256(values.tobytes()).hexdigest()[:32] if finite(values).all() else None


def _count(held: list[tuple[Sequence[int], int, str | None]]) -> int | None:
    digests, replicas = defaultdict(set), defaultdict(set)
    for offset, replica, digest in held:
        digests[tuple(offset)].add(digest)
        replicas[tuple(offset)].add(replica)
    if any(len(seen) > 1 or None in seen for seen in digests.values()):
        return None
    return max(map(len, replicas.values()), default=0)


def _encode(copy: Copy) -> tuple[object, ...]:
    data = base64.b64encode(copy.values.tobytes()).decode()
    return (
        copy.replica,
        copy.device,
        copy.process,
        copy.offset,
        copy.values.dtype.name,
        copy.values.shape,
        data,
    )


def _decode(
    replica: int, device: str, process: int, offset: list[int], dtype: str, shape: list[int], data: str
) -> Copy:
    values = np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
    return Copy(replica, device, process, tuple(offset), values)
