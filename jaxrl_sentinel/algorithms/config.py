"""The settings that every algorithm has. Where Brax's trainers have the same one, the name is the same."""

import abc
import dataclasses
import math
from collections.abc import Collection
from typing import Any, Self

import optax

from jaxrl_sentinel.algorithms import own_parts
from jaxrl_sentinel.algorithms.agent import Agent
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.schema import Schema, part, setting


@dataclasses.dataclass(frozen=True)
class AlgorithmConfig(Schema, abc.ABC):
    """All sizes are totals over the devices."""

    num_envs: int = setting(64, "Environments stepped side by side.")
    learning_rate: float = setting(1e-3, "The optimiser's step size.", high=3e38, zero=True)
    decay_steps: int | None = setting(None, "Steps over which the rate falls to a tenth.", high=2**63 - 1)
    discounting: float = setting(0.99, "The discount, γ.", high=1, zero=True)
    reward_scaling: float = setting(1.0, "Multiplies rewards in the loss, not in reports.", high=3e38)
    max_grad_norm: float = setting(1.0, "Clips the norm of the gradient.", high=3e38)
    normalize_observations: bool = setting(True, "Standardise observations with running statistics.")
    policy_hidden_sizes: tuple[int, ...] = setting((64, 64), "The policy's layers, as in 64,64.")
    value_hidden_sizes: tuple[int, ...] = setting((128, 128), "The value function's layers.")
    network: object = part("auto", "By default, by observation shape.", "auto", "mlp", "nature", "impala")
    optimizer: object = part("adam", "RMSProp has IMPALA's constants.", "adam", "rmsprop")

    @property
    @abc.abstractmethod
    def steps_per_update(self) -> int: ...

    @abc.abstractmethod
    def agent(self, spec: Spec) -> Agent: ...

    @abc.abstractmethod
    def fit(self, devices: int, fixed: Collection[str], on_host: bool = False) -> Self:
        """The nearest config whose batch divides. Settings that are `fixed` do not move."""

    def require_divisible(self, devices: int, on_host: bool = False) -> None:
        if self.num_envs % devices and not on_host:
            raise UsageError(f"num_envs ({self.num_envs}) must be divisible by the {devices} devices.")
        if self.steps_per_update >= 2**31:
            raise UsageError(f"One update would hold {self.steps_per_update:,} steps. The limit is 2**31.")

    def make_optimizer(self, descents_per_update: int = 1, **adam: Any) -> optax.GradientTransformation:
        rate = self.schedule(descents_per_update)
        if self.optimizer == "adam":
            return optax.adam(rate, **adam)
        if self.optimizer == "rmsprop":
            return optax.rmsprop(rate, decay=0.99, eps=0.01, initial_scale=1.0)
        return own_parts.optimizer(self.optimizer, rate)

    def schedule(self, descents_per_update: int = 1) -> optax.ScalarOrSchedule:
        """The learning rate. Decay stops short of zero, so that a run which is extended still learns."""
        if self.decay_steps is None:
            return self.learning_rate
        descents = math.ceil(self.decay_steps / self.steps_per_update * descents_per_update)
        return optax.linear_schedule(self.learning_rate, self.learning_rate / 10, min(descents, 2**31 - 1))
