"""SAC's settings. They have the names and meanings of Brax's."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from jaxrl_sentinel.algorithms.config import RolloutConfig
from jaxrl_sentinel.algorithms.shared.agent import Agent
from jaxrl_sentinel.algorithms.shared.agent_config import AgentConfig
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.networks.mlp import Activation
from jaxrl_sentinel.schema import setting


@dataclasses.dataclass(frozen=True)
class Config(RolloutConfig, AgentConfig):
    """An update takes `unroll_length` steps in each environment, and then learns from the replay buffer."""

    network_settings = (*AgentConfig.network_settings, "q_network_layer_norm")

    num_envs: int = 16
    max_grad_norm: float = math.inf
    activation: Activation = dataclasses.field(default="relu", kw_only=True)
    batch_size: int = setting(128, "Transitions in one step of the optimiser.")
    grad_updates_per_step: int = setting(4, "Steps of the optimiser each time that all environments step.")
    min_replay_size: int = setting(2048, "Steps to collect before learning begins.", zero=True)
    max_replay_size: int = setting(1_000_000, "Transitions that the replay buffer holds.")
    tau: float = setting(0.005, "How far the target critics move in a step of the optimiser.", high=1)
    q_network_layer_norm: bool = setting(True, "Normalise the critics' hidden layers.")
    entropy_per_action: float = setting(
        -1.0, "The entropy to aim at, for each entry of the action.", high=math.log(2), low=-100
    )

    @property
    def descents_per_update(self) -> int:
        return self.unroll_length * self.grad_updates_per_step

    @property
    def replay_length(self) -> int:
        """Of each environment's part of the buffer. It holds a whole number of trajectories."""
        return math.ceil(self.max_replay_size / self.steps_per_update) * self.unroll_length

    def agent(self, spec: Spec) -> Agent:
        if spec.discrete:
            raise UsageError("SAC needs continuous actions. For discrete ones, use PPO or V-trace.")
        network = self.separate_networks(spec, "SAC", None)
        return Agent(spec, network, self.normalize_observations, observation_clip=self.observation_clip)

    def _nearest_sizes(self, devices: int, fixed: Collection[str], on_host: bool) -> dict[str, Any]:
        sizes = {"num_envs": self.num_envs} | super()._nearest_sizes(devices, fixed, on_host)
        if "batch_size" not in fixed:
            sizes["batch_size"] = sizes["num_envs"] * max(1, round(self.batch_size / sizes["num_envs"]))
        elif "num_envs" not in fixed:
            options = (n for n in range(devices, sizes["num_envs"] + 1, devices) if self.batch_size % n == 0)
            sizes["num_envs"] = max(options, default=sizes["num_envs"])
        return sizes

    def require_divisible(self, devices: int, on_host: bool = False) -> None:
        super().require_divisible(devices)
        if self.min_replay_size > self.max_replay_size:
            raise UsageError(
                f"min_replay_size ({self.min_replay_size}) is above max_replay_size ({self.max_replay_size})."
            )
        if self.batch_size % self.num_envs:
            raise UsageError(
                f"batch_size ({self.batch_size}) must be divisible by num_envs ({self.num_envs}), since each "
                "environment's part of the replay buffer gives the same share of a minibatch."
            )

    def speed_advice(self) -> dict[str, str]:
        return {"learning": "Lower --grad-updates-per-step, --batch-size or --value-hidden-sizes."}
