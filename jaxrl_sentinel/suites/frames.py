"""One episode of a policy: as the frames that its environment draws, or as the poses of a Brax system."""

import contextlib
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.envs.base import Env
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.envs.host.pool import Task, pool_seed
from jaxrl_sentinel.envs.host.trajectories import sanitized
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites import video


def on_device(env: Any, policy: Policy, seed: int, steps: int) -> Iterator[Any]:
    checked, env = CheckedEnv.of(env), CheckedEnv.of(env).unwrapped
    if not hasattr(env, "render"):
        raise UsageError(
            f"To be drawn, {type(env).__name__} needs a method render(state) that gives an image."
        )
    act, carry = jax.jit(policy.act), policy.initial_carry()
    state, step = checked.reset(jax.random.key(np.uint32(seed)))
    for _ in range(steps):
        yield env.render(state)
        carry, action = act(carry, step.obs)
        state, step = checked.step(state, action)
        if step.terminated or not np.isfinite(step.obs).all():
            return


def on_host(task: Task, policy: Policy, seed: int, steps: int) -> Iterator[Any]:
    act, carry = jax.jit(policy.act), policy.initial_carry()
    with contextlib.closing(task.open_for_rendering(pool_seed(seed, 0, training=False))) as pool:
        for _ in range(steps):
            arrival, nonfinite = sanitized(task.spec, pool.receive())
            yield pool.frame()
            if arrival.over[0] or nonfinite[0]:
                return
            carry, action = act(carry, arrival.obs[0])
            if arrival.terminated[0]:  # a lost life
                carry = policy.initial_carry()
            pool.send(arrival.env_id, np.asarray(action)[None], np.zeros(1, bool))


POSE_SUFFIXES = (".html", *video.SUFFIXES)


def poses(env: Env, policy: Policy, seed: int, steps: int, pose_of: Callable[[Any], Any]) -> list[Any]:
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


def save_poses(system: Any, timestep: float, poses: list[Any], path: Path) -> None:
    from brax.io import html

    if path.suffix in video.SUFFIXES:
        video.film(system.mj_model, float(timestep), poses, path)
        return
    states = [types.SimpleNamespace(x=pose) for pose in poses]
    page = html.render(system.tree_replace({"opt.timestep": timestep}), states, height="100vh", colab=False)
    path.write_text(page, encoding="utf-8")
