"""Joins the other processes of a run: by starting `jax.distributed`, or as JAX already knows them."""

import contextlib
import dataclasses
import math
import re
import socket
from collections.abc import Iterator
from typing import Any

import jax

from jaxrl_sentinel import upstream
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.schema import Schema, setting
from jaxrl_sentinel.training import caller_state
from jaxrl_sentinel.training.processes import slurm, stopping
from jaxrl_sentinel.training.processes.group import STALL_TIMEOUT, Cluster, Processes

_UNDETECTED = re.compile(r"(should|must) be defined")


@dataclasses.dataclass(frozen=True)
class Membership(Schema):
    """A process's place in the run. It belongs to one launch, so it is not kept with the run's settings."""

    coordinator: str | None = setting(None, "HOST:PORT at which process 0 listens, and nowhere else.")
    num_processes: int | None = setting(None, "How many processes take part.")
    process_id: int | None = setting(None, "This process's number, from 0.", zero=True)
    detect_cluster: bool = setting(False, "Ask SLURM or a TPU pod for the coordinator, the count and the id.")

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

    @contextlib.contextmanager
    def joining(self, stall_timeout: float | None) -> Iterator[None]:
        """Waits for the other processes. The block must choose the devices, and all hear of its errors."""
        self._initialize(stall_timeout)
        try:
            yield
        except UsageError as error:
            # A TPU pod needs only the latter.
            if jax.distributed.is_initialized() or upstream.has_jax_started():
                self._meet(error)
            raise
        self._meet(None)

    def _meet(self, error: UsageError | None) -> None:
        """Numbers the processes, and raises the first error of any."""
        processes = current()
        if isinstance(processes, Cluster):
            processes.take_number(self.process_id)
        with processes.watched(), processes.together():
            if error is not None:
                raise error
            self._require_as_given(processes)

    def _require_as_given(self, processes: Processes) -> None:
        if self.num_processes not in (None, processes.count):
            raise UsageError(
                f"num_processes is {self.num_processes}, but JAX's {jax.default_backend().upper()} devices "
                f"are in {processes.count}. A TPU pod, or an earlier call of jax.distributed.initialize, "
                "fixes that number."
            )
        if self.process_id not in (None, processes.index):
            raise UsageError(
                f"process_id is {self.process_id}, but the processes do not have one each from 0 to "
                f"{processes.count - 1}."
            )

    def _initialize(self, stall_timeout: float | None) -> None:
        """The program may have started `jax.distributed` itself."""
        if not (self.coordinator or self.detect_cluster) or jax.distributed.is_initialized():
            return
        if self.coordinator and self.process_id == 0:
            _require_free(self.coordinator)
        timeout, gpus = math.ceil(stall_timeout or STALL_TIMEOUT), slurm.own_gpus()
        try:
            # That service would take SIGTERM for itself.
            with stopping.immediate(), caller_state.jax_options(jax_enable_preemption_service=False):
                jax.distributed.initialize(
                    self.coordinator,
                    self.num_processes,
                    self.process_id,
                    local_device_ids=gpus,
                    cluster_detection_method=None if self.detect_cluster else "deactivate",
                    coordinator_bind_address=self.coordinator,
                    initialization_timeout=max(timeout, 60),
                    heartbeat_timeout_seconds=max(timeout, 5),
                    shutdown_timeout_seconds=30,
                )
        except (OSError, RuntimeError, ValueError) as error:  # the first is from a pod's metadata server
            if _UNDETECTED.search(str(error)):
                raise UsageError(
                    "detect_cluster found no cluster. Under SLURM, start the command with srun. "
                    "Elsewhere, give coordinator, num_processes and process_id."
                ) from error
            raise UsageError(f"Cannot join the other processes: {error}") from error


def current() -> Processes:
    """This starts JAX, so choose the devices first."""
    return Cluster() if jax.process_count() > 1 else Processes()


def _require_free(address: str) -> None:
    """JAX crashes if it cannot listen."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_server(
            (host.strip("[]"), int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ).close()
    except OSError as error:
        raise UsageError(f"Process 0 cannot listen at {address}: {error.strerror}.") from error
