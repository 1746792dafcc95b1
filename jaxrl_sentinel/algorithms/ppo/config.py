"""PPO's settings."""

import dataclasses

from jaxrl_sentinel.algorithms.shared.model_free_config import ModelFreeConfig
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

    @property
    def minibatches(self) -> int:
        return self.num_minibatches

    @property
    def descents_per_update(self) -> int:
        return self.num_updates_per_batch * self.num_minibatches

    def speed_advice(self) -> dict[str, str]:
        return {
            "learning": "Lower --num-updates-per-batch; on accelerators, try --bfloat16 or more --devices.",
            "transfer": "Use --algo vtrace, which transfers while it learns.",
        }
