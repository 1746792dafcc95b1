"""V-trace on Brax."""

from typing import Any

from jaxrl_sentinel.training.presets import ppo


def lookup(env: str, accelerator: bool) -> dict[str, Any]:
    """Each step is learned from once, so a run is twice as long as PPO's, with the same scale of rewards."""
    theirs = ppo.lookup(env, accelerator)
    steps, size = 2 * theirs.get("steps", 500_000), 2048 if accelerator else 64
    shared = ("episode_length", "reward_scaling", "num_evals", "num_eval_envs")
    kept = {name: theirs[name] for name in shared if name in theirs}
    return kept | {
        "steps": steps,
        "decay_steps": steps,
        "num_envs": size,
        "batch_size": size,
        "discounting": theirs.get("discounting", 0.97),
    }
