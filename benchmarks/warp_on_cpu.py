"""Trains a Playground task on MuJoCo Warp's CPU kernels, beside the same run on MJX's JAX implementation.

The trainer allows Warp only on an NVIDIA GPU. This lifts that rule, to check the code that runs there.
"""

import tempfile
from unittest import mock

import tyro

import jaxrl_sentinel as js
from jaxrl_sentinel.suites import playground

SMALL = {"num_envs": 4, "unroll_length": 8, "batch_size": 2, "num_minibatches": 2, "devices": 1}
BRIEF = {"steps": 96, "episode_length": 10, "num_evals": 1, "num_eval_envs": 4}


def main(task: str = "CartpoleBalance") -> None:
    for impl in ("warp", "jax"):
        with (
            tempfile.TemporaryDirectory() as out,
            mock.patch.object(playground, "_has_nvidia_gpu", lambda: True),
        ):
            js.train(task, library="playground", env_config={"impl": impl}, out=out, **SMALL, **BRIEF)
            row = js.resume(out, steps=2 * BRIEF["steps"]).metrics
        print(
            f"impl={impl}: return {row['eval/episode_reward']:.5f}, {row['quarantined']} quarantined",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
