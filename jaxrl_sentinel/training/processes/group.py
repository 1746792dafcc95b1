"""The processes of a run: one alone, or several that agree, wait for each other and stop together."""

import contextlib
import functools
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, SupportsInt

import jax
import numpy as np

from jaxrl_sentinel.background import Result
from jaxrl_sentinel.errors import TrainingStalled, UsageError
from jaxrl_sentinel.sentinel.processes import number, renumber, share
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.processes import slurm, watchdog
from jaxrl_sentinel.training.processes.stopping import Stopper
from jaxrl_sentinel.training.processes.watchdog import Watchdog


class Processes:
    """The processes of a run. Each must call these methods in the same order."""

    count = 1
    index = 0

    @property
    def is_first(self) -> bool:
        """Process 0 alone writes to the run folder."""
        return self.index == 0

    def notes(self) -> list[str]:
        """What the user should know about how the processes were started."""
        return slurm.notes()

    def share(self, value: Result) -> list[Result]:
        """Every process's value, which JSON must hold. It returns once all have given theirs."""
        return [value]

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Waits for every process to get through the block. Bad input to one is an error in all."""
        return contextlib.nullcontext()

    def on_first(self, action: Callable[[], Result]) -> Result:
        """Runs `action` in process 0, and gives every process its result, which JSON must hold."""
        return action()

    def require_same(self, facts: Mapping[str, Any]) -> None:
        """Raises `UsageError` if another process has other facts."""

    def connect(self, mesh: jax.sharding.Mesh) -> None:
        """Makes the first collective among the devices of `mesh`."""

    def watched(self) -> contextlib.AbstractContextManager[None]:
        """Within the block, the loss of another process raises `TrainingStalled`."""
        return contextlib.nullcontext()

    def watchdog(self, timeout: float | None, mesh: jax.sharding.Mesh) -> Watchdog:
        return Watchdog(timeout)

    def stopper(self, mesh: jax.sharding.Mesh, watchdog: Watchdog) -> Stopper:
        return Stopper()


STALL_TIMEOUT = 600.0
"""The default with several processes, where a run without one could wait for ever."""

_BROKEN_LINK = re.compile(r"Gloo \w|NCCL operation|UNAVAILABLE: |DEADLINE_EXCEEDED: ")
_CANNOT_WRITE = 1000
"""A reason to stop that the processes share as they do a signal's number."""


class Cluster(Processes):
    def __init__(self) -> None:
        self.count, self.index = jax.process_count(), number(jax.process_index())

    def notes(self) -> list[str]:
        hosts = share(socket.gethostname())
        where = f"This is process {self.index}. Process 0, on {hosts[0]}, writes the run folder."
        return super().notes() + ([where] if len(set(hosts)) > 1 else [])

    def share(self, value: Result) -> list[Result]:
        return share(value)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            share(str(error))
            raise
        for process, message in enumerate(share(None)):
            if message is not None:
                raise UsageError(f"In process {process}: {message}")

    def on_first(self, action: Callable[[], Result]) -> Result:
        with self.together():
            result = action() if self.is_first else None
        return share(result)[0]

    def require_same(self, facts: Mapping[str, Any]) -> None:
        first, *others = share(dict(facts))
        for process, theirs in enumerate(others, start=1):
            names = sorted(name for name in first | theirs if first.get(name) != theirs.get(name))
            if names:
                differences = (f"{name} is {theirs.get(name)} against {first.get(name)}" for name in names)
                raise UsageError(f"Process {process} differs from process 0: {'; '.join(differences)}.")

    def take_number(self, own: int | None) -> None:
        """The processes' first collective. Without numbers of their own, they have JAX's indices."""
        with _stdout_muted(), self.watched():
            renumber(own)
        self.index = number(jax.process_index())

    def connect(self, mesh: jax.sharding.Mesh) -> None:
        with _stdout_muted(), self.watched(), self.together():  # Gloo announces each new group of devices
            jax.block_until_ready(_largest(0, mesh))

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        try:
            yield
        except TrainingStalled as stall:
            stall.abrupt = True
            raise
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # the latter is JAX's too, on some paths
            if isinstance(error, UsageError) or not _BROKEN_LINK.search(str(error)):
                raise
            cause = str(error).partition("\n")[0][-200:]
            lost = watchdog.stalled(f"Process {self.index} has lost contact with another process: {cause}")
            lost.abrupt = True
            raise lost from error

    def watchdog(self, timeout: float | None, mesh: jax.sharding.Mesh) -> Watchdog:
        first, *others = mesh.local_devices
        return _ClusterWatchdog(timeout or STALL_TIMEOUT, in_turn=first.platform == "cpu" and not others)

    def stopper(self, mesh: jax.sharding.Mesh, watchdog: Watchdog) -> Stopper:
        return _ClusterStopper(self, mesh, watchdog)


class _ClusterWatchdog(Watchdog):
    """With `in_turn`, each program ends before the next one starts.

    On one CPU device, XLA runs programs side by side. The processes' collectives would then get mixed up.
    """

    timeout: float

    def __init__(self, timeout: float, in_turn: bool) -> None:
        super().__init__(timeout)
        self._in_turn = in_turn

    def watch(
        self,
        action: Callable[[], Result],
        activity: str,
        meanwhile: Callable[[], object] | None = None,
        uneven: bool = False,
    ) -> Result:
        def act() -> Result:
            return jax.block_until_ready(action()) if self._in_turn else action()

        timeout = max(self.timeout, watchdog.PATIENCE * uneven)
        return watchdog.watched(
            act, timeout, "the learner", f"{activity} with the other processes", meanwhile
        )

    def with_others(self, action: Callable[[], Result], activity: str) -> Result:
        return self.watch(action, activity, uneven=True)


class _ClusterStopper(Stopper):
    """A process acts on a reason to stop only once all know of it, so that they save at the same update."""

    abandons_work = saves_after_an_error = False

    def __init__(self, cluster: Cluster, mesh: jax.sharding.Mesh, watchdog: Watchdog) -> None:
        super().__init__()
        self._cluster, self._mesh, self._watchdog = cluster, mesh, watchdog
        self._started = False
        self._write_error: UsageError | None = None

    @contextlib.contextmanager
    def holding_signals(self, warm_up: Callable[[], None]) -> Iterator[None]:
        with self._deferred():  # a process that left while compiling would look like a crash to the others
            warm_up()
            yield

    def poll(self) -> jax.Array | None:
        if not self._started:  # each process's environments take their own time to start
            self._watchdog.with_others(lambda: share(None), "starting")
            self._started = True
        own = _CANNOT_WRITE if self._write_error else self.received
        return self._watchdog.watch(lambda: _largest(own, self._mesh), "starting an update")

    def must_stop(self, polled: SupportsInt | None) -> bool:
        self.reason = 0 if polled is None else int(polled)
        return bool(self.reason)

    def cannot_write(self, error: UsageError) -> None:
        self._write_error = error  # the others learn of it with the next update

    def finish(self) -> None:
        def raise_any_error() -> None:
            with self._cluster.together():
                if self._write_error is not None:
                    raise self._write_error

        self._watchdog.with_others(raise_any_error, "stopping")


def _largest(own: int, mesh: jax.sharding.Mesh) -> jax.Array:
    """The largest of the processes' numbers. It is computed on the devices, in turn with the steps."""
    split = jax.NamedSharding(mesh, devices.SPLIT)
    return _maximum(mesh)(
        jax.make_array_from_callback((mesh.size,), split, lambda _: np.array([own], np.int32))
    )


@functools.cache
def _maximum(mesh: jax.sharding.Mesh) -> jax.stages.Wrapped:
    return jax.jit(lambda numbers: numbers.max(), out_shardings=jax.NamedSharding(mesh, devices.REPLICATED))


@contextlib.contextmanager
def _stdout_muted() -> Iterator[None]:
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
