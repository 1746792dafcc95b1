"""Gets the copies that other processes hold. Every process must make the same calls."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_sentinel.sentinel import processes
from jaxrl_sentinel.sentinel.audit import copies
from jaxrl_sentinel.sentinel.audit.copies import Copy


def spans_processes(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable


def sound_copies(leaves: Sequence[Any], stacked: bool | None) -> list[int | None]:
    """For each leaf, its number of copies if hashes show them all finite and identical, and else None."""
    if not leaves:
        return []
    mine = [[(c.offset, c.replica, _digest(c.values)) for c in copies.local(x, stacked)] for x in leaves]
    return [_count(sum(held, [])) for held in zip(*processes.share(mine), strict=True)]  # noqa: RUF017


def groups(leaf: Any, stacked: bool | None) -> list[list[Copy]]:
    """The leaf's blocks, each as the list of copies that ought to be equal, from all processes."""
    held = copies.local(leaf, stacked)
    if spans_processes(leaf):
        held = [_decode(*copy) for sent in processes.share(list(map(_encode, held))) for copy in sent]
    return copies.by_block(held)


def _digest(values: np.ndarray) -> str | None:
    return hashlib.sha256(values.tobytes()).hexdigest()[:32] if copies.finite(values).all() else None


def _count(held: list[Any]) -> int | None:
    digests, replicas = defaultdict(set), defaultdict(set)
    for offset, replica, digest in held:
        digests[tuple(offset)].add(digest)
        replicas[tuple(offset)].add(replica)
    if any(len(seen) > 1 or None in seen for seen in digests.values()):
        return None
    return max(map(len, replicas.values()), default=0)


def _encode(copy: Copy) -> tuple[Any, ...]:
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


def _decode(replica: int, device: str, process: int, offset: Any, dtype: str, shape: Any, data: str) -> Copy:
    values = np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
    return Copy(replica, device, process, tuple(offset), values)
