"""The worked example of docs/mjx.md: a NaN in the gradient of CartpoleBalance, from its symptom to its cure.

It prints the diagnosis, and then mends those lines of MJX's solver, in memory, to show that they are all.
"""

import inspect
import re
from typing import Any

import jax
import jax.numpy as jnp
from mujoco.mjx._src import solver
from mujoco_playground import registry

import jaxrl_sentinel as js

env = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
start, actions = jax.jit(env.reset)(jax.random.PRNGKey(0)), jnp.zeros((50, 1))


def total_reward(actions: jax.Array) -> jax.Array:
    def step(state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
        state = env.step(state, action)
        return state, state.reward

    return jax.lax.scan(step, start, actions)[1].sum()


def gradient_after_mending(source: str, lines: list[str]) -> jax.Array:
    for line in lines:
        source = source.replace(
            line, re.sub(r"/ (\w+\.deriv_1)", r"/ jp.where(jp.abs(\1) < 1e-15, 1.0, \1)", line)
        )
    exec(source, vars(solver))
    jax.clear_caches()
    return jax.jit(jax.grad(total_reward))(actions)


if __name__ == "__main__":
    original, gradient = inspect.getsource(solver._linesearch), jax.jit(jax.grad(total_reward))
    print(f"{jnp.isnan(gradient(actions)).sum()} of the gradient's 50 elements are NaN.")
    print(diagnosis := js.locate(gradient, actions), flush=True)
    lines = [origin.frames[0].code for origin in diagnosis.origins]
    for count in (1, len(lines)):
        mended = gradient_after_mending(original, lines[:count])
        print(f"With {count} of the lines mended, {jnp.isnan(mended).sum()} are.", flush=True)
    value, nudge = jax.jit(total_reward), actions.at[0].set(0.05)
    print(
        f"Its first is {mended[0, 0]:.4f}, and a difference gives {(value(nudge) - value(-nudge)) / 0.1:.4f}."
    )
