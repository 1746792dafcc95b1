"""The frames of one episode, as the environment draws them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.envs.host.pool import Task, pool_seed
from jaxrl_sentinel.envs.host.trajectories import sanitized
from jaxrl_sentinel.errors import UsageError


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
