"""`compare` runs a function in two ways, and names the operation that makes them differ.

It is built on `sentinel.replay`. Read it in this order:

    api        `compare`
    sides      the two runs, for each thing that a function can be compared against
    judging    whether their outputs differ by more than rounding explains
    origin     bisects for the operations that must be exact for the difference to go
    advice     the cause and the remedy, for the `report`
"""

from jaxrl_sentinel.sentinel.compare.api import compare
from jaxrl_sentinel.sentinel.compare.report import Comparison
from jaxrl_sentinel.sentinel.compare.sides import Against

__all__ = ["Against", "Comparison", "compare"]
