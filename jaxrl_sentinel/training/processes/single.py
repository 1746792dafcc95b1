"""A run in one process, which has nobody to wait for or agree with."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxrl_sentinel.training.processes import slurm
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

    def share(self, value: Any) -> list[Any]:
        """Every process's value, which JSON must hold. It returns once all have given theirs."""
        return [value]

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Waits for every process to get through the block. Bad input to one is an error in all."""
        return contextlib.nullcontext()

    def on_first(self, action: Callable[[], Any]) -> Any:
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
