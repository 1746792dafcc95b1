"""How many copies of SAC's replay buffer a run holds, on a CPU, where devices use the process's memory."""

import json
import resource
import tempfile
from pathlib import Path

import jax
import tyro

import jaxrl_sentinel as js

OBSERVATION = 128


class Wide(js.Env):
    spec = js.Spec(observation_shape=(OBSERVATION,), action_size=1)

    def reset(self, key: jax.Array) -> tuple[jax.Array, js.TimeStep]:
        x = jax.random.normal(key, (OBSERVATION,))
        return x, js.TimeStep(x)

    def step(self, x: jax.Array, action: jax.Array) -> tuple[jax.Array, js.TimeStep]:
        x = 0.9 * x + 0.1 * action
        return x, js.TimeStep(x, reward=-abs(x[0]))


def peak_mb() -> int:
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)


def main(max_replay_size: int = 1_000_000, devices: int = 1) -> None:
    """Compare the peaks with those of a run whose buffer is small."""
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        result = js.train(
            Wide(),
            algo="sac",
            out=Path(folder, "run"),
            steps=256 * 30,
            checkpoint_every=10**6,
            max_replay_size=max_replay_size,
            devices=devices,
            run_evals=False,
            sinks=[lambda *_: peaks.append(peak_mb())],
        )
    buffer = sum(x.nbytes for x in jax.tree.leaves(result.state.local.buffer))
    figures = {"buffer_mb": round(buffer / 1e6), "peak_in_training_mb": peaks[-1]}
    figures |= {
        "peak_with_checkpoint_mb": peak_mb(),
        "seconds": round(result.metrics["training/walltime"], 1),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    tyro.cli(main)
