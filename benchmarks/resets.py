"""PPO's speed with a costly reset, as a share of its speed with a free one. The two take turns.

There are 2,048 environments, episodes last 1,000 steps, and the costly reset takes 100 steps. An
episode can also end early, with a chance of `falls` in each step.
"""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jaxrl_sentinel as js
from jaxrl_sentinel.envs.checked import CheckedEnv, Rules

SIZE, SUBSTEPS = 32, 16


class Settling(js.Env):
    """Its steps cost more than learning from them does, as a simulator's do."""

    spec = js.Spec(observation_shape=(SIZE,), action_size=1)
    coupling = np.random.default_rng(0).normal(size=(SIZE, SIZE)).astype("float32") / np.sqrt(SIZE, dtype="f")

    def __init__(self, settling_steps: int, falls: float) -> None:
        self.settling_steps, self.falls = settling_steps, falls

    def reset(self, key: jax.Array) -> tuple[jax.Array, js.TimeStep]:
        x = jax.random.normal(key, (SIZE,))
        x = jax.lax.fori_loop(0, self.settling_steps, lambda _, x: self.step(x, jnp.zeros(1))[0], x)
        return x, js.TimeStep(x)

    def step(self, x: jax.Array, action: jax.Array) -> tuple[jax.Array, js.TimeStep]:
        x = jax.lax.fori_loop(0, SUBSTEPS, lambda _, x: jnp.sin(self.coupling @ x + action), x)
        chance = jax.lax.bitcast_convert_type(x[0], jnp.uint32) % 99_991 / 99_991
        return x, js.TimeStep(x, -jnp.square(x).mean(), chance < self.falls)


def contestant(settling_steps: int, resets: str, falls: float) -> Callable[[], float]:
    """Each call takes 1,000 steps in every environment, and gives the seconds that they took."""
    sizes = {"policy_hidden_sizes": (32,), "value_hidden_sizes": (32,), "num_updates_per_batch": 1}
    config = js.PPO.Config(num_envs=2048, unroll_length=20, batch_size=256, num_minibatches=8, **sizes)
    ppo = js.PPO(CheckedEnv(Settling(settling_steps, falls)).under(Rules(resets=resets)), config, 1000)
    step, state = jax.jit(ppo.step), jax.jit(ppo.init)(jax.random.key(0))

    def turn() -> float:
        nonlocal state
        began = time.perf_counter()
        for _ in range(1000 // config.unroll_length):
            state, _ = step(state)
        jax.block_until_ready(state)
        return time.perf_counter() - began

    turn()
    return turn


def main(turns: int = 2, falls: float = 1e-3) -> None:
    for resets in ("fresh", "ahead"):
        free, costly = contestant(0, resets, falls), contestant(100, resets, falls)
        shares = [free() / costly() for _ in range(turns)]
        print(
            f"resets={resets}: {np.median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f})", flush=True
        )


if __name__ == "__main__":
    tyro.cli(main)
