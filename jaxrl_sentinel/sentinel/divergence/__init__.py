"""`locate_divergence` names the line where one device's own value entered a leaf that all devices share.

It is built on `sentinel.replay`. Read it in this order:

    api       `locate_divergence`
    leaves    which outputs should be the same on every device, and are not
    entry     follows such a leaf back to where it met a per-device value
    source    works out which argument that value came from
    report    the result, with its remedy
"""

from jaxrl_sentinel.sentinel.divergence.api import locate_divergence
from jaxrl_sentinel.sentinel.divergence.report import DivergenceReport

__all__ = ["DivergenceReport", "locate_divergence"]
