"""The settings that every algorithm has. Where Brax's trainers have the same one, the name is the same."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple, Self

import jax

from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.schema import Schema, setting

Preset = dict[str, Any]
"""Values for some of a run's settings, by name."""

EPISODE_LENGTH = 1000
"""The time limit of an episode, if neither the user nor the task gives one."""


class Derived(NamedTuple):
    """In a preset, a value that depends on other settings, which the user may have changed."""

    from_others: Callable[[Preset], Any]


WHOLE_RUN = Derived(lambda settings: settings["steps"])


class Layout(NamedTuple):
    """What a batch must be divided among."""

    devices: int
    on_host: bool = False
    """There a batch takes its trajectories from any environments, so the devices share only the batch."""


class Scaling(NamedTuple):
    """What an algorithm does to its inputs, for a warning on their size. None where it has no setting."""

    reward_scaling: float | None = None
    normalize_rewards: bool | None = None
    normalize_observations: bool | None = None


@dataclasses.dataclass(frozen=True)
class AlgorithmConfig(Schema, abc.ABC):
    """All sizes are totals over the devices."""

    network_settings: ClassVar[tuple[str, ...]] = ()
    """Those that give the weights their meaning. With `init_from`, they default to the other run's."""

    num_envs: int = setting(64, "Environments stepped side by side.")

    @property
    @abc.abstractmethod
    def steps_per_update(self) -> int: ...

    @property
    def dtype(self) -> str:
        """With "float64", the trainer turns on `jax.enable_x64` and simulates in double precision."""
        return "float32"

    @property
    def scaling(self) -> Scaling:
        return Scaling()

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return jax.enable_x64(True) if self.dtype == "float64" else contextlib.nullcontext()

    def fit(self, layout: Layout, fixed: Collection[str]) -> Self:
        """The nearest config whose batch divides among the devices. Settings that are `fixed` do not move."""
        fitted = dataclasses.replace(self, **self._nearest_sizes(layout, fixed))
        fitted.require_divisible(layout)
        return fitted

    def _nearest_sizes(self, layout: Layout, fixed: Collection[str]) -> Preset:
        devices = layout.devices
        return {} if "num_envs" in fixed else {"num_envs": devices * max(1, round(self.num_envs / devices))}

    def require_divisible(self, layout: Layout) -> None:
        if self.num_envs % layout.devices:
            raise UsageError(f"num_envs ({self.num_envs}) must be divisible by the {layout.devices} devices.")
        if self.steps_per_update >= 2**31:
            raise UsageError(f"One update would hold {self.steps_per_update:,} steps. The limit is 2**31.")

    def batch_memory(self, observation: float, environment: float) -> tuple[float, str]:
        """The fewest bytes that an update keeps for each step, and how to lower them.

        The arguments are the bytes of one observation, and of one environment's state.
        """
        return observation, "a batch: lower num_envs or the number of steps in an update"


@dataclasses.dataclass(frozen=True)
class RolloutConfig(AlgorithmConfig):
    """For an algorithm that learns from a batch of trajectories. It is `js.Algorithm.Config`."""

    unroll_length: int = setting(16, "Steps in a trajectory.")

    @property
    def trajectories(self) -> int:
        """How many an update collects."""
        return self.num_envs

    @property
    def steps_per_update(self) -> int:
        return self.trajectories * self.unroll_length

    @property
    def batches_ahead(self) -> int:
        """How far an actor on the host may run ahead of the learner. At 0 the algorithm is on-policy."""
        return 0

    def speed_advice(self) -> dict[str, str]:
        """What to try when "learning" or the "transfer" of batches takes most of a host run's time."""
        return {}
