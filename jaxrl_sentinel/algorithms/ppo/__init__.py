"""Proximal policy optimisation (Schulman et al., 2017)."""

from jaxrl_sentinel.algorithms.ppo.config import Config
from jaxrl_sentinel.algorithms.ppo.step import PPO

__all__ = ["PPO", "Config"]
