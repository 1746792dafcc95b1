"""Several processes as one run: joining, agreeing, and deciding together. With one, these cost nothing."""

import contextlib
import dataclasses
import functools
import math
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.schema import Schema, setting
from jaxrl_sentinel.sentinel.processes import share
from jaxrl_sentinel.training import devices, interrupts

STALL_TIMEOUT = 600.0
"""The default with several processes, where a run without one could wait for ever."""


@dataclasses.dataclass(frozen=True)
class Membership(Schema):
    """A process's place in the run. It belongs to one launch, so it is not kept with the run's settings."""

    coordinator: str | None = setting(None, "HOST:PORT at which process 0 listens, and nowhere else.")
    num_processes: int | None = setting(None, "How many processes take part.")
    process_id: int | None = setting(None, "This one's number, from 0.", zero=True)
    detect_cluster: bool = setting(False, "Take the missing ones of those three from SLURM or a TPU pod.")

    def __post_init__(self) -> None:
        super().__post_init__()
        named = {
            "coordinator": self.coordinator,
            "num_processes": self.num_processes,
            "process_id": self.process_id,
        }
        missing = [name for name, value in named.items() if value is None]
        if 0 < len(missing) < len(named) and not self.detect_cluster:
            raise UsageError(f"{', '.join(named)} go together. Give {' and '.join(missing)} too.")
        address = re.fullmatch(r"\S+:(\d{1,5})", self.coordinator or "")
        if self.coordinator and not (address and 0 < int(address[1]) < 2**16):
            raise UsageError(f"coordinator must be HOST:PORT, as in 10.0.0.1:8476, not {self.coordinator!r}.")
        if self.num_processes and (self.process_id or 0) >= self.num_processes:
            raise UsageError(f"process_id must be below num_processes ({self.num_processes}).")

    @classmethod
    def take_from(cls, values: dict[str, Any]) -> "Membership":
        """Removes its own settings from `values`."""
        taken = {name: values.pop(name, None) for name in cls.__dataclass_fields__}
        return cls(**{name: value for name, value in taken.items() if value is not None})

    def join(self, stall_timeout: float | None) -> None:
        """Waits for the other processes, unless the program has started `jax.distributed` itself."""
        if not (self.coordinator or self.detect_cluster) or jax.distributed.is_initialized():
            return
        if self.coordinator and self.process_id == 0:
            _require_free(self.coordinator)
        timeout = math.ceil(stall_timeout or STALL_TIMEOUT)
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
        try:
            with interrupts.immediate():
                jax.distributed.initialize(
                    self.coordinator,
                    self.num_processes,
                    self.process_id,
                    cluster_detection_method=None if self.detect_cluster else "deactivate",
                    coordinator_bind_address=self.coordinator,
                    initialization_timeout=max(timeout, 60),
                    heartbeat_timeout_seconds=max(timeout, 5),
                    shutdown_timeout_seconds=30,
                )
        except (RuntimeError, ValueError) as error:
            raise UsageError(f"Cannot join the other processes: {error}") from error


def _require_free(address: str) -> None:
    """JAX crashes if it cannot listen."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_server(
            (host.strip("[]"), int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ).close()
    except OSError as error:
        raise UsageError(f"Process 0 cannot listen at {address}: {error.strerror}.") from error


def connect(mesh: jax.sharding.Mesh | None = None) -> None:
    """Makes the first collective among the processes, or the mesh, without Gloo's announcement of it."""
    if not several():
        return
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        share(None) if mesh is None else jax.block_until_ready(poll(0, mesh))
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def several() -> bool:
    return jax.process_count() > 1


def leads() -> bool:
    """Process 0 alone writes to the run folder."""
    return jax.process_index() == 0


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for every process to get through the block. Bad input to one is an error in all."""
    try:
        yield
    except UsageError as error:
        if jax.distributed.is_initialized():
            share(str(error))
        raise
    for process, message in enumerate(share(None)):
        if message is not None:
            raise UsageError(f"In process {process}: {message}")


def lead(action: Callable[[], Any]) -> Any:
    """Runs `action` in process 0, and gives every process its result, which JSON must hold."""
    with together():
        result = action() if leads() else None
    return share(result)[0]


def require_same(facts: Mapping[str, Any]) -> None:
    first, *others = share(dict(facts))
    for process, theirs in enumerate(others, start=1):
        if names := sorted(name for name in first | theirs if first.get(name) != theirs.get(name)):
            differences = "; ".join(
                f"{name} is {theirs.get(name)} against {first.get(name)}" for name in names
            )
            raise UsageError(f"Process {process} differs from process 0: {differences}.")


def poll(number: int, mesh: jax.sharding.Mesh) -> Any:
    """The largest of the processes' numbers. It is computed on the devices, in turn with the steps."""
    split = jax.NamedSharding(mesh, devices.SPLIT)
    return _largest(mesh)(
        jax.make_array_from_callback((mesh.size,), split, lambda _: np.array([number], np.int32))
    )


@functools.cache
def _largest(mesh: jax.sharding.Mesh) -> Any:
    return jax.jit(lambda numbers: numbers.max(), out_shardings=jax.NamedSharding(mesh, devices.REPLICATED))
