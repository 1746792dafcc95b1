"""Times eight seeds of gymnax's CartPole against Rejax's `vmap` of eight, from launch to exit. Needs rejax.

python benchmarks/versus_rejax.py
python benchmarks/versus_rejax.py --sides 0 3 --rounds 1
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from jaxrl_sentinel.training.devices import usable_cores
from jaxrl_sentinel.training.resolving import resolve

ENV, SEEDS = "CartPole-v1", 8


def seconds(arguments: list[str], cache: str, **environment: str) -> tuple[float, str]:
    env = os.environ | environment | {"JAX_COMPILATION_CACHE_DIR": cache}
    began = time.perf_counter()
    ran = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, check=False)
    if ran.returncode:
        sys.exit(ran.stderr)
    return time.perf_counter() - began, ran.stdout


def ours(steps: int, cache: str, *flags: str) -> tuple[float, list[float]]:
    with tempfile.TemporaryDirectory() as out:
        given = [f"--seeds=0-{SEEDS - 1}", f"--steps={steps}", f"--out={out}", "--json", *flags]
        took, printed = seconds(["-m", "jaxrl_sentinel", "train", "gymnax", ENV, *given], cache)
    return took, [summary["eval/episode_reward"] for summary in json.loads(printed)]


def theirs(steps: int, cache: str, devices: int) -> tuple[float, list[float]]:
    settings = resolve({"library": "gymnax", "env": ENV, "steps": steps}).to_dict()
    script = str(Path(__file__).with_name("rejax_peer.py"))
    took, printed = seconds(
        [script, json.dumps(settings), str(SEEDS)], cache, JAX_NUM_CPU_DEVICES=str(devices)
    )
    return took, json.loads(printed)


SIDES = {
    "ours": ours,
    "Rejax": lambda steps, cache: theirs(steps, cache, devices=1),
    "Rejax, with its seeds split among the cores": lambda steps, cache: theirs(steps, cache, usable_cores()),
    "ours, in turn": lambda steps, cache: ours(steps, cache, "--seeds-at-once=1"),
}


def main(steps: int = 500_000, rounds: int = 3, sides: tuple[int, ...] = (0, 1, 2)) -> None:
    """Each launch has an empty compilation cache. `sides` picks from those above."""
    names = [list(SIDES)[side] for side in sides]
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[:: -1 if number % 2 else 1]:
            with tempfile.TemporaryDirectory() as cache:
                took, returns = SIDES[name](steps, cache)
            times[name].append(took)
            print(f"{name}: {took:.1f} s, and a mean return of {statistics.mean(returns):.0f}", flush=True)
    for name in names[1:]:
        ratios = [round(other / own, 2) for own, other in zip(times[names[0]], times[name], strict=True)]
        print(f"Time of {name}, against {names[0]}: {ratios}")


if __name__ == "__main__":
    tyro.cli(main)
