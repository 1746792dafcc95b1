"""APG's settings."""

import dataclasses

from jaxrl_sentinel.algorithms.shared.agent import Agent
from jaxrl_sentinel.algorithms.shared.agent_config import AgentConfig
from jaxrl_sentinel.envs.base import Spec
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
    _: dataclasses.KW_ONLY
    target_retention: float = setting(
        0.0, "The share of the target critic that an update keeps. At 0 there is no target critic.", high=1
    )
    critic_epochs: int = setting(4, "Passes of the critic over the steps of an update.")
    critic_learning_rate: float | None = setting(None, "By default learning_rate, with no decay.")

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.horizon_length

    @property
    def dtype(self) -> str:
        return "float64" if self.float64 else "float32"

    @property
    def has_target(self) -> bool:
        return self.terminal_value and self.target_retention > 0

    def agent(self, spec: Spec) -> Agent:
        value_sizes = self.value_hidden_sizes if self.terminal_value else None
        network = self.separate_networks(spec, "APG", value_sizes)
        normalize, clip = self.normalize_observations, self.observation_clip
        return Agent(spec, network, normalize, self.dtype, self.action_noise, observation_clip=clip)

    def batch_memory(self, observation: float, environment: float) -> tuple[float, str]:
        step = observation + 4 * max(self.policy_hidden_sizes, default=0) + environment
        return step, "the stored states: lower horizon_length or num_envs"
