"""APG's peak memory at two horizons, each in a process of its own.

The compiler takes more memory than the step does, so both are given: the process's peak, compiling included,
and the scratch memory that XLA reserves for the step.
"""

import json
import multiprocessing

import tyro

from speed.turns import resident_peak_mb


def measure(env: str, backend: str, horizon: int) -> dict[str, float]:
    import jax

    from jaxrl_sentinel.training import launch
    from jaxrl_sentinel.training.processes.group import Processes
    from jaxrl_sentinel.training.resolving import resolve
    from jaxrl_sentinel.training.sinks.base import Sink

    jax.config.update("jax_enable_compilation_cache", False)
    settings = resolve(
        {"env": env, "backend": backend, "algo": "apg", "num_envs": 16, "horizon_length": horizon}
    )
    with launch.create(settings, Processes(), Sink()) as job:
        step = job.trace().lower().compile()
        jax.block_until_ready(step(job.begin(), None))
    scratch = step.memory_analysis().temp_size_in_bytes * job.mesh.size
    return {"horizon": horizon, "peak_mb": round(resident_peak_mb()), "scratch_mb": round(scratch / 1e6, 1)}


def main(env: str = "humanoidstandup", backend: str = "positional") -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        short, long = (pool.apply(measure, (env, backend, horizon)) for horizon in (32, 320))
    print(json.dumps(short), json.dumps(long), sep="\n")
    print(json.dumps({"peak_ratio": round(long["peak_mb"] / short["peak_mb"], 2)}))


if __name__ == "__main__":
    tyro.cli(main)
