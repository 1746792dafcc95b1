"""`locate` names the operation that made a function's output non-finite. It is built on `sentinel.replay`.

Read it in this order:

    api          `locate` and `locate_progress`
    verdict      runs the search, and chooses the verdict
    tracing      traces the function so that non-finite constants can be blamed
    search/      follows non-finite output elements back to their origin
    trials       mends lines in the replay, to test a suspect or a remedy
    indirect     blames a value that did its harm as a condition, a mask or an index
    located      gathers all that is known about an origin
    explain/     adds findings about that origin: its cause, a growth rate, the nearest probes
    diagnosis    the result, which `text` puts into words

`nonfinite` has the tests for NaN and infinity that all of these share.
"""

from jaxrl_sentinel.sentinel.locate.api import Locator, locate, locate_known_fault, locate_progress
from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis
from jaxrl_sentinel.sentinel.replay.source import Frame

__all__ = ["Diagnosis", "Frame", "Locator", "locate", "locate_known_fault", "locate_progress"]
