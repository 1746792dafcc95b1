"""The settings of a network and its optimiser."""

import abc
import dataclasses
import math
from collections.abc import Collection
from typing import Any, Self

import optax

from jaxrl_sentinel.algorithms.config import AlgorithmConfig
from jaxrl_sentinel.algorithms.shared import own_parts
from jaxrl_sentinel.algorithms.shared.agent import Agent
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.schema import part, setting


@dataclasses.dataclass(frozen=True)
class AgentConfig(AlgorithmConfig):
    learning_rate: float = setting(1e-3, "The optimiser's step size.", high=3e38, zero=True)
    decay_steps: int | None = setting(None, "Steps over which the rate falls to a tenth.", high=2**63 - 1)
    discounting: float = setting(0.99, "The discount, γ.", high=1, zero=True)
    reward_scaling: float = setting(1.0, "Multiplies rewards in the loss, not in reports.", high=3e38)
    max_grad_norm: float = setting(1.0, "Clips the norm of the gradient.", high=3e38)
    normalize_observations: bool = setting(True, "Standardise observations with running statistics.")
    policy_hidden_sizes: tuple[int, ...] = setting((64, 64), "The policy's layers, as in 64,64.")
    value_hidden_sizes: tuple[int, ...] = setting((128, 128), "The value function's layers.")
    network: object = part("auto", "By default, by observation shape.", "auto", "mlp", "nature", "impala")
    optimizer: object = part("adam", "RMSProp has IMPALA's constants.", "adam", "rmsprop", training_only=True)

    @abc.abstractmethod
    def agent(self, spec: Spec) -> Agent: ...

    def fit(self, devices: int, fixed: Collection[str], on_host: bool = False) -> Self:
        if own_parts.is_ready_made(self.optimizer) and {"learning_rate", "decay_steps"} & set(fixed):
            raise UsageError(
                "A ready-made optimizer has its own learning rate. To set it here, pass a factory."
            )
        return super().fit(devices, fixed, on_host)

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
