"""Checks the gradient of an environment's first few steps with respect to the actions."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.sentinel.gradient import GradientReport, check_simulator

STATES, STEPS = 4, 3


def check(env: CheckedEnv, seed: int) -> GradientReport:
    """From a few starts, with random actions. `output['reward'][i, t]` is that of start `i` and step `t`."""
    starts, _ = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(np.uint32(seed)), STATES))
    drawn = np.random.default_rng(seed).uniform(-0.9, 0.9, (STATES, STEPS, env.spec.action_size))
    actions = env.spec.scaled(jnp.asarray(drawn, env.dtype))

    def advance(state: PyTree, action: jax.Array) -> tuple[PyTree, dict[str, PyTree]]:
        state, step = env.step(state, action)
        return state, {"obs": step.obs, "reward": step.reward}

    return check_simulator(advance, starts, actions)


def warning(env: CheckedEnv, seed: int) -> str | None:
    """What a run should say about `check`, if anything."""
    try:
        report = check(env, seed)
    except Exception as error:
        return f"The simulator's gradient could not be checked ({type(error).__name__}: {error})."
    if report.verdict == "agrees":
        return None
    return f"The simulator's gradient has a fault. APG relies on it, and PPO does not.\n{report}"
