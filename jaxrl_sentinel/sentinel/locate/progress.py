"""Lets a caller hear what a long search is doing."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_listener: contextvars.ContextVar[Callable[[str], object] | None] = contextvars.ContextVar(
    "locate_progress", default=None
)


@contextlib.contextmanager
def locate_progress(callback: Callable[[str], object]) -> Iterator[None]:
    """Within this context, `locate` calls `callback` with a short phrase before each slow thing it does."""
    token = _listener.set(callback)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(message: str) -> None:
    if (callback := _listener.get()) is not None:
        callback(message)
