"""Small exchanges between the processes of a JAX job, over JAX's own collectives."""

import functools
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_SHORTEST = 1024
_numbers: dict[int, int] = {}
"""The processes' numbers by JAX's index, where their launcher has numbered them."""


def number(index: int) -> int:
    """The number of the process that has this index in JAX."""
    return _numbers.get(index, index)


def renumber(own: int | None) -> None:
    """Gives this process the number `own`. All must call this together.

    A TPU pod takes JAX's indices from its wiring, whatever the processes were told. Those indices hold,
    unless the processes between them ask for each number once.
    """
    _numbers.clear()
    asked = share(own)
    if set(asked) == set(range(len(asked))):
        _numbers.update(enumerate(asked))


def name(device: jax.Device) -> str:
    return f"{device} in process {number(device.process_index)}" if jax.process_count() > 1 else str(device)


def spans_processes(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable


def share(value: object) -> list[Any]:
    """Every process's `value`, in the order of their numbers. All must call this together, with JSON data.

    JAX's `process_allgather` needs equally many devices in each process, listed process by process.
    """
    if jax.process_count() == 1:
        return [value]
    owners = np.array([device.process_index for device in jax.devices()])
    text, mine = json.dumps(value).encode(), jax.local_device_count()
    longest = int(_gather(np.full((mine, 1), -(-len(text) // mine), np.uint32)).max())
    width = max(_SHORTEST, 1 << longest.bit_length())  # each size is compiled once
    rows = _gather(np.frombuffer(text.ljust(mine * width), np.uint8).reshape(mine, width))
    indices = sorted(range(jax.process_count()), key=number)
    return [json.loads(rows[owners == index].tobytes()) for index in indices]


def _gather(rows: np.ndarray) -> np.ndarray:
    """A row for each of `jax.devices()`, from one for each device of this process."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("devices",))
    split = jax.make_array_from_single_device_arrays(
        (mesh.size, rows.shape[1]),
        jax.NamedSharding(mesh, jax.P("devices")),
        [jax.device_put(row[None], device) for row, device in zip(rows, mesh.local_devices, strict=True)],
    )
    with jax.set_mesh(mesh):  # in place of any that the caller has set
        return np.asarray(_replicate(mesh)(split).addressable_data(0))


@functools.cache
def _replicate(mesh: jax.sharding.Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda rows: rows, out_shardings=jax.NamedSharding(mesh, jax.P()))
