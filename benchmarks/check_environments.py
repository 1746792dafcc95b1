"""Runs `check_env` on Playground's tasks, each with its randomiser, and on Brax's environments and backends.

python benchmarks/check_environments.py
python benchmarks/check_environments.py --only Go1JoystickFlatTerrain ant --cost
"""

import contextlib
import io
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import tyro

import jaxrl_sentinel as js
import robots
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.suites import playground
from jaxrl_sentinel.suites.brax.suite import BUNDLED
from jaxrl_sentinel.training.jobs.base import load_environment
from jaxrl_sentinel.training.processes import joining
from jaxrl_sentinel.training.resolving import resolve


def tasks() -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for env in playground.Playground().names():
        with contextlib.redirect_stdout(io.StringIO()):
            randomizer = playground.library().registry.get_domain_randomizer(env)
        found.append({"library": "playground", "env": env, "randomization_fn": randomizer and "default"})
    return found + [
        {"library": "brax", "env": env, "backend": x} for env in BUNDLED for x in BUNDLED[env] or [None]
    ]


def load(task: dict[str, Any]) -> CheckedEnv:
    return load_environment(resolve(task), task["env"], joining.current()).env


def check(task: dict[str, Any], traces_only: bool) -> tuple[float, str]:
    with robots.offline():
        env = load(task) if traces_only else None
        began = time.perf_counter()
        report = env.check_logic(plays=False) if env else js.check_env(**task)
    return time.perf_counter() - began, "".join(
        f"\n    {finding.headline}: {finding.message}" for finding in report.findings
    )


def compile_step(task: dict[str, Any]) -> float:
    """What a user waits for, from making the environment to its first `jax.jit(env.step)`."""
    began = time.perf_counter()
    with robots.offline():
        load(task).traced_step.lower().compile()
    return time.perf_counter() - began


def without_cache() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    playground.library()


def main(only: tuple[str, ...] = (), traces_only: bool = False, cost: bool = False, workers: int = 1) -> None:
    """Checks each task in a process of its own, with no compilation cache.

    Args:
        only: environments, backends or libraries.
        traces_only: run, and time, only the part that `train` does.
        cost: also time compiling each task's step.
        workers: processes at a time. Timing needs 1.
    """
    chosen = [task for task in tasks() if not only or set(only) & set(task.values())]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, without_cache, max_tasks_per_child=1) as pool:
        started = [
            (pool.submit(check, task, traces_only), pool.submit(compile_step, task) if cost else None)
            for task in chosen
        ]
        for task, (checking, compiling) in zip(chosen, started, strict=True):
            name = f"{task['env']} {task.get('backend') or ''}"
            if checking.exception():
                print(f"{name:40} FAILED {checking.exception()!r}", flush=True)
                continue
            seconds, findings = checking.result()
            ratio = f", {seconds / compiling.result():.2f} of compiling its step" if compiling else ""
            print(f"{name:40} {seconds:5.1f} s{ratio}{findings or '  clean'}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
