"""V-trace's settings."""

import dataclasses

from jaxrl_sentinel.algorithms.model_free_config import ModelFreeConfig
from jaxrl_sentinel.schema import inherited, setting


@dataclasses.dataclass(frozen=True)
class Config(ModelFreeConfig):
    batch_size: int = inherited(ModelFreeConfig, "batch_size", 64)
    max_grad_norm: float = inherited(ModelFreeConfig, "max_grad_norm", 40.0)
    vtrace_lambda: float = setting(1.0, "The λ that shortens V-trace's traces.", high=1, zero=True)
    max_rho: float = setting(1.0, "Clips the importance ratio ρ.", low=1)
    queue_size: int = setting(1, "Batches that the actor may run ahead of the learner.", high=1024)

    @property
    def minibatches(self) -> int:
        return 1
