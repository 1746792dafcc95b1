"""Holds Ctrl-C and SIGTERM back until the state has been saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from jaxrl_sentinel.errors import UsageError


class Stopper:
    """Decides when a run in one process stops early."""

    def __init__(self) -> None:
        self.received = 0
        """The number of the signal that this process got, or 0."""
        self.reason = 0
        """Not 0 once the loop must stop."""

    @contextlib.contextmanager
    def holding_signals(self, warm_up: Callable[[], None]) -> Iterator[None]:
        warm_up()  # with nothing to save yet, a signal may end this at once
        with self._deferred():
            yield

    def poll(self) -> Any:
        """Called as an update starts. `must_stop` gets the result when that update has ended."""

    def must_stop(self, polled: Any) -> bool:
        self.reason = self.received
        return bool(self.reason)

    @property
    def abandons_evaluation(self) -> bool:
        return bool(self.received)

    @property
    def saves_after_an_error(self) -> bool:
        """A second signal means "now"."""
        return not self.received

    def cannot_write(self, error: UsageError) -> None:
        raise error

    def finish(self) -> None:
        """Raises any error that `cannot_write` held back."""

    @contextlib.contextmanager
    def _deferred(self) -> Iterator[None]:
        """The first signal is noted, and delivered on leaving. A second is delivered at once."""
        previous = _handlers()

        def hold(number: int, _: FrameType | None) -> None:
            self.received = number
            _install(previous)

        _install(dict.fromkeys(previous, hold))
        try:
            yield
        finally:
            _install(previous)
        if number := self.reason or self.received:
            signal.raise_signal(number)
            raise KeyboardInterrupt  # the signal's own handler let it pass, but the run has stopped short


@contextlib.contextmanager
def immediate() -> Iterator[None]:
    """Lets a signal end the process during a native call, in which Python's handlers cannot run."""
    previous = _handlers()
    _install(dict.fromkeys(previous))
    try:
        yield
    finally:
        _install(previous)


def _handlers() -> dict[int, Any]:
    on_main = threading.current_thread() is threading.main_thread()  # no other thread may set handlers
    return {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main}


def _install(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
