"""Trains every bundled Brax environment on each of its backends for two small updates.

This shows that each one compiles, steps, resets, evaluates and saves. It says nothing about learning.
"""

import itertools
import sys
import tempfile

import jax
import tyro

import jaxrl_sentinel as js
from jaxrl_sentinel.envs.brax import BACKENDS, BUNDLED

SMALL = {"num_envs": 4, "unroll_length": 4, "batch_size": 2, "num_minibatches": 2, "steps": 32, "devices": 2}
BRIEF = {"episode_length": 5, "num_evals": 1, "num_eval_envs": 4}


def trains(env: str, backend: str | None) -> bool:
    with tempfile.TemporaryDirectory() as out:
        try:
            metrics = js.train(env, backend=backend, out=out, **SMALL, **BRIEF).metrics
        except Exception as error:
            print(f"{env:25} {backend!s:12} {type(error).__name__}: {error}", flush=True)
            return False
    jax.clear_caches()
    outcome = f"return {metrics.get('eval/episode_reward')}, {metrics['quarantined']} quarantined"
    print(f"{env:25} {backend!s:12} {outcome}", flush=True)
    return "eval/episode_reward" in metrics


def main(envs: tuple[str, ...] = tuple(BUNDLED), backends: tuple[str, ...] = BACKENDS) -> None:
    jax.config.update("jax_disable_most_optimizations", True)  # the time goes into compiling
    pairs = [pair for pair in itertools.product(envs, backends) if pair[1] in BUNDLED[pair[0]]]
    results = [trains(*pair) for pair in [*pairs, *((env, None) for env in envs if not BUNDLED[env])]]
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    sys.exit(not all(results))


if __name__ == "__main__":
    tyro.cli(main)
