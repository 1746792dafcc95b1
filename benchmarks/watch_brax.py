"""`js.watch` inside Brax's own PPO and APG, and what it costs on a Brax environment.

python benchmarks/watch_brax.py trainers    # each trainer meets a planted fault, and the line is printed
python benchmarks/watch_brax.py cost        # a healthy rollout, and its gradient, with and without the watch
"""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import tyro
from brax import envs
from brax.training.agents.apg import train as apg
from brax.training.agents.ppo import train as ppo

import jaxrl_sentinel as js
from speed.brax_trainer import supply_device_put_replicated


class NegativeRoot(envs.fast.Fast):
    def step(self, state: envs.State, action: jax.Array) -> envs.State:
        return super().step(state, action).replace(reward=jnp.sqrt(action[0] + 0.9))


class NormAtZero(envs.fast.Fast):
    def step(self, state: envs.State, action: jax.Array) -> envs.State:
        return super().step(state, action).replace(reward=-jnp.linalg.norm(jnp.maximum(action, 0)))


def trainers() -> None:
    supply_device_put_replicated()
    env = NegativeRoot()
    env.step = js.watch(env.step)
    with contextlib.suppress(AssertionError):  # which is all that Brax's PPO says of a NaN
        ppo.train(env, num_timesteps=2048, episode_length=32, num_envs=16, batch_size=8, num_minibatches=2)
    print(f"In Brax's PPO:\n{env.step.diagnosis}\n")

    env = NormAtZero()
    env.step = js.watch(env.step)
    with contextlib.suppress(AssertionError):
        apg.train(env, episode_length=32, policy_updates=2, horizon_length=4, num_envs=4)
    print(f"In Brax's APG:\n{env.step.diagnosis}")


def cost(name: str, backend: str, pairs: int, gradient: bool) -> None:
    env = envs.get_environment(name, backend=backend)
    start = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.PRNGKey(0), 128))
    actions = jax.random.uniform(jax.random.key(1), (8, 128, env.action_size), minval=-1)

    def rollout_with(step: Callable[..., Any]) -> Callable[..., Any]:
        def rollout(start: envs.State, actions: jax.Array) -> tuple[jax.Array, envs.State]:
            final, rewards = jax.lax.scan(
                lambda s, a: ((s := jax.vmap(step)(s, a)), s.reward), start, actions
            )
            return rewards.sum(), final

        return jax.jit(jax.grad(rollout, 1, has_aux=True) if gradient else rollout)

    def seconds(fn: Callable[..., Any]) -> float:
        began = time.perf_counter()
        jax.block_until_ready(fn(start, actions))
        return time.perf_counter() - began

    def with_one_callback(start: envs.State, actions: jax.Array) -> Any:
        result = plain(start, actions)
        jax.lax.cond(jnp.isnan(result[0]).any(), lambda: jax.debug.callback(print), lambda: None)
        return result

    watched, plain = js.watch(env.step), rollout_with(env.step)
    others = {"watch": rollout_with(watched), "one idle callback": jax.jit(with_one_callback)}
    for label, other in others.items():
        ratios = []
        for pair in range(pairs + 1):
            times = {side: seconds((other, plain)[side]) for side in (pair % 2, 1 - pair % 2)}
            ratios.append(times[0] / times[1])
        low, middle, high = (ratio - 1 for ratio in statistics.quantiles(ratios[1:]))
        case = f"{name} on {backend}{', gradient' * gradient}, {label}"
        print(f"{case}: {middle:+.1%} (quartiles {low:+.1%} to {high:+.1%})")
    assert watched.diagnosis is None


def main(part: Literal["trainers", "cost"], /, pairs: int = 100) -> None:
    if part == "trainers":
        trainers()
    else:
        cost("ant", "positional", pairs, gradient=False)
        cost("reacher", "spring", pairs, gradient=True)


if __name__ == "__main__":
    tyro.cli(main)
