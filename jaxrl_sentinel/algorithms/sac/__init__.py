"""Soft actor-critic (Haarnoja et al., 2018), with a learned temperature."""

from jaxrl_sentinel.algorithms.sac.config import Config
from jaxrl_sentinel.algorithms.sac.step import SAC

__all__ = ["SAC", "Config"]
