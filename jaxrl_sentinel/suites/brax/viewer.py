"""One episode of a Brax system: in Brax's HTML viewer, or as a video."""

import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.envs.base import Env
from jaxrl_sentinel.suites import video
from jaxrl_sentinel.suites.brax import film

SUFFIXES = (".html", *video.SUFFIXES)


def play(env: Env, policy: Policy, seed: int, steps: int, pose_of: Callable[[Any], Any]) -> list[Any]:
    """The links' poses at each step. `pose_of(state)` gives them as a `brax.base.Transform`."""

    def advance(before: tuple[Any, Any, jax.Array], _: None) -> tuple[Any, Any]:
        state, carry, obs = before
        carry, action = policy.act(carry, obs)
        state, step = env.step(state, action)
        pose = pose_of(state)
        return (state, carry, step.obs), (pose, step.terminated | ~jnp.isfinite(pose.pos).all())

    @jax.jit
    def episode(key: jax.Array) -> Any:
        state, first = env.reset(key)
        return lax.scan(advance, (state, policy.initial_carry(), first.obs), length=steps)[1]

    poses, ended = jax.device_get(episode(jax.random.key(np.uint32(seed))))
    length = max(ended.argmax(), 1) if ended.any() else len(ended)
    return [type(poses)(poses.pos[t], poses.rot[t]) for t in range(length)]


def save(system: Any, timestep: float, poses: list[Any], path: Path) -> None:
    from brax.io import html

    if path.suffix in video.SUFFIXES:
        film.save(system.mj_model, float(timestep), poses, path)
        return
    states = [types.SimpleNamespace(x=pose) for pose in poses]
    page = html.render(system.tree_replace({"opt.timestep": timestep}), states, height="100vh", colab=False)
    path.write_text(page, encoding="utf-8")
