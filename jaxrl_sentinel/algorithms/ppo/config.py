"""PPO's settings."""

import dataclasses
import math
from collections.abc import Collection
from typing import Self

from jaxrl_sentinel.algorithms.agent import Agent
from jaxrl_sentinel.algorithms.config import AlgorithmConfig
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.networks.actor_critic import ActorCritic
from jaxrl_sentinel.schema import inherited, setting


@dataclasses.dataclass(frozen=True)
class Config(AlgorithmConfig):
    discounting: float = inherited(AlgorithmConfig, "discounting", 0.97)
    unroll_length: int = setting(16, "Steps in a trajectory.")
    batch_size: int = setting(16, "Trajectories in a minibatch.")
    num_minibatches: int = setting(8, "Minibatches collected for each update.")
    num_updates_per_batch: int = setting(4, "Epochs: passes over the minibatches of an update.")
    gae_lambda: float = setting(0.95, "The λ of advantage estimation.", high=1, zero=True)
    clipping_epsilon: float = setting(0.3, "How far the probability ratio may move from 1.")
    entropy_cost: float = setting(1e-3, "The weight of the entropy bonus.", zero=True)
    vf_coefficient: float = setting(0.5, "The weight of half the squared value error.", zero=True)

    def agent(self, spec: Spec) -> Agent:
        network = ActorCritic(spec.policy_outputs, self.policy_hidden_sizes, self.value_hidden_sizes)
        return Agent(spec, network, self.normalize_observations)

    @property
    def steps_per_update(self) -> int:
        return self.batch_size * self.num_minibatches * self.unroll_length

    def fit(self, devices: int, fixed: Collection[str], on_host: bool = False) -> Self:
        """The nearest config whose batch divides. Only `num_envs` and `batch_size` move, unless `fixed`."""

        def batch_size_for(num_envs: int) -> int:
            whole_unrolls = num_envs // math.gcd(num_envs, self.num_minibatches)
            unit = math.lcm(whole_unrolls, devices // math.gcd(devices, self.unroll_length))
            return self.batch_size if "batch_size" in fixed else unit * max(1, round(self.batch_size / unit))

        def distance(num_envs: int) -> tuple[bool, float]:
            size = batch_size_for(num_envs)
            change = 2 * abs(math.log(size / self.batch_size)) + abs(math.log(num_envs / self.num_envs))
            return size * self.num_minibatches % num_envs != 0, change

        options = (
            [self.num_envs] if "num_envs" in fixed else range(devices, 2 * self.num_envs + devices, devices)
        )
        num_envs = min(options, key=distance)
        fitted = dataclasses.replace(self, num_envs=num_envs, batch_size=batch_size_for(num_envs))
        fitted.require_divisible(devices)
        return fitted

    def require_divisible(self, devices: int, on_host: bool = False) -> None:
        super().require_divisible(devices, on_host)
        if self.batch_size * self.num_minibatches % self.num_envs:
            raise UsageError(
                f"batch_size × num_minibatches ({self.batch_size} × {self.num_minibatches}) must be "
                f"divisible by num_envs ({self.num_envs}), so that all environments give the same number."
            )
        if self.batch_size * self.unroll_length % devices:
            raise UsageError(
                f"A minibatch of batch_size × unroll_length ({self.batch_size} × {self.unroll_length}) steps "
                f"must be divisible by the {devices} devices."
            )
