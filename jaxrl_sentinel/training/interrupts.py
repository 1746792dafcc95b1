"""Holds Ctrl-C and SIGTERM back until the state has been saved."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@dataclasses.dataclass
class Request:
    """Signal numbers, or 0."""

    received: int = 0
    """By this process."""
    agreed: int = 0
    """The one that all processes know of, and are stopping for."""


@contextlib.contextmanager
def deferred(request: Request) -> Iterator[None]:
    """The first signal is noted in `request`, and delivered on leaving. A second is delivered at once."""
    on_main = threading.current_thread() is threading.main_thread()  # no other thread may set handlers
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def hold(number: int, _: FrameType | None) -> None:
        request.received = number
        restore()

    for number in previous:
        signal.signal(number, hold)
    try:
        yield
    finally:
        restore()
    if stopping := request.agreed or request.received:
        signal.raise_signal(stopping)
        raise KeyboardInterrupt  # the signal's own handler let it pass, but the run has stopped short
