"""V-trace's settings."""

import dataclasses

from jaxrl_sentinel.algorithms.shared.model_free_config import ModelFreeConfig
from jaxrl_sentinel.schema import setting


@dataclasses.dataclass(frozen=True)
class Config(ModelFreeConfig):
    """An update collects `batch_size × unroll_length` steps."""

    batch_size: int = 64
    max_grad_norm: float = 40.0
    vtrace_lambda: float = setting(1.0, "The λ that shortens V-trace's traces.", high=1, zero=True)
    max_rho: float = setting(1.0, "Clips the importance ratio ρ.", low=1)
    queue_size: int = setting(1, "Batches that the actor may run ahead of the learner.", high=1024)

    @property
    def minibatches(self) -> int:
        return 1

    @property
    def batches_ahead(self) -> int:
        return self.queue_size

    def speed_advice(self) -> dict[str, str]:
        return {
            "learning": "Raise --batch-size; on accelerators, try --bfloat16 or more --devices.",
            "transfer": "Raise --batch-size.",
        }
