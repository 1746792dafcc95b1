"""The V-trace actor-critic of IMPALA (Espeholt et al., 2018)."""

from jaxrl_sentinel.algorithms.vtrace.config import Config
from jaxrl_sentinel.algorithms.vtrace.step import VTrace

__all__ = ["Config", "VTrace"]
