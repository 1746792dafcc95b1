"""Analytic policy gradients, with an optional learned terminal value (Xu et al., 2022)."""

from jaxrl_sentinel.algorithms.apg.config import Config
from jaxrl_sentinel.algorithms.apg.step import APG

__all__ = ["APG", "Config"]
