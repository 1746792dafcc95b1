"""Trains the tasks for which others publish results, and says whether each reaches its target.

pip install ".[brax,envpool]" popgym
python benchmarks/published.py                    # all of them
python benchmarks/published.py --only Hopper-v4 --seeds 0
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro

import jaxrl_sentinel as js

HIDDEN_VELOCITY = f"{Path(__file__).with_name('hidden_velocity.py')}:cartpole"
REPEAT_PREVIOUS = "popgym.envs.repeat_previous:RepeatPreviousEasy"
THREE_SEEDS = (0, 1, 2)
# Ant's preset is for another backend. These settings more than double its return on `spring`.
PPO_ON_ANT = {
    "normalize_rewards": True,
    "decay_steps": "1M",
    "learning_rate": 5e-4,
    "clipping_epsilon": 0.2,
    "num_updates_per_batch": 8,
}
# IMPALA's settings are for 50M steps. A short run needs more steps of the optimiser.
VTRACE_ON_PIXELS = {
    "steps": "300k",
    "num_envs": 16,
    "batch_size": 16,
    "unroll_length": 8,
    "optimizer": "adam",
    "learning_rate": 7e-4,
    "num_evals": 4,
    "num_eval_envs": 8,
    "episode_length": 3000,
}


class Task(NamedTuple):
    env: str
    settings: dict[str, Any]
    seeds: tuple[int, ...] = THREE_SEEDS
    measure: str = "final_evaluation"
    target: float | str | None = None
    """For the mean of `measure` over the seeds: a number, or the task to match. A baseline has none."""


TASKS = {
    "HalfCheetah-v4": Task(
        "HalfCheetah-v4", {"library": "envpool"}, measure="training_episodes", target=1443
    ),
    "Hopper-v4": Task("Hopper-v4", {"library": "envpool"}, measure="training_episodes", target=2383),
    "Walker2d-v4": Task("Walker2d-v4", {"library": "envpool"}, measure="training_episodes", target=2288),
    "sac": Task("HalfCheetah-v4", {"library": "envpool", "algo": "sac"}, target=7700),
    "cartpole-gru": Task(HIDDEN_VELOCITY, {"network": "gru", "steps": "200k"}, target=475),
    "cartpole-lstm": Task(HIDDEN_VELOCITY, {"network": "lstm", "steps": "200k"}, target=475),
    "cartpole-mlp": Task(HIDDEN_VELOCITY, {"steps": "200k"}),
    "popgym-gru": Task(REPEAT_PREVIOUS, {"network": "gru", "steps": "300k", "discounting": 0.5}, target=0.9),
    "popgym-mlp": Task(REPEAT_PREVIOUS, {"steps": "300k", "discounting": 0.5}),
    "ant-apg": Task("ant", {"backend": "spring", "algo": "apg", "check_gradient": False}, target="ant-ppo"),
    "ant-ppo": Task("ant", {"backend": "spring"} | PPO_ON_ANT),
    "breakout": Task(
        "Breakout-v5",
        {"library": "envpool", "algo": "vtrace"} | VTRACE_ON_PIXELS,
        (0,),
        "training_episodes",
        5,
    ),
}


def measures(run_dir: Path) -> dict[str, float]:
    rows = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    evaluations = [row["eval/episode_reward"] for row in rows if "eval/episode_reward" in row]
    last_tenth = [row for row in rows if row["env_steps"] > 0.9 * rows[-1]["env_steps"]]
    return {
        "steps": rows[-1]["env_steps"],
        "untrained": evaluations[0],
        "training_episodes": np.mean(
            [row["episode/sum_reward"] for row in last_tenth if "episode/sum_reward" in row]
        ),
        "final_evaluation": evaluations[-1],
        "best_evaluation": max(evaluations),
        "training_seconds": rows[-1]["training/walltime"],
    }


def main(only: tuple[str, ...] = tuple(TASKS), seeds: tuple[int, ...] = (), out: Path | None = None) -> None:
    """Prints a line of JSON for each task, with a figure for each seed. `out` keeps the run folders."""
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, task in {name: TASKS[name] for name in only}.items():
            chosen, folder = seeds or task.seeds, (out or Path(scratch)) / name
            results = js.train_seeds(task.env, chosen, out=folder, devices=1, **task.settings)
            each = [measures(results[seed].run_dir) for seed in chosen]
            figures = {key: [round(float(one[key]), 2) for one in each] for key in each[0]}
            found[name] = np.mean(figures[task.measure])
            print(json.dumps({"task": name, "seeds": chosen} | figures), flush=True)
    targets = {name: found.get(TASKS[name].target, TASKS[name].target) for name in found}
    if missed := [name for name, x in targets.items() if isinstance(x, int | float) and found[name] < x]:
        sys.exit(f"Below the target: {', '.join(missed)}")


if __name__ == "__main__":
    tyro.cli(main)
