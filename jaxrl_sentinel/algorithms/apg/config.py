"""APG's settings."""

import dataclasses
from typing import Any

from jaxrl_sentinel.algorithms.shared import own_parts
from jaxrl_sentinel.algorithms.shared.agent import Agent
from jaxrl_sentinel.algorithms.shared.agent_config import AgentConfig
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.networks.actor_critic import ActorCritic
from jaxrl_sentinel.schema import setting


@dataclasses.dataclass(frozen=True)
class Config(AgentConfig):
    """An update takes `num_envs × horizon_length` steps."""

    num_envs: int = 32
    learning_rate: float = 3e-3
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

    @property
    def dtype(self) -> str:
        return "float64" if self.float64 else "float32"

    def agent(self, spec: Spec) -> Agent:
        value_sizes = self.value_hidden_sizes if self.terminal_value else None
        network: Any = ActorCritic(
            spec.policy_outputs, self.policy_hidden_sizes, value_sizes, self.dtype, self.obs_keys(spec)
        )
        if self.network in ("nature", "impala"):
            raise UsageError(
                f"APG cannot use the {self.network} network, whose policy and value share a torso."
            )
        if self.network not in ("auto", "mlp"):
            network = own_parts.network(self.network, spec)
        return Agent(spec, network, self.normalize_observations, self.dtype, self.action_noise)

    def batch_memory(self, observation: float, environment: float) -> tuple[float, str]:
        step = observation + 4 * max(self.policy_hidden_sizes, default=0) + environment
        return step, "the stored states: lower horizon_length or num_envs"
