"""`locate_divergence` names the line where one device's own value entered a leaf that all devices share.

It is built on `sentinel.replay`. Read it in this order:

    api       `locate_divergence`, and its report
    leaves    which outputs should be the same on every device and are not, and which argument is behind that
    entry     follows such a leaf back to where it met a per-device value
"""

from jaxrl_sentinel.sentinel.divergence.api import DivergenceReport, locate_divergence

__all__ = ["DivergenceReport", "locate_divergence"]
