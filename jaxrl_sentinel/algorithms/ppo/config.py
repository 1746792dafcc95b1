"""PPO's settings. Where Brax's trainer has the same setting, the name is the same."""

import dataclasses
import math
from collections.abc import Collection

from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.schema import Schema, setting


@dataclasses.dataclass(frozen=True)
class Config(Schema):
    """All sizes are totals over the devices."""

    num_envs: int = setting(64, "Environments stepped side by side.")
    unroll_length: int = setting(16, "Steps in a trajectory.")
    batch_size: int = setting(16, "Trajectories in a minibatch.")
    num_minibatches: int = setting(8, "Minibatches collected for each update.")
    num_updates_per_batch: int = setting(4, "Epochs: passes over the minibatches of an update.")
    learning_rate: float = setting(1e-3, "Adam's step size.", high=3e38, zero=True)
    discounting: float = setting(0.97, "The discount, γ.", high=1, zero=True)
    gae_lambda: float = setting(0.95, "The λ of advantage estimation.", high=1, zero=True)
    clipping_epsilon: float = setting(0.3, "How far the probability ratio may move from 1.")
    entropy_cost: float = setting(1e-3, "The weight of the entropy bonus.", zero=True)
    vf_coefficient: float = setting(0.5, "The weight of half the squared value error.", zero=True)
    reward_scaling: float = setting(1.0, "Multiplies rewards in the loss, not in reports.", high=3e38)
    max_grad_norm: float = setting(1.0, "Clips the norm of the averaged gradient.", high=3e38)
    normalize_observations: bool = setting(True, "Standardise observations with running statistics.")
    policy_hidden_sizes: tuple[int, ...] = setting((64, 64), "The policy's layers, as in 64,64.")
    value_hidden_sizes: tuple[int, ...] = setting((128, 128), "The value function's layers.")

    @property
    def steps_per_update(self) -> int:
        return self.batch_size * self.num_minibatches * self.unroll_length

    def fit(self, devices: int, fixed: Collection[str]) -> "Config":
        """Rounds `num_envs` and `batch_size` up until the batch divides, unless they are among `fixed`."""
        num_envs, batch_size = self.num_envs, self.batch_size
        if "num_envs" not in fixed:
            num_envs = _round_up(num_envs, devices)
            if "batch_size" in fixed:
                sizes = range(num_envs, 0, -devices)
                num_envs = next((n for n in sizes if batch_size * self.num_minibatches % n == 0), num_envs)
        if "batch_size" not in fixed:
            whole_unrolls = num_envs // math.gcd(num_envs, self.num_minibatches)
            equal_shares = devices // math.gcd(devices, self.unroll_length)
            batch_size = _round_up(batch_size, math.lcm(whole_unrolls, equal_shares))
        fitted = dataclasses.replace(self, num_envs=num_envs, batch_size=batch_size)
        fitted.require_divisible(devices)
        return fitted

    def require_divisible(self, devices: int) -> None:
        if self.num_envs % devices:
            raise UsageError(f"num_envs ({self.num_envs}) must be divisible by the {devices} devices.")
        if self.batch_size * self.num_minibatches % self.num_envs:
            raise UsageError(
                f"batch_size × num_minibatches ({self.batch_size} × {self.num_minibatches}) must be "
                f"divisible by num_envs ({self.num_envs}), so that every environment gives as many trajectories."
            )
        if self.batch_size * self.unroll_length % devices:
            raise UsageError(
                f"A minibatch of batch_size × unroll_length ({self.batch_size} × {self.unroll_length}) steps "
                f"must be divisible by the {devices} devices."
            )
        if self.steps_per_update >= 2**31:
            raise UsageError(f"One update would hold {self.steps_per_update:,} steps. The limit is 2**31.")


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
