"""MuJoCo Playground."""

from typing import Any

from jaxrl_sentinel.envs import playground

# Playground's own settings for its control suite.
_PPO_ON_ACCELERATOR = {
    "steps": 60_000_000,
    "unroll_length": 30,
    "num_updates_per_batch": 16,
    "discounting": 0.995,
    "learning_rate": 1e-3,
    "entropy_cost": 1e-2,
    "reward_scaling": 10,
}

_PPO_ON_CPU = {
    "steps": 3_000_000,
    "decay_steps": 3_000_000,
    "num_envs": 128,
    "unroll_length": 32,
    "discounting": 0.98,
    "entropy_cost": 1e-2,
    "clipping_epsilon": 0.2,
    "reward_scaling": 0.1,
}


def adjustments(env: str, algo: str, accelerator: bool) -> dict[str, Any]:
    """To the general settings for Brax."""
    preset = {"episode_length": playground.time_limit(env)}
    if algo != "ppo":
        return preset
    if accelerator:
        return preset | _PPO_ON_ACCELERATOR
    return preset | _PPO_ON_CPU
