"""Chooses the devices, and maps a step over them."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_sentinel.algorithms.state import AXIS, State
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.sentinel.processes import spans_processes

REPLICATED, SPLIT = jax.P(), jax.P(AXIS)
STATE: Any = State(learner=REPLICATED, counters=REPLICATED, local=SPLIT)  # type: ignore[arg-type]
BATCH = jax.P(None, AXIS)
"""A batch from the host is `[T, B]`."""
DETERMINISM_FLAG = "--xla_gpu_deterministic_ops=true"


def choose(count: int | None, leave_one: bool = False) -> list[jax.Device]:
    """All accelerators or, with none, one CPU device for each core. `count` overrides a process's number.

    With `leave_one`, the default leaves an actor a device of its own, if there are several.
    """
    # Processes must have equally many devices, even on hosts with different numbers of cores.
    exactly = jax.distributed.is_initialized() and bool(count or leave_one)
    found = _start((count or 1) + leave_one, exactly)
    each = [jax.local_devices(process) for process in range(jax.process_count())]
    if count is None:
        count = _for_the_learner(found) if leave_one else len(found)
        _require_alike(each)
    fewest = min(map(len, each))
    if count > fewest:
        platform, where = found[0].platform, " in one of the processes" if len(each) > 1 else ""
        message = f"devices is {count}, but JAX has {fewest} ({platform}){where}."
        if platform == "cpu":
            message += (
                " For more, call jax.config.update('jax_num_cpu_devices', n) before any other use of JAX."
            )
        raise UsageError(message)
    return [device for theirs in each for device in theirs[:count]]


def _for_the_learner(found: Sequence[jax.Device]) -> int:
    """Environments on the host need cores too, so on a CPU it is one device, which has many threads.

    Of several accelerators it is a divisor of their number, so a batch that fits them all fits these too.
    """
    if found[0].platform == "cpu":
        return 1
    return max((n for n in range(1, len(found)) if len(found) % n == 0), default=1)


def _require_alike(each: Sequence[Sequence[jax.Device]]) -> None:
    counts = [len(theirs) for theirs in each]
    if len(set(counts)) > 1:
        raise UsageError(
            f"The processes have between {min(counts)} and {max(counts)} devices, and each must use as many. "
            f"Pass --devices {min(counts)}."
        )


def is_deterministic(device: jax.Device) -> bool:
    """Whether XLA promises the same bits on every run. On a GPU, scatters add in any order by default."""
    given = re.findall(r"--xla_gpu_deterministic_ops(?:=(\S*))?", os.getenv("XLA_FLAGS", ""))
    return device.platform != "gpu" or (bool(given) and given[-1].lower() in ("", "true", "1"))


@contextlib.contextmanager
def reserved(count: int | None) -> Iterator[None]:
    """For users' code that runs before `choose`. If it starts JAX, there will still be enough CPU devices."""
    configured = jax.config.values["jax_num_cpu_devices"]
    _ask_for_cpu_devices(count + 1 if count else 1)
    try:
        yield
    finally:
        with contextlib.suppress(RuntimeError):  # JAX has started
            jax.config.update("jax_num_cpu_devices", configured)


def up_to(count: int) -> int:
    """The most of this process's devices that divide `count`. A CPU can have as many as are asked for."""
    return max(n for n in range(1, len(_start(count)) + 1) if count % n == 0)


def _start(cpu_devices: int, exactly: bool = False) -> list[jax.Device]:
    _ask_for_cpu_devices(cpu_devices, exactly)
    return jax.local_devices()


def _ask_for_cpu_devices(count: int, exactly: bool = False) -> None:
    flagged = re.search(r"host_platform_device_count=(\d+)", os.getenv("XLA_FLAGS", ""))
    configured = max(jax.config.values["jax_num_cpu_devices"], int(flagged[1]) if flagged else 0)
    with contextlib.suppress(RuntimeError):  # JAX has started, so its devices are fixed
        jax.config.update("jax_num_cpu_devices", max(count, configured or (1 if exactly else usable_cores())))


def spare(mesh: jax.sharding.Mesh) -> jax.Device:
    """A device to act on. A device runs one program at a time, so one outside the mesh is best."""
    local = jax.local_devices()
    return next((device for device in local if device not in mesh.devices), local[0])


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """A container sees all of its host's cores, but may only have a quota of them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, quota_file.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def mesh_of(devices: Sequence[jax.Device]) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(devices), (AXIS,))


def mapped(
    fn: Callable[..., Any],
    mesh: jax.sharding.Mesh,
    in_specs: PyTree,
    out_specs: PyTree,
    donate: tuple[int, ...] = (),
) -> jax.stages.Wrapped:
    """Replication is audited rather than inferred: simulators have loops that `check_vma` rejects."""
    sharded = jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    # Left to itself XLA replicates empty arrays, which MJX has, and the output would not fit the next call.
    return jax.jit(sharded, out_shardings=shardings(out_specs, mesh, out_specs), donate_argnums=donate)


def shardings(tree: PyTree, mesh: jax.sharding.Mesh, specs: PyTree) -> PyTree:
    """A sharding for each leaf of `tree`, from specs for its subtrees."""
    return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), jax.tree.broadcast(specs, tree))


def place(values: np.ndarray, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """`device_put` would compare the values between processes, and fail on a NaN."""
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(values, sharding)
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def gathered(tree: PyTree) -> PyTree:
    """`tree` with every leaf readable in this process. Every process must call this."""
    leaves, structure = jax.tree.flatten(tree)
    split = [i for i, x in enumerate(leaves) if spans_processes(x) and not x.is_fully_replicated]
    if split:
        whole = _gather(leaves[split[0]].sharding.mesh)([leaves[i] for i in split])
        for i, leaf in zip(split, whole, strict=True):
            leaves[i] = leaf
    return jax.tree.unflatten(structure, leaves)


@functools.cache
def _gather(mesh: jax.sharding.Mesh) -> jax.stages.Wrapped:
    return jax.jit(lambda leaves: leaves, out_shardings=jax.NamedSharding(mesh, REPLICATED))
