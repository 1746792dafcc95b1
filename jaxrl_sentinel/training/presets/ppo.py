"""PPO on Brax."""

from typing import Any

Preset = dict[str, Any]

# Brax's network sizes and batch shape.
_ACCELERATOR: Preset = {
    "steps": 50_000_000,
    "num_evals": 11,
    "num_eval_envs": 128,
    "num_envs": 2048,
    "unroll_length": 10,
    "batch_size": 1024,
    "num_minibatches": 32,
    "learning_rate": 3e-4,
    "policy_hidden_sizes": (32,) * 4,
    "value_hidden_sizes": (256,) * 5,
}

_SHORT_UNROLLS: Preset = {"unroll_length": 5, "reward_scaling": 10, "entropy_cost": 1e-2}
_LONG_UNROLLS: Preset = {"unroll_length": 20, "batch_size": 512, "num_updates_per_batch": 8}

_ON_ACCELERATOR: dict[str, Preset] = {
    "ant": _SHORT_UNROLLS | {"num_envs": 4096, "batch_size": 2048},
    "fast": {"steps": 2_000_000, "episode_length": 128},
    "halfcheetah": _LONG_UNROLLS | {"discounting": 0.95},
    "hopper": _LONG_UNROLLS | {"discounting": 0.99},
    "humanoid": {"num_updates_per_batch": 8, "reward_scaling": 0.1},
    "humanoidstandup": {
        "steps": 100_000_000,
        "unroll_length": 15,
        "num_updates_per_batch": 8,
        "learning_rate": 6e-4,
        "entropy_cost": 1e-2,
        "reward_scaling": 0.1,
    },
    "inverted_double_pendulum": _SHORT_UNROLLS | {"steps": 20_000_000},
    "inverted_pendulum": _SHORT_UNROLLS | {"steps": 2_000_000},
    "pusher": _LONG_UNROLLS | {"discounting": 0.95, "reward_scaling": 5},
    "reacher": _LONG_UNROLLS | {"discounting": 0.95, "reward_scaling": 5},
    "walker2d": _LONG_UNROLLS | {"discounting": 0.99},
}

# On CPU cores the defaults of the config classes stand in for `_ACCELERATOR`.
_ON_CPU: dict[str, Preset] = {
    "ant": {"steps": 1_000_000},
    "fast": {"steps": 50_000, "episode_length": 128, "reward_scaling": 0.1},
    "halfcheetah": {"steps": 1_000_000},
    "hopper": {"steps": 1_000_000, "discounting": 0.99, "reward_scaling": 0.1},
    "humanoid": {"steps": 1_000_000, "reward_scaling": 0.1},
    "humanoidstandup": {
        "steps": 400_000,
        "decay_steps": 400_000,
        "num_evals": 3,
        "num_envs": 128,
        "learning_rate": 5e-4,
        "clipping_epsilon": 0.2,
        "reward_scaling": 0.01,
    },
    "inverted_double_pendulum": {"reward_scaling": 0.1},
    "inverted_pendulum": {"steps": 196_608, "reward_scaling": 0.1},
    "walker2d": {"steps": 1_000_000, "discounting": 0.99, "reward_scaling": 0.1},
}


def lookup(env: str, accelerator: bool) -> Preset:
    return _ACCELERATOR | _ON_ACCELERATOR.get(env, {}) if accelerator else _ON_CPU.get(env, {})
