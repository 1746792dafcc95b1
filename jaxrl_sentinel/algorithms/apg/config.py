"""APG's settings."""

import dataclasses
from collections.abc import Collection
from typing import Any, Self

from jaxrl_sentinel.algorithms import own_parts
from jaxrl_sentinel.algorithms.agent import Agent
from jaxrl_sentinel.algorithms.config import AlgorithmConfig
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.networks.actor_critic import ActorCritic
from jaxrl_sentinel.schema import inherited, setting


@dataclasses.dataclass(frozen=True)
class Config(AlgorithmConfig):
    num_envs: int = inherited(AlgorithmConfig, "num_envs", 32)
    learning_rate: float = inherited(AlgorithmConfig, "learning_rate", 3e-3)
    horizon_length: int = setting(32, "Steps that the gradient goes back through.")
    action_noise: float = setting(0.1, "Multiplies the learned spread of the actions.", zero=True)
    terminal_value: bool = setting(False, "Learn the value of what lies beyond the horizon.")
    max_dropped_share: float = setting(
        0.25, "Reject an update if more of its environments' gradients are not finite.", high=1, zero=True
    )
    float64: bool = setting(False, "Simulate and learn in double precision.")

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.horizon_length

    def agent(self, spec: Spec) -> Agent:
        dtype = "float64" if self.float64 else "float32"
        value_sizes = self.value_hidden_sizes if self.terminal_value else None
        network: Any = ActorCritic(spec.policy_outputs, self.policy_hidden_sizes, value_sizes, dtype)
        if self.network in ("nature", "impala"):
            raise UsageError(
                f"APG cannot use the {self.network} network, whose policy and value share a torso."
            )
        if self.network not in ("auto", "mlp"):
            network = own_parts.network(self.network, spec)
        return Agent(spec, network, self.normalize_observations, dtype, self.action_noise)

    def fit(self, devices: int, fixed: Collection[str], on_host: bool = False) -> Self:
        num_envs = self.num_envs if "num_envs" in fixed else devices * max(1, round(self.num_envs / devices))
        fitted = dataclasses.replace(self, num_envs=num_envs)
        fitted.require_divisible(devices)
        return fitted
