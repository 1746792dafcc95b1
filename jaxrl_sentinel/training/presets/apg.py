"""APG on Brax."""

from typing import Any

_ENVS: dict[str, dict[str, Any]] = {
    "halfcheetah": {"horizon_length": 16, "terminal_value": True},
    "humanoidstandup": {"horizon_length": 16, "reward_scaling": 0.01},
    "reacher": {"num_envs": 16, "horizon_length": 16},
}


def lookup(env: str, accelerator: bool) -> dict[str, Any]:
    """An accelerator takes more environments in the same time, so its updates are more and less noisy."""
    steps = 20_000_000 if accelerator else 200_000
    batch = {"num_envs": 512, "num_eval_envs": 128} if accelerator else {}
    return {"steps": steps, "decay_steps": steps} | batch | _ENVS.get(env, {})
