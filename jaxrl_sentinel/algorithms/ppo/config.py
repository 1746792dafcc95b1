"""PPO's settings."""

import dataclasses
from collections.abc import Collection
from typing import Any, Self

import optax

from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.shared import own_parts
from jaxrl_sentinel.algorithms.shared.model_free_config import ModelFreeConfig
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.rl.adaptive_rate import scale_by_kl
from jaxrl_sentinel.schema import setting


@dataclasses.dataclass(frozen=True)
class Config(ModelFreeConfig):
    """An update collects `batch_size × num_minibatches × unroll_length` steps."""

    discounting: float = 0.97
    num_minibatches: int = setting(8, "Minibatches collected for each update.")
    num_updates_per_batch: int = setting(4, "Epochs: passes over the minibatches of an update.")
    gae_lambda: float = setting(0.95, "The λ of advantage estimation.", high=1, zero=True)
    clipping_epsilon: float = setting(0.3, "How far the probability ratio may move from 1.")
    clipping_epsilon_value: float | None = setting(None, "How far the value may move in one update.")
    normalize_advantage: bool = setting(True, "Standardise the advantages of each update.")
    _: dataclasses.KW_ONLY
    stray_cost: float = setting(3.0, "Pulls back a probability ratio that has halved or doubled.", zero=True)
    desired_kl: float | None = setting(None, "Adapt the learning rate to keep the KL divergence near this.")
    min_learning_rate: float = setting(1e-5, "The lowest rate to which desired_kl may lead.")
    max_learning_rate: float = setting(1e-2, "The highest rate to which desired_kl may lead.")

    @property
    def minibatches(self) -> int:
        return self.num_minibatches

    @property
    def descents_per_update(self) -> int:
        return self.num_updates_per_batch * self.num_minibatches

    def fit(self, devices: int, fixed: Collection[str], on_host: bool = False) -> Self:
        """`desired_kl` replaces a preset's decay."""
        fitted = super().fit(devices, fixed, on_host)
        if self.desired_kl is None or "decay_steps" in fixed:
            return fitted
        return dataclasses.replace(fitted, decay_steps=None)

    def make_optimizer(self, descents: int, steps: int, **adam: Any) -> optax.GradientTransformation:
        if self.desired_kl is None:
            return super().make_optimizer(descents, steps, **adam)
        if self.decay_steps is not None or own_parts.is_ready_made(self.optimizer):
            other = "decay_steps" if self.decay_steps else "a ready-made optimizer"
            raise UsageError(f"desired_kl and {other} would both set the learning rate. Choose one.")
        if (low := self.min_learning_rate) > (high := self.max_learning_rate):
            raise UsageError(f"min_learning_rate ({low}) is above max_learning_rate ({high}).")
        at_unit_rate = dataclasses.replace(self, learning_rate=1.0, desired_kl=None)
        return optax.chain(
            at_unit_rate.make_optimizer(descents, steps, **adam),
            scale_by_kl(self.learning_rate, self.desired_kl, (low, high), AXIS),
        )

    def speed_advice(self) -> dict[str, str]:
        return {
            "learning": "Lower --num-updates-per-batch; on accelerators, try --bfloat16 or more --devices.",
            "transfer": "Use --algo vtrace, which transfers while it learns.",
        }
