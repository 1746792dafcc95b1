"""Lets the tasks of Brax and Playground call what JAX and MuJoCo have since renamed.

The libraries are patched only while one of their environments is being made or traced.
"""

import contextlib
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

_CLIP_BY_OLD_KEYWORDS = (
    "brax.fluid",  # for swimmer
    "mujoco_playground._src.manipulation.leap_hand.reorient",
    "mujoco_playground._src.manipulation.franka_emika_panda_robotiq.push_cube",
)
# A replay may trace an environment on one thread while training does on another.
_patching = threading.RLock()


@contextlib.contextmanager
def in_place() -> Iterator[None]:
    with _patching, contextlib.ExitStack() as patches:
        for module in filter(None, map(sys.modules.get, _CLIP_BY_OLD_KEYWORDS)):
            patches.enter_context(mock.patch.object(module, "jp", _NUMPY))
        if "mujoco_playground" in sys.modules:
            # Its Reacher compares versions as text, takes MuJoCo 3.10 for older than 3.3, and calls this.
            spec = sys.modules["mujoco"].MjSpec
            patches.enter_context(mock.patch.object(spec, "find_body", spec.body, create=True))
        yield


def _clip(x: jax.Array, *bounds: Any, **named: Any) -> jax.Array:
    return jnp.clip(x, *bounds, **{name.removeprefix("a_"): bound for name, bound in named.items()})


_NUMPY = types.SimpleNamespace(**vars(jnp) | {"clip": _clip})
