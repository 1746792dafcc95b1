"""Trains every Brax environment on each of its backends, and every Playground task, for two small updates.

This shows that each one compiles, steps, resets and saves. It says nothing about learning.

python benchmarks/every_environment.py
python benchmarks/every_environment.py --only ant Go1JoystickFlatTerrain
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import tyro

import jaxrl_sentinel as js
import robots
from jaxrl_sentinel.suites.brax.suite import BUNDLED
from jaxrl_sentinel.suites.playground import Playground
from jaxrl_sentinel.training import resolving

SMALL = {"num_envs": 4, "unroll_length": 4, "batch_size": 2, "num_minibatches": 2, "devices": 1}
BRIEF = {"episode_length": 5, "num_evals": 1, "run_evals": False, "checkpoint_every": "1M"}


def trains(settings: dict[str, Any]) -> bool:
    settings, began, metrics = settings | SMALL | BRIEF, time.perf_counter(), {}
    with tempfile.TemporaryDirectory() as out, robots.offline():
        try:
            steps = 2 * resolving.resolve(settings).steps_per_update
            metrics = js.train(**settings, steps=steps, out=out).metrics
            outcome = f"loss {metrics.get('training/total_loss')}, {metrics['quarantined']} quarantined"
        except Exception as error:
            outcome = f"FAILED {type(error).__name__}: {error}"
    name = f"{settings['env']} {settings.get('backend') or ''}"
    print(f"{name:40} {time.perf_counter() - began:4.0f} s  {outcome}", flush=True)
    return "training/total_loss" in metrics


def main(only: tuple[str, ...] = (), after: str | None = None, workers: int = 1) -> None:
    """`only` may name environments, backends and libraries. `after` names the last environment to skip."""
    runs: list[dict[str, Any]] = [{"library": "playground", "env": env} for env in Playground().names()]
    runs += [{"library": "brax", "env": env, "backend": x} for env in BUNDLED for x in BUNDLED[env] or [None]]
    if after is not None:
        runs = runs[1 + max(i for i, run in enumerate(runs) if run["env"] == after) :]
    # Each gets a process, since one that compiled them all would run out of memory mappings.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        results = list(pool.map(trains, [run for run in runs if not only or set(only) & set(run.values())]))
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    sys.exit(not all(results))


if __name__ == "__main__":
    tyro.cli(main)
