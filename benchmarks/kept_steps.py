"""What it costs a healthy run to keep the step that makes a NaN: a short rollout, with and without."""

import statistics
import time
from collections.abc import Callable

import jax
import tyro

from jaxrl_sentinel.envs import brax
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.envs.checked import Rules

ENVS, STEPS = 64, 4


def contestant(name: str, keeps_steps: bool) -> Callable[[], float]:
    envs = EnvBatch(brax.load(name, "positional").under(Rules(keeps_steps=keeps_steps)), 1000)
    keys = jax.random.split(jax.random.key(0), ENVS)
    actions = jax.random.uniform(keys[0], (STEPS, ENVS, envs.env.spec.action_size), minval=-1)
    rollout = jax.jit(
        lambda start: jax.lax.scan(lambda now, action: envs.step(now, action, keys), start, actions),
        donate_argnums=0,
    )
    episodes = jax.jit(envs.reset)(keys)

    def turn() -> float:
        nonlocal episodes
        began = time.perf_counter()
        episodes, _ = jax.block_until_ready(rollout(episodes))
        return time.perf_counter() - began

    turn()
    return turn


def main(env: str = "humanoidstandup", pairs: int = 600) -> None:
    sides, ratios = (contestant(env, True), contestant(env, False)), []
    for pair in range(pairs):
        times = {side: sides[side]() for side in (pair % 2, 1 - pair % 2)}
        ratios.append(times[0] / times[1])
    low, middle, high = (ratio - 1 for ratio in statistics.quantiles(ratios))
    print(f"{env}: {middle:+.1%} on the time of a rollout (quartiles {low:+.1%} to {high:+.1%})")


if __name__ == "__main__":
    tyro.cli(main)
