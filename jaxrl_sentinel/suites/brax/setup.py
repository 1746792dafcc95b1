"""Imports Brax, keeps it quiet, and mends what today's JAX has broken in it."""

import contextlib
import importlib
import importlib.metadata
import io
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_sentinel.errors import UsageError, missing_extra

_INSTALL = "In the project's folder, run: pip install '.[brax]'"


def import_envs() -> ModuleType:
    """`brax.envs`."""
    try:
        if int(importlib.metadata.version("mujoco").split(".")[0]) >= 4:
            raise UsageError(f"Brax does not work with MuJoCo 4. {_INSTALL}")
        with contextlib.redirect_stdout(io.StringIO()), quiet():  # MJX prints that Warp is not installed
            envs = importlib.import_module("brax.envs")
    except ImportError as error:
        raise missing_extra("brax", error) from error
    vars(importlib.import_module("brax.fluid"))["jp"] = _FluidNumpy()
    return envs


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


class _FluidNumpy:
    """`jax.numpy` for `brax.fluid` alone, which swimmer needs. It calls `clip` by a keyword that is gone."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def clip(self, x: jax.Array, *bounds: Any, **named: Any) -> jax.Array:
        return jnp.clip(x, *bounds, **{name.removeprefix("a_"): bound for name, bound in named.items()})
