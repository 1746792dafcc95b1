"""`watch` catches the first call of a function that goes wrong, inside any transformation.

api        `watch`, and what it keeps on the host
calls      one traced call of the function, and its replay
taps       the check on the device, and the identities around the call that see its cotangents
"""

from jaxrl_sentinel.sentinel.watch.api import Watched, watch

__all__ = ["Watched", "watch"]
