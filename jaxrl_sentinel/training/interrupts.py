"""Holds Ctrl-C and SIGTERM back until the state has been saved."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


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
    previous = _handlers()

    def hold(number: int, _: FrameType | None) -> None:
        request.received = number
        _install(previous)

    _install(dict.fromkeys(previous, hold))
    try:
        yield
    finally:
        _install(previous)
    if stopping := request.agreed or request.received:
        signal.raise_signal(stopping)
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
