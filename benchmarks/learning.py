"""Runs `jaxrl-sentinel train` from a cold cache for each seed: returns, wall time and memory. Needs Linux.

python benchmarks/learning.py "brax humanoidstandup"
python benchmarks/learning.py "envpool Pong-v5 --algo vtrace --steps 100k" --seeds 0
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import tyro


def resident_gb(pid: int) -> float:
    return round(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e9, 2)


def measure(arguments: str, seed: int, keep: Path | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        log, cold = Path(scratch, "run/metrics.jsonl"), {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/cache"}
        command = [
            "-m",
            "jaxrl_sentinel",
            "train",
            *arguments.split(),
            f"--seed={seed}",
            f"--out={log.parent}",
        ]
        start = time.perf_counter()
        pid = subprocess.Popen([sys.executable, *command], env=os.environ | cold, stdout=sys.stderr).pid
        resident: dict[int, float] = {}  # by the size of the log, so there is a reading only while it grows
        while not (ended := os.wait4(pid, os.WNOHANG))[0]:
            resident.setdefault(log.stat().st_size if log.exists() else 0, resident_gb(pid))
            time.sleep(0.25)
        seconds, (_, status, usage) = time.perf_counter() - start, ended
        if status:
            sys.exit(f"Seed {seed} exited with status {os.waitstatus_to_exitcode(status)}.")
        rows = [json.loads(line) for line in log.read_text().splitlines()]
        warnings = json.loads(log.with_name("summary.json").read_text())["warnings"]
        if keep:
            shutil.copytree(log.parent, keep / str(seed))
    readings, last = list(resident.values()), rows[-1]
    return {
        "seed": seed,
        "env_steps": last["env_steps"],
        "returns": [round(row["eval/episode_reward"], 1) for row in rows if "eval/episode_reward" in row],
        "losses_finite": all("training/total_loss" in row for row in rows if row["updates"]),
        **{name: last[name] for name in ("quarantined", "dropped") if name in last},
        "warnings": [warning["topic"] for warning in warnings],
        "seconds": round(seconds),
        "steps_per_second": round(last["env_steps"] / last["training/walltime"]),
        "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2),
        "median_gb_by_fifths": [round(float(np.median(part)), 2) for part in np.array_split(readings, 5)],
    }


def main(arguments: str, /, seeds: tuple[int, ...] = (0, 1, 2), keep: Path | None = None) -> None:
    """`keep` is a folder for the runs, which are otherwise deleted."""
    for seed in seeds:
        print(json.dumps(measure(arguments, seed, keep)), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
