"""Imports Brax, and keeps it quiet."""

import contextlib
import importlib
import importlib.metadata
import io
import warnings
from collections.abc import Iterator
from types import ModuleType

from jaxrl_sentinel.errors import missing_extra


def import_envs() -> ModuleType:
    """`brax.envs`."""
    try:
        with contextlib.redirect_stdout(io.StringIO()), quiet():  # MJX prints that Warp is not installed
            return importlib.import_module("brax.envs")
    except ImportError as error:
        raise missing_extra("brax", error) from error


def has_own_physics() -> bool:
    """Whether the spring, positional and generalized backends work with the MuJoCo that is installed."""
    return int(importlib.metadata.version("mujoco").split(".")[0]) < 4


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides warnings about Brax's own upkeep, which a user can do nothing about. Others pass."""

    def relay(message: str) -> None:  # MuJoCo itself would print, and log to a file in the working folder
        warnings.warn(f"MuJoCo: {message}", stacklevel=1)

    mujoco = importlib.import_module("mujoco")
    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(relay)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(not actively being maintained|no longer maintained)")
            warnings.filterwarnings("ignore", "MuJoCo: .*deprecated")
            yield
    finally:
        mujoco.set_mju_user_warning(previous)
