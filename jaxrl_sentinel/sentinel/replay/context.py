"""The context in which a tool runs a function and replays it."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax
import numpy as np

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
