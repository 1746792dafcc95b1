"""`watch` catches the first call of a function that goes wrong, inside any transformation.

api        `watch`, and what it keeps on the host
calls      one traced call of the function, and its replay
taps       identities around the call, whose transposes see its cotangents
reports    the check on the device, which sends a bad call to the host
"""

from jaxrl_sentinel.sentinel.watch.api import Watched, watch

__all__ = ["Watched", "watch"]
