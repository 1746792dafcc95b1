"""The part of `fault_campaign.py` that measures a messy machine and a messy environment. It needs Linux."""

import os
import resource
import signal
import subprocess
import sys
import time
import tracemalloc
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_sentinel as js

ROOT = Path(__file__).parents[1]
TRAIN = [sys.executable, "-m", "jaxrl_sentinel", "train"]
# These have one right answer and no figure, so the campaign runs their tests.
TESTS = {
    "a change beside a mask": "testing/test_tolerances.py",
    "an edited copy of a project": "training/test_own_files.py",
    "generated environments, and float16 beside int32": "training/test_generated_environments.py",
    "generated pytrees": "sentinel/test_generated_trees.py",
    "dot files, fsync, an extended run, ulimit": "training/test_safekeeping.py",
    "mistakes in a Gymnasium environment": "envs/host/test_contract.py",
    "an endless loop in locate": "sentinel/locate/test_stalls.py",
    "an endless loop in train, and prints beside --json": "cli/test_process.py -k 'endless or prints'",
}


class Slider(js.Env):
    """Push a slider to zero. One step in 5,000 may report a huge observation or reward."""

    spec = js.Spec((1,), 1)

    def __init__(self, observation: float = 0, reward: float = 0) -> None:
        self.observation, self.reward = observation, reward

    def reset(self, key: jax.Array) -> tuple[Any, js.TimeStep]:
        x = jax.random.uniform(key, (1,), minval=-1)
        return (x, key), js.TimeStep(x)

    def step(self, state: Any, action: jax.Array) -> tuple[Any, js.TimeStep]:
        key, luck = jax.random.split(state[1])
        x, hit = state[0] + 0.1 * action, jax.random.uniform(luck) < 1 / 5000
        return (x, key), js.TimeStep(x + hit * self.observation, 1 - x[0] ** 2 + hit * self.reward)


def verdict(passed: bool, **figures: Any) -> dict[str, Any]:
    return figures if passed else figures | {"FAILED": True}


def spikes(folder: Path) -> dict[str, Any]:
    """Each policy is evaluated on the clean slider."""
    cases = {"clean": {}} | {
        f"{name} {x:.0e}": {name: x} for name in ("observation", "reward") for x in (1e4, 1e8)
    }
    settings = {"steps": "400k", "episode_length": 50, "num_evals": 1, "devices": 1, "eval_env": Slider()}
    returns, warned = {}, {}
    for name, case in cases.items():
        with warnings.catch_warnings(record=True, action="always") as said:
            result = js.train(Slider(**case), out=folder / name, **settings)
        returns[name] = round(result.metrics["eval/episode_reward"], 2)
        warned[name] = any("spiked" in str(each.message) for each in said)
    passed = all(
        returns[name] > returns["clean"] - 0.5 and warned[name] == name.endswith("08") for name in cases
    )
    return verdict(passed, **returns)


def ctrl_c_while_compiling(folder: Path, delay: float = 12) -> dict[str, Any]:
    """By the time of the signal, a humanoid's step has been traced and XLA is at work on it."""
    command, cold = [*TRAIN, "brax", "humanoid", f"--out={folder}"], {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    with subprocess.Popen(command, env=os.environ | cold, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("PPO on"))
        time.sleep(delay)
        process.send_signal(signal.SIGINT)
        began, said = time.perf_counter(), process.stderr.read()
    seconds = round(time.perf_counter() - began, 2)
    return verdict(seconds < 2 and process.returncode == 130 and "evaluating" not in said, seconds=seconds)


def full_disk(folder: Path) -> dict[str, Any]:
    """No file may pass 50 kB, so many of a checkpoint's writes fail at once."""
    command = [
        *TRAIN,
        "brax",
        "fast",
        "--steps=2048",
        "--value-hidden-sizes=256,256,256,256",
        f"--out={folder}",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
        said = process.stderr.read()
    counts = {"messages": said.count("File too large"), "tracebacks": said.count("Traceback")}
    return verdict(process.returncode == 2 and counts == {"messages": 1, "tracebacks": 0}, **counts)


def audit_cost() -> dict[str, Any]:
    """Four replicas, which all differ in the large leaf. Each leaf of the trees has a shape of its own."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("x",))
    rng, everywhere = np.random.default_rng(0), jax.NamedSharding(mesh, jax.P())
    copies = [jax.device_put(rng.random(2**24, np.float32), device) for device in mesh.devices]
    leaf = jax.make_array_from_single_device_arrays(copies[0].shape, everywhere, copies)
    tracemalloc.start()
    js.audit(leaf)
    memory = tracemalloc.get_traced_memory()[1] / leaf.nbytes
    tracemalloc.stop()
    sizes = rng.permutation(np.arange(30_000, 40_000))
    tree = [jax.device_put(np.ones(size, jnp.bfloat16), everywhere) for size in sizes]
    seconds = []
    jax.block_until_ready(tree)
    for part in (tree[:1000], tree):
        began = time.perf_counter()
        js.audit(part)
        seconds.append(time.perf_counter() - began)
    figures = {
        "peak memory, in leaves": memory,
        "seconds for 1,000 leaves": seconds[0],
        "for 10,000": seconds[1],
    }
    return verdict(
        memory < 2 and seconds[1] < 15 * seconds[0], **{name: round(x, 3) for name, x in figures.items()}
    )


def tested(arguments: str) -> dict[str, Any]:
    command = f"{sys.executable} -m pytest -q tests/{arguments}"
    done = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)
    return verdict(done.returncode == 0, tests=done.stdout.splitlines()[-1])


def campaign(folder: Path, with_tests: bool) -> dict[str, Any]:
    return {
        "spikes": spikes(folder / "spikes"),
        "Ctrl-C while compiling": ctrl_c_while_compiling(folder / "compiling"),
        "a full disk": full_disk(folder / "full"),
        "the audit's cost": audit_cost(),
    } | {name: tested(arguments) for name, arguments in TESTS.items() if with_tests}
