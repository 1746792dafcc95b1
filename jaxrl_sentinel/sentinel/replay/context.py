"""The context in which a tool runs a function and replays it, and its messages about slow steps."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxrl_sentinel import background

_tool: contextvars.ContextVar[str | None] = contextvars.ContextVar("replay_tool", default=None)


@contextlib.contextmanager
def replaying(tool: str) -> Iterator[None]:
    """Turns off the checks of JAX and NumPy that would interrupt a replay. Errors will name `tool`."""
    token = _tool.set(tool)
    try:
        with (
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
            np.errstate(all="ignore"),
        ):
            yield
    finally:
        _tool.reset(token)


def is_replaying() -> bool:
    """Whether a tool is running the function. A checker inside that function should then do nothing."""
    return _tool.get() is not None


def tool_name() -> str:
    return _tool.get() or "This tool"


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
