"""An environment in pure JAX, with no Brax: swing a pendulum up, and hold it there.

python examples/pendulum.py
jaxrl-sentinel train jax examples/pendulum.py:Pendulum --episode-length 200
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxrl_sentinel as js


class State(NamedTuple):
    angle: jax.Array  # 0 is upright
    speed: jax.Array


class Pendulum(js.Env):
    spec = js.Spec(observation_shape=(3,), action_size=1, low=-2.0, high=2.0)

    def reset(self, key: jax.Array) -> tuple[State, js.TimeStep]:
        angle, speed = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        state = State(jnp.pi * angle, speed)
        return state, js.TimeStep(self.observe(state))

    def step(self, state: State, action: jax.Array) -> tuple[State, js.TimeStep]:
        torque = action[0]
        speed = jnp.clip(state.speed + 0.05 * (15 * jnp.sin(state.angle) + 3 * torque), -8, 8)
        state = State(state.angle + 0.05 * speed, speed)
        height = jnp.cos(state.angle)
        reward = height - 0.01 * speed**2 - 0.001 * torque**2
        return state, js.TimeStep(self.observe(state), reward, metrics={"height": height})

    def observe(self, state: State) -> jax.Array:
        return jnp.stack([jnp.cos(state.angle), jnp.sin(state.angle), state.speed])


if __name__ == "__main__":
    result = js.train(Pendulum(), steps="300k", episode_length=200, reward_scaling=0.1)
    print(f"return {result.metrics['eval/episode_reward']:.0f}")

    policy = js.load_policy(result.run_dir)
    print("torque when leaning right:", policy(Pendulum().observe(State(jnp.float32(0.2), jnp.float32(0)))))
