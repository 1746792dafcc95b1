"""`locate`: names the operation that made a function's output non-finite.

Read it in this order.

    verdict      the entry point: run, trace, search, conclude
    call         the function and its arguments
    program      the form in which it is replayed, made by `build` with `source` and `devices`
    replay       runs blocks and loops, with `kernels`, `moves` and `staging`
    search       follows bad elements back, through one operation by `flow`, leaving a `trail`
    loops        does so through a loop, taking a `shortcut` where it can: `precedent` or `lifeline`
    diagnosis    the result, put into words by `text`

`growth`, `probes`, `remedies`, `shrink` and `precision` each add one finding to the diagnosis.
"""

from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis
from jaxrl_sentinel.sentinel.locate.progress import locate_progress
from jaxrl_sentinel.sentinel.locate.verdict import locate

__all__ = ["Diagnosis", "locate", "locate_progress"]
