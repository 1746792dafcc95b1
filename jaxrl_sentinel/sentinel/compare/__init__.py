"""`compare` runs a function in two ways, and names the operation that makes them differ.

It is built on `sentinel.replay`. Read it in this order:

    api        `compare`, and its report
    sides      the two runs, and whether their outputs differ by more than rounding explains
    origin     bisects for the operations that must be exact for the difference to go
    advice     the cause and the remedy
"""

from jaxrl_sentinel.sentinel.compare.api import Comparison, compare
from jaxrl_sentinel.sentinel.compare.sides import Against

__all__ = ["Against", "Comparison", "compare"]
