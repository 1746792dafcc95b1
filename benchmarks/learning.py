"""Runs `jaxrl-sentinel train brax ENV` from a cold cache for each seed: return, wall time and peak memory.

python benchmarks/learning.py humanoidstandup --seeds 0 1 2
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro


def measure(env: str, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        out, cold = Path(scratch, "run"), os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/cache"}
        command = [
            sys.executable,
            "-m",
            "jaxrl_sentinel",
            "train",
            "brax",
            env,
            f"--seed={seed}",
            f"--out={out}",
        ]
        start = time.perf_counter()
        process = subprocess.Popen(command, env=cold, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit(f"Seed {seed} exited with status {os.waitstatus_to_exitcode(status)}.")
        last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    return {
        "seed": seed,
        "env_steps": last["env_steps"],
        "return": round(last["eval/episode_reward"]),
        "seconds": round(seconds),
        "steps_per_second": round(last["env_steps"] / last["training/walltime"]),
        "peak_gb": round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, 2),
    }


def main(env: str, /, seeds: tuple[int, ...] = (0, 1, 2)) -> None:
    for seed in seeds:
        print(json.dumps(measure(env, seed)), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
