"""Imports Brax, keeps it quiet, and lets it run on today's JAX and MuJoCo."""

import contextlib
import importlib
import importlib.metadata
import io
import logging
import sys
import threading
import types
import warnings
from collections.abc import Iterator
from types import ModuleType
from unittest import mock

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl_sentinel.suites import import_extra


def import_quietly(extra: str, module: str) -> ModuleType:
    """For a module that imports MuJoCo."""
    import_extra(extra, "mujoco")
    with contextlib.redirect_stdout(io.StringIO()), quiet():  # MJX prints that Warp is not installed
        return import_extra(extra, module)


def import_envs() -> ModuleType:
    return import_quietly("brax", "brax.envs")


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


_CLIP_BY_OLD_KEYWORDS = (
    "brax.fluid",  # for swimmer
    "mujoco_playground._src.manipulation.leap_hand.reorient",
    "mujoco_playground._src.manipulation.franka_emika_panda_robotiq.push_cube",
)
# A replay may trace an environment on one thread while training does on another.
_patching = threading.RLock()


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Lets the tasks of Brax and Playground call what JAX and MuJoCo have since renamed.

    The libraries are patched only while one of their environments is being made or traced.
    """
    with _patching, contextlib.ExitStack() as patches:
        for module in filter(None, map(sys.modules.get, _CLIP_BY_OLD_KEYWORDS)):
            patches.enter_context(mock.patch.object(module, "jp", _NUMPY))
        if "mujoco_playground" in sys.modules:
            # Its Reacher compares versions as text, takes MuJoCo 3.10 for older than 3.3, and calls this.
            spec = sys.modules["mujoco"].MjSpec
            patches.enter_context(mock.patch.object(spec, "find_body", spec.body, create=True))
        mjx = sys.modules.get("mujoco.mjx._src.io")
        if mjx is not None:
            # absl's own functions give the root logger a handler, after which `basicConfig` does nothing.
            patches.enter_context(mock.patch.object(mjx, "logging", logging.getLogger("absl"), create=True))
        yield


def _clip(x: jax.Array, *bounds: ArrayLike | None, **named: ArrayLike | None) -> jax.Array:
    return jnp.clip(x, *bounds, **{name.removeprefix("a_"): bound for name, bound in named.items()})


_NUMPY = types.SimpleNamespace(**vars(jnp) | {"clip": _clip})
