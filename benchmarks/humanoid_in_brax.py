"""Plays an exported humanoidstandup policy in plain Brax, and looks for signs that it exploits the physics.

It does not import jaxrl_sentinel.

jaxrl-sentinel export runs/humanoid --out policy.onnx
python benchmarks/humanoid_in_brax.py policy.onnx
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import tyro
from brax import contact, envs

EPISODES, LENGTH = 16, 1000


def main(policy: Path, /, backend: str = "positional") -> None:
    env, session = (
        envs.get_environment("humanoidstandup", backend=backend),
        onnxruntime.InferenceSession(policy),
    )
    action_repeat = int(session.get_modelmeta().custom_metadata_map.get("action_repeat", 1))

    @jax.jit
    @jax.vmap
    def step(state: Any, action: jax.Array) -> tuple[Any, tuple[jax.Array, ...]]:
        state = env.step(state, action)
        physics = state.pipeline_state
        gap = jnp.linalg.norm(physics.a_p.pos - physics.a_c.pos, axis=-1)[1:].max()  # the root has no joint
        return state, (state.reward, physics.x.pos[0, 2], gap, contact.get(env.sys, physics.x).dist.min())

    state, records = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.PRNGKey(0), EPISODES)), []
    for time in range(LENGTH):
        if time % action_repeat == 0:
            (action,) = session.run(["action"], {"obs": np.asarray(state.obs)})
        state, record = step(state, action)
        records.append(record)
    reward, height, gap, clearance = np.array(records).swapaxes(0, 1)
    print(
        f"return: {reward.sum(0).mean():,.0f}; the lowest of {EPISODES} episodes: {reward.sum(0).min():,.0f}"
    )
    print(f"the torso's median height in the second half: {np.median(height[LENGTH // 2 :]):.2f} m")
    print(f"within 1 cm of the floor: {(clearance < 0.01).mean():.1%} of the steps")
    print(f"deepest in the floor: {-100 * clearance.min():.1f} cm; widest joint: {100 * gap.max():.1f} cm")


if __name__ == "__main__":
    tyro.cli(main)
