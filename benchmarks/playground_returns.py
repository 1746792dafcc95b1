"""Our PPO's returns on a Playground task, beside Brax's at the same settings, steps and seeds.

python benchmarks/playground_returns.py CartpoleBalance
python benchmarks/playground_returns.py BarkourJoystick --steps 24_576_000 --points 12 --seeds 0 --out barkour

The settings are our preset for this hardware and any `CHANGES`, with a constant learning rate, as Brax has.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

import jaxrl_sentinel as js
import robots
from jaxrl_sentinel.suites import playground
from jaxrl_sentinel.training import resolving
from speed.brax_trainer import playground_env, ppo_arguments, supply_device_put_replicated

SAME_NAMES = """action_repeat batch_size clipping_epsilon discounting entropy_cost episode_length gae_lambda
    learning_rate normalize_observations num_envs num_eval_envs num_evals num_minibatches
    num_updates_per_batch reward_scaling seed unroll_length"""
# Small networks take twice as many steps a second as the published ones. A larger batch is steadier.
CHANGES = {
    "BarkourJoystick": {
        "policy_hidden_sizes": (128, 128),
        "value_hidden_sizes": (128, 128),
        "batch_size": 64,
        "num_updates_per_batch": 3,
        "reward_scaling": 10,
    },
    "Go1JoystickFlatTerrain": {
        "policy_hidden_sizes": (128, 128, 128),
        "value_hidden_sizes": (256, 128),
        "batch_size": 80,
        "learning_rate": 5e-4,
    },
}

Progress = Callable[[int, dict[str, Any]], None]


def ours(settings: dict[str, Any], progress: Progress, out: Path) -> None:
    with robots.offline():
        js.train(**settings, progress_fn=progress, out=out)


def brax(settings: dict[str, Any], progress: Progress, out: Path) -> None:
    library = playground.library()
    from brax.training.agents.ppo import train

    supply_device_put_replicated()
    train.train(
        playground_env(settings["env"]),
        num_timesteps=settings["steps"],
        num_resets_per_eval=settings["steps"] // _stretch(settings),
        **ppo_arguments(settings),
        wrap_env_fn=library.wrapper.wrap_for_brax_training,
        deterministic_eval=True,
        progress_fn=progress,
        **{name: settings[name] for name in SAME_NAMES.split()},
    )


def _stretch(settings: dict[str, Any]) -> int:
    """The steps of a run in which the starts are replaced once between two evaluations."""
    return settings["reset_every"] * settings["num_envs"] * max(settings["num_evals"] - 1, 1)


def last_return(trainer: Callable[..., None], settings: dict[str, Any], out: Path) -> float:
    """Prints each evaluation as it comes."""
    returns, began = [], time.monotonic()

    def progress(steps: int, row: dict[str, Any]) -> None:
        if "eval/episode_reward" in row:
            returns.append(float(row["eval/episode_reward"]))
            minutes, label = (time.monotonic() - began) / 60, f"{trainer.__name__}, seed {settings['seed']}"
            print(f"{label}: {returns[-1]:.1f} after {steps:,} steps and {minutes:.1f} minutes", flush=True)

    trainer(settings, progress, out)
    return returns[-1]


def main(
    task: str,
    /,
    steps: int | None = None,
    seeds: tuple[int, ...] = (0, 1, 2),
    points: int = 0,
    only: Literal["ours", "brax"] | None = None,
    out: Path | None = None,
) -> None:
    """Prints every evaluation, and then each trainer's mean final return.

    Args:
        task: one of Playground's.
        steps: by default, the preset's.
        seeds: each trainer runs once for each.
        points: of the curve, after the untrained policy's. With 0, there is one evaluation, at the end.
        only: one of the trainers, so that each can have a core of its own.
        out: where to keep our runs, in a folder for each seed.
    """
    given = {
        "library": "playground",
        "env": task,
        "steps": steps,
        "num_evals": points + 1,
        "num_eval_envs": 64,
    }
    settings = resolving.resolve(given | CHANGES.get(task, {})).to_dict() | {"decay_steps": 2**62}
    settings["steps"] += -settings["steps"] % _stretch(settings)  # so that neither rounds it
    with tempfile.TemporaryDirectory() as scratch:
        for trainer in (each for each in (ours, brax) if only in (None, each.__name__)):
            folders = {seed: Path(out or scratch, f"seed_{seed}") for seed in seeds}
            returns = [last_return(trainer, settings | {"seed": seed}, folders[seed]) for seed in seeds]
            print(f"{trainer.__name__}: a mean of {np.mean(returns):.1f} after {settings['steps']:,} steps")


if __name__ == "__main__":
    tyro.cli(main)
