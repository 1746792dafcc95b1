"""Progress messages from a long replay."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from jaxrl_sentinel import background

_callback: contextvars.ContextVar[Callable[[str], object] | None] = contextvars.ContextVar(
    "replay_progress", default=None
)


@contextlib.contextmanager
def progress_to(callback: Callable[[str], object]) -> Iterator[None]:
    """Within this context, every message given to `report_progress` goes to `callback`."""
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


def report_progress(message: str) -> None:
    background.doing(message)
    callback = _callback.get()
    if callback is not None:
        callback(message)
