"""Holds Ctrl-C, SIGTERM and SIGHUP back until the state has been saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, SupportsInt

from jaxrl_sentinel.errors import UsageError

HANG_UP = getattr(signal, "SIGHUP", None)
SIGNALS = tuple(filter(None, (signal.SIGINT, signal.SIGTERM, HANG_UP)))
holding = threading.Event()
"""Set while a signal would be held back."""
_ECHO, _ECHO_OF_A_HANG_UP = 0.3, 10.0
"""Seconds. Python hears of a signal late if it is busy, and after a hang-up nobody is there to insist."""


class Insistence:
    """Tells a user who insists from one request that arrives twice.

    A hang-up may come twice, or along with SIGTERM, and a wrapper may signal both a process and its group.
    """

    def __init__(self) -> None:
        self._since: float | None = None
        self._echo = _ECHO

    def insists(self, number: int) -> bool:
        if number == HANG_UP:
            self._echo = _ECHO_OF_A_HANG_UP
            return False
        self._since = self._since or time.monotonic()
        return time.monotonic() - self._since > self._echo


class Stopper:
    """Decides when a run in one process stops early."""

    def __init__(self) -> None:
        self.received = 0
        """The number of the signal that this process got, or 0."""
        self.reason = 0
        """Not 0 once the loop must stop."""
        self._hurried = False

    @contextlib.contextmanager
    def holding_signals(self, warm_up: Callable[[], None]) -> Iterator[None]:
        warm_up()  # with nothing to save yet, a signal may end this at once
        with self._deferred():
            yield

    def poll(self) -> SupportsInt | None:
        """Called as an update starts. `must_stop` gets the result when that update has ended."""

    def must_stop(self, polled: SupportsInt | None) -> bool:
        self.reason = self.received
        return bool(self.reason)

    @property
    def abandons_work(self) -> bool:
        return bool(self.received)

    @property
    def saves_after_an_error(self) -> bool:
        """A second signal means "now"."""
        return not self._hurried

    def cannot_write(self, error: UsageError) -> None:
        raise error

    def finish(self) -> None:
        """Raises any error that `cannot_write` held back."""

    @contextlib.contextmanager
    def _deferred(self) -> Iterator[None]:
        """The first signal is noted, and delivered on leaving. A second is delivered at once."""
        previous, user = handlers(), Insistence()

        def hold(number: int, _: FrameType | None) -> None:
            # Two signals that come together reach the handler in either order. The hang-up is the cause.
            self.received = number if number == HANG_UP else self.received or number
            if user.insists(number):
                self._hurried = True
                install(previous)
                signal.raise_signal(number)

        install(dict.fromkeys(previous, hold))
        holding.set()
        try:
            yield
        finally:
            holding.clear()
            install(previous)
        number = self.received if self.received == HANG_UP else self.reason or self.received
        if number:
            signal.raise_signal(number)
            raise KeyboardInterrupt  # the signal's own handler let it pass, but the run has stopped short


@contextlib.contextmanager
def immediate() -> Iterator[None]:
    """Lets a signal end the process during a native call, in which Python's handlers cannot run."""
    previous = handlers()
    install(dict.fromkeys(previous))
    try:
        yield
    finally:
        install(previous)


def handlers() -> dict[int, Any]:
    """Under `nohup`, SIGHUP stays ignored."""
    on_main = threading.current_thread() is threading.main_thread()  # no other thread may set handlers
    found = {number: signal.getsignal(number) for number in SIGNALS if on_main}
    return {number: x for number, x in found.items() if (number, x) != (HANG_UP, signal.SIG_IGN)}


def install(chosen: dict[int, Any]) -> None:
    for number, handler in chosen.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
