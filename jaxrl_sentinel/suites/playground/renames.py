"""Lets Playground's tasks call what MuJoCo and JAX have since renamed."""

import importlib
import sys
import types
from typing import Any

import jax
import jax.numpy as jnp

_CLIP_WITH_A_MAX = ("leap_hand.reorient", "franka_emika_panda_robotiq.push_cube")


def restore() -> None:
    """Call this once Playground has been imported."""
    # Its Reacher compares versions as text, takes MuJoCo 3.10 for older than 3.3, and calls a former name.
    spec = importlib.import_module("mujoco").MjSpec
    spec.find_body = spec.body
    for name in _CLIP_WITH_A_MAX:
        if task := sys.modules.get(f"mujoco_playground._src.manipulation.{name}"):
            vars(task)["jp"] = types.SimpleNamespace(**vars(jnp) | {"clip": _clip})


def _clip(x: Any, min: Any = None, max: Any = None, a_max: Any = None) -> jax.Array:
    return jnp.clip(x, min, max if a_max is None else a_max)
