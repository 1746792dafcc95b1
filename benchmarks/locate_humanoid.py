"""Time `locate` on a backward fault in one step of one environment of a humanoidstandup rollout.

The baseline is the cold time to trace, compile and run the gradient. Each measurement has a process of its
own and no compilation cache, and the time for `locate` includes its own cold run of the gradient.
"""

import argparse
import concurrent.futures
import multiprocessing
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_sentinel.sentinel.locate import locate, locate_progress
from speed.turns import resident_peak_mb

ENVS, STEPS = 16, 32
FAULTY_ENV, FAULTY_STEP = 11, 23
MAX_RATIO, MAX_GIGABYTES = 3.0, 8.0


def problem(name: str, faulty: bool) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The gradient of a rollout's return with respect to a linear policy, and its arguments."""
    from brax import envs

    jax.config.update("jax_enable_compilation_cache", False)
    env = envs.get_environment(name, backend="generalized")

    def objective(policy: jax.Array, start: Any, weights: jax.Array) -> jax.Array:
        def step(state: Any, weight: jax.Array) -> tuple[Any, jax.Array]:
            state = jax.vmap(env.step)(state, jnp.tanh(state.obs @ policy))
            effort = jnp.linalg.norm(weight[:, None] * state.pipeline_state.qd, axis=-1)  # planted
            return state, state.reward - 0.01 * effort

        return jax.lax.scan(step, start, weights)[1].mean()

    start = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), ENVS))
    weights = jnp.ones((STEPS, ENVS)).at[FAULTY_STEP, FAULTY_ENV].set(0.0 if faulty else 1.0)
    policy = jnp.zeros((start.obs.shape[-1], env.action_size))
    return jax.jit(jax.grad(objective)), jax.block_until_ready((policy, start, weights))


def baseline(name: str) -> float:
    gradient, args = problem(name, faulty=False)
    start = time.perf_counter()
    finite = bool(jnp.isfinite(gradient(*args)).all())
    seconds = time.perf_counter() - start
    gigabytes = resident_peak_mb() / 1e3
    print(f"gradient, cold: {seconds:.0f} s, {gigabytes:.1f} GB; finite without the fault: {finite}")
    return seconds


def search(name: str) -> tuple[float, float, bool]:
    gradient, args = problem(name, faulty=True)
    start = time.perf_counter()
    with locate_progress(lambda phrase: print(f"{time.perf_counter() - start:6.0f} s  {phrase}", flush=True)):
        diagnosis = locate(gradient, *args)
    seconds, origin = time.perf_counter() - start, diagnosis.origin
    print(diagnosis)
    right = (
        origin is not None
        and origin.frames[0].code.endswith("# planted")
        and ((origin.phase, origin.steps, origin.index) == ("backward", (FAULTY_STEP,), (FAULTY_ENV,)))
    )
    return seconds, resident_peak_mb() / 1e3, right


def in_fresh_process(function: Callable[[str], Any], name: str) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, name).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="humanoidstandup", help="another Brax environment, for a quick look")
    name = parser.parse_args().env
    cold = in_fresh_process(baseline, name)
    seconds, gigabytes, right = in_fresh_process(search, name)
    print(f"locate, cold: {seconds:.0f} s, {seconds / cold:.2f} times the gradient, {gigabytes:.1f} GB")
    print(f"line, step and environment {'right' if right else 'WRONG'}; jax {jax.__version__}")
    return 0 if right and seconds <= MAX_RATIO * cold and gigabytes < MAX_GIGABYTES else 1


if __name__ == "__main__":
    sys.exit(main())
