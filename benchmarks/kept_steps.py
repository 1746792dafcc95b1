"""What it costs a healthy run to keep the step that makes a NaN: PPO's compiled update, with and without."""

import statistics
import time
from unittest import mock

import jax
import tyro

from jaxrl_sentinel.envs import batch
from speed.measures import for_both
from speed.pieces import job_of


def main(env: str = "humanoidstandup", pairs: int = 150) -> None:
    with job_of(for_both(env)) as keeping, mock.patch.object(batch, "Keeper", lambda _: None):
        with job_of(for_both(env)) as plain:
            jobs, ratios = (keeping, plain), []
            states = [job.begin() for job in jobs]
        for pair in range(pairs + 1):
            times = {}
            for side in (pair % 2, 1 - pair % 2):
                began = time.perf_counter()
                states[side], _ = jax.block_until_ready(jobs[side].step(states[side], None))
                times[side] = time.perf_counter() - began
            ratios.append(times[0] / times[1])
    low, middle, high = (ratio - 1 for ratio in statistics.quantiles(ratios[1:]))
    print(
        f"{env}: {middle:+.1%} on the time of an update (quartiles {low:+.1%} to {high:+.1%}, {pairs} pairs)"
    )


if __name__ == "__main__":
    tyro.cli(main)
