"""The versions of what a run's results depend on."""

import contextlib
import functools
import importlib.metadata
import platform

_CORE = ("jaxrl-sentinel", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_SIMULATORS = (
    "brax",
    "mujoco",
    "mujoco-mjx",
    "playground",
    "envpool",
    "gymnasium",
    "gymnax",
    "jumanji",
    "pgx",
)


@functools.cache
def installed() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _CORE + _SIMULATORS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
