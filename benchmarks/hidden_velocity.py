"""CartPole without its velocities, which only a policy with a memory can balance for long."""

import gymnasium
from gymnasium.wrappers import TransformObservation

POSITIONS = [0, 2]


def cartpole() -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1")
    low, high = env.observation_space.low, env.observation_space.high
    space = gymnasium.spaces.Box(low[POSITIONS], high[POSITIONS])
    return TransformObservation(env, lambda obs: obs[POSITIONS], space)
