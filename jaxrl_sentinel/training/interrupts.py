"""Holds Ctrl-C and SIGTERM back until the state has been saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferred() -> Iterator[threading.Event]:
    """Yields an event that the first signal sets. It is delivered on leaving, and a second one at once."""
    asked, received = threading.Event(), []
    on_main = threading.current_thread() is threading.main_thread()  # no other thread may set handlers
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def hold(number: int, _: FrameType | None) -> None:
        received.append(number)
        asked.set()
        restore()

    for number in previous:
        signal.signal(number, hold)
    try:
        yield asked
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # the signal's own handler let it pass, but the run has stopped short
