"""APG on Brax."""

from typing import Any

_ENVS: dict[str, dict[str, Any]] = {
    "halfcheetah": {"horizon_length": 16, "terminal_value": True},
    "humanoidstandup": {"horizon_length": 16, "reward_scaling": 0.01},
    "reacher": {"horizon_length": 16},
}

_ON_CPU: dict[str, dict[str, Any]] = {
    "halfcheetah": {"steps": 100_000, "num_evals": 3},
    "humanoidstandup": {"steps": 50_000, "num_evals": 3},
    "reacher": {"steps": 100_000, "num_envs": 16},
}

_ACCELERATOR = {"steps": 10_000_000, "num_envs": 512, "num_eval_envs": 128}


def lookup(env: str, accelerator: bool) -> dict[str, Any]:
    preset = {"steps": 200_000} | _ENVS.get(env, {}) | (_ACCELERATOR if accelerator else _ON_CPU.get(env, {}))
    return preset | {"decay_steps": preset["steps"]}
