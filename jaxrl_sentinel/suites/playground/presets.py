"""What Playground's environments change in the algorithms' general presets."""

from jaxrl_sentinel.algorithms.config import WHOLE_RUN, Preset

# Playground's own settings for its control suite.
_PPO_ON_ACCELERATOR: Preset = {
    "steps": 60_000_000,
    "unroll_length": 30,
    "num_updates_per_batch": 16,
    "discounting": 0.995,
    "learning_rate": 1e-3,
    "entropy_cost": 1e-2,
    "reward_scaling": 10,
}

_PPO_ON_CPU: Preset = {
    "steps": 3_000_000,
    "decay_steps": WHOLE_RUN,
    "num_envs": 128,
    "unroll_length": 32,
    "discounting": 0.98,
    "entropy_cost": 1e-2,
    "clipping_epsilon": 0.2,
    "reward_scaling": 0.1,
}


def lookup(algo: str, accelerator: bool) -> Preset:
    return {} if algo != "ppo" else _PPO_ON_ACCELERATOR if accelerator else _PPO_ON_CPU
