"""`locate` names the operation that made a function's output non-finite. It is built on `sentinel.replay`.

Read it in this order:

    api          `locate`, `Locator` for many calls of one function, and `locate_progress`
    verdict      runs the search, and chooses the verdict
    tracing      traces the function so that non-finite constants can be blamed
    search/      follows non-finite output elements back to their origin
    trials       mends lines in the replay, to test a suspect or a remedy
    blame        gathers all that is known about an origin, even one that did its harm as a condition
    diagnosis    the result, and its text

After the search, each of these adds one finding:

    remedies     the likely cause, and what to do about it
    operand      how an operand left its domain, and so whether a clip is right
    members      which member of each `vmap` failed, and which others did
    growth       how fast a loop's carry grew before it overflowed
    probes       the probes before and after the fault
    fusion       the operations that fail only when they are compiled together

`nonfinite` has the tests for NaN and infinity that all of these share.
"""

from jaxrl_sentinel.sentinel.locate.api import Locator, locate, locate_known_fault, locate_progress
from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis
from jaxrl_sentinel.sentinel.replay.source import Frame

__all__ = ["Diagnosis", "Frame", "Locator", "locate", "locate_known_fault", "locate_progress"]
