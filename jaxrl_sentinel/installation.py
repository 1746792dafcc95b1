"""`doctor`'s checks of what is installed: the versions, and a step of each simulator.

This imports without JAX or Flax, so that it can report an installation in which they are broken.
"""

import contextlib
import importlib.util
import os
import re
import subprocess
import sys
import textwrap
import time
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, cast

import numpy as np

from jaxrl_sentinel.training.storage.versions import installed

Status = Literal["ok", "warn", "fail", "skip"]

Verdict = tuple[Status, str, str | None]
"""A `Finding` without its name."""


class Finding(NamedTuple):
    """The result of one check."""

    name: str
    status: Status
    detail: str
    remedy: str | None = None
    """What to do. Every failure and warning has one."""

    def __str__(self) -> str:
        line = f"{self.status.upper() if self.status == 'fail' else self.status:5}{self.name:15}{self.detail}"
        return line if self.remedy is None else f"{line}\n{textwrap.indent(self.remedy, ' ' * 20)}"


def versions() -> Finding:
    listed = ", ".join(f"{name} {version}" for name, version in installed().items())
    problems = list(conflicts(installed()))
    return Finding("versions", "fail" if problems else "ok", listed, " ".join(problems) or None)


def unimportable(error: Exception) -> Finding:
    remedy = "Install the project again, in a new virtual environment."
    return Finding("imports", "fail", f"{type(error).__name__}: {error}", remedy)


def conflicts(found: Mapping[str, str]) -> Iterator[str]:
    release = {name: tuple(map(int, re.findall(r"\d+", version)[:2])) for name, version in found.items()}
    if release.get("jax", ()) < (0, 10) or release["jax"] != release.get("jaxlib"):
        yield "jax and jaxlib must match, at 0.10 or later. Run: pip install --upgrade jax"
    if "mujoco-mjx" in release and release.get("mujoco", ()) < release["mujoco-mjx"]:
        yield f"MJX needs a MuJoCo as new as itself. Run: pip install mujoco=={found['mujoco-mjx']}"
    if release.get("envpool", (1, 2)) < (1, 2):
        yield "This EnvPool is older than the adapter supports. Run: pip install --upgrade envpool"


_ADAPTED = {"gymnax": "CartPole-v1", "jumanji": "Snake-v1", "pgx": "minatar-breakout"}
_LIBRARIES = ("gymnasium", "envpool", "brax", *_ADAPTED)
_SECONDS = 55.0


@contextlib.contextmanager
def simulators_started() -> Iterator[Iterator[Finding]]:
    """Starts one step of each installed library, in a process of its own, since a bad one may crash.

    It yields their findings, which wait for each in turn.
    """
    deadline, running = time.monotonic() + _SECONDS, {}
    # This process has the accelerators, and their arithmetic is checked there.
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "true"}
    try:
        for library in filter(importlib.util.find_spec, _LIBRARIES):
            command = [sys.executable, "-c", f"import {__name__} as s; s.step({library!r})"]
            running[library] = subprocess.Popen(
                command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
            )
        yield (_finding(library, running.get(library), deadline) for library in _LIBRARIES)
    finally:
        for process in running.values():
            process.kill()
            process.communicate()


def step(library: str) -> None:
    obs = _step_pool(library) if library in ("gymnasium", "envpool") else _step_in_jax(library)
    if not np.isfinite(obs).all():
        raise FloatingPointError(f"The observation is {obs}.")


def _step_in_jax(library: str) -> np.ndarray:
    import jax

    from jaxrl_sentinel.envs import brax
    from jaxrl_sentinel.suites import base, registry
    from jaxrl_sentinel.suites.brax.setup import has_own_physics

    if library == "brax":
        env = brax.load("inverted_pendulum", "spring" if has_own_physics() else "mjx")
    else:
        env = cast(base.Loaded, registry.find(library)().load(_ADAPTED[library], base.Request())).env
    state, _ = env.reset(jax.random.key(0))
    return np.asarray(env.step(state, env.spec.actions.idle() + 1)[1].obs)


def _step_pool(library: str) -> np.ndarray:
    from jaxrl_sentinel.suites.envpool import EnvPoolTask
    from jaxrl_sentinel.suites.gymnasium.pool import GymnasiumTask

    name = "CartPole-v1"
    task = EnvPoolTask(name, None, None) if library == "envpool" else GymnasiumTask(name, None, False)
    with contextlib.closing(task.open(2, seed=0, training=True)) as pool:
        pool.send(pool.receive().env_id, np.ones(2, np.int32), np.zeros(2, bool))
        return pool.receive().obs


def _finding(library: str, process: subprocess.Popen[str] | None, deadline: float) -> Finding:
    from jaxrl_sentinel.suites.brax.setup import has_own_physics

    if process is None:
        return Finding(library, "skip", "not installed")
    try:
        _, errors = process.communicate(timeout=max(deadline - time.monotonic(), 1))
    except subprocess.TimeoutExpired:
        remedy = "Run this again on an idle machine. If it still hangs, reinstall the library."
        slow_to_compile = library in ("brax", *_ADAPTED)
        return Finding(library, "warn" if slow_to_compile else "fail", f"no step in {_SECONDS:.0f} s", remedy)
    if process.returncode == 0 and library == "brax" and not has_own_physics():
        return Finding(library, "ok", "resets and steps on MJX; its other backends need MuJoCo 3")
    if process.returncode == 0:
        return Finding(library, "ok", "resets and steps")
    crashed = process.returncode < 0 or not errors.strip()
    detail = f"crashed with status {process.returncode}" if crashed else errors.strip().splitlines()[-1]
    return Finding(library, "fail", detail, f"In a new virtual environment, run: pip install '.[{library}]'")
