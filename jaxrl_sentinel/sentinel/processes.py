"""Small exchanges between the processes of a `jax.distributed` job, over JAX's own collectives."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def share(value: Any) -> list[Any]:
    """Every process's `value`, in process order. All must call this together, with JSON data."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.uint32(len(text))).max())
    padded = text.ljust(max(1024, 1 << longest.bit_length()))  # each size is compiled once
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def name(device: Any) -> str:
    return f"{device} in process {device.process_index}" if jax.process_count() > 1 else str(device)
