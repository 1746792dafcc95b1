"""Plants faults in the trainer at random, and counts what it catches. It exits 1 if it misses any."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import tyro

import jaxrl_sentinel as js
import messy_machine
from jaxrl_sentinel.training import launch
from jaxrl_sentinel.training.attempts import Attempt
from jaxrl_sentinel.training.faults import detection
from jaxrl_sentinel.training.processes.group import Processes
from jaxrl_sentinel.training.resolving import resolve
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage import store
from jaxrl_sentinel.training.storage.run_folder import RunFolder

ENV, STEPS_PER_UPDATE = "fast", 96
SIGNALS = (signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SETTINGS = {
    "devices": 4,
    "num_envs": 16,
    "unroll_length": 6,
    "batch_size": 4,
    "num_minibatches": 4,
    "num_updates_per_batch": 2,
    "policy_hidden_sizes": 8,
    "value_hidden_sizes": 8,
    "episode_length": 20,
    "num_evals": 1,
}
# With a checkpoint after every update, most of this run's time is spent saving.
SHORT_RUN = SETTINGS | {"steps": 8 * STEPS_PER_UPDATE, "checkpoint_every": STEPS_PER_UPDATE}


def flipped(array: jax.Array, replica: int, bit: int) -> jax.Array:
    buffers = [np.array(shard.data) for shard in array.addressable_shards]
    buffers[replica].reshape(-1).view(np.uint8)[bit // 8] ^= 1 << bit % 8
    placed = jax.device_put(buffers, [shard.device for shard in array.addressable_shards])
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, placed)


def bit_flips(count: int, rng: np.random.Generator) -> Counter[str]:
    """Each is in a random leaf of the replicated state, and is judged as the loop judges the next update."""
    tally: Counter[str] = Counter()
    with launch.create(resolve(SETTINGS | {"env": ENV}), Processes(), Sink()) as job:
        state = job.begin()
        for _ in range(count):
            state, _ = job.step(state, None)
            named, structure = jax.tree.flatten_with_path(state.replicated)
            leaves, chosen, replica = (
                [x for _, x in named],
                rng.integers(len(named)),
                rng.integers(job.mesh.size),
            )
            leaves[chosen] = flipped(leaves[chosen], replica, rng.integers(8 * leaves[chosen].nbytes))
            damaged = jax.tree.unflatten(structure, leaves)._replace(local=state.local)
            attempt = Attempt(damaged, None, *job.step(damaged, None))
            found = [
                (fault.kind, leaf.path, leaf.devices)
                for fault in detection.judge(attempt, 1, None, job)
                for leaf in fault.audit.leaves
            ]
            planted = "diverged", jax.tree_util.keystr(named[chosen][0]), (str(job.mesh.devices[replica]),)
            tally["caught, with the right leaf and device" if found == [planted] else "FAILED"] += 1
    return tally


def healthy_updates(count: int, folder: Path) -> dict[str, Any]:
    resident = []

    def measure(*_: Any) -> None:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident.append(round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6))

    settings = SETTINGS | {"steps": count * STEPS_PER_UPDATE, "num_evals": 6, "learning_rate": 1e-4}
    last = js.train(ENV, progress_fn=measure, out=folder, **settings).metrics
    alarms = last["skipped"] + last["quarantined"] + len(list(folder.glob("incidents/*")))
    return {
        "updates": last["updates"],
        "FAILED" if alarms else "false alarms": alarms,
        "MB by fifths": resident[1:],
    }


def interruptions(count: int, rng: np.random.Generator, folder: Path, unbroken: Path) -> Counter[str]:
    """Each run gets a signal after a random one of its first checkpoints has begun, and a random delay.

    The pipe of its standard output and error is closed just before, as `tee` closes it on Ctrl-C.
    """
    tally: Counter[str] = Counter()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SHORT_RUN.items()]
    for number, sent in zip(range(count), itertools.cycle(SIGNALS)):
        out, sign = folder / str(number), f"checkpoints/{rng.integers(1, 5) * STEPS_PER_UPDATE}*"
        command = [*messy_machine.TRAIN, "brax", ENV, f"--out={out}", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            while not list(out.glob(sign)) and process.poll() is None:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.2))
            process.stdout.close()
            process.send_signal(sent)
        saved = RunFolder(out).read_summary()["env_steps"] == RunFolder(out).read_rows()[-1]["env_steps"]
        stopped = (
            process.returncode == -sent
            if sent == signal.SIGKILL
            else process.returncode == 128 + sent and saved
        )
        tally[sent.name if stopped else "FAILED"] += 1
        tally["killed in the middle of a save"] += bool(list(out.glob("checkpoints/*.partial")))
        js.resume(out)
        tally["resumed to the unbroken digest" if digest(out) == digest(unbroken) else "FAILED"] += 1
    return tally


def damage(count: int, rng: np.random.Generator, folder: Path, unbroken: Path) -> Counter[str]:
    """Each time, one file of the newest checkpoint gets a flipped bit, is cut short, or is deleted."""
    tally: Counter[str] = Counter()
    newest = Path("checkpoints", str(SHORT_RUN["steps"]))
    intact = store.digest(store.load(unbroken / newest))
    for number in range(count):
        copy = Path(shutil.copytree(unbroken, folder / str(number)))
        files = sorted(path for path in (copy / newest).rglob("*") if path.is_file() and path.stat().st_size)
        victim = files[rng.integers(len(files))]
        data, where = bytearray(victim.read_bytes()), rng.integers(victim.stat().st_size)
        data[where] ^= 1 << rng.integers(8)
        victim.write_bytes(data if number % 3 == 0 else data[:where])
        if number % 3 == 2:
            victim.unlink()
        sink = mock.Mock(Sink)
        loaded = store.digest(RunFolder(copy).checkpoints.require_newest(sink).leaves)
        if sink.warning.called:
            tally["passed over, with a warning"] += 1
        else:
            tally["harmless: every array loaded intact" if loaded == intact else "FAILED"] += 1
    return tally


def digest(run_dir: Path) -> str:
    return RunFolder(run_dir).read_summary()["state_digest"]


def campaign(flips: int, updates: int, signals: int, damaged: int, seed: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        unbroken = js.train(ENV, out=folder / "unbroken", **SHORT_RUN).run_dir
        return {
            "bit flips": bit_flips(flips, rng),
            "healthy run": healthy_updates(updates, folder / "healthy"),
            "interruptions": interruptions(signals, rng, folder / "killed", unbroken),
            "damaged checkpoints": damage(damaged, rng, folder / "damaged", unbroken),
        }


def main(
    flips: int = 1000,
    updates: int = 10_000,
    signals: int = 20,
    damaged: int = 20,
    seed: int = 0,
    tests: bool = True,
) -> None:
    """With `tests`, it also runs those of the faults that have no figure."""
    counts = campaign(flips, updates, signals, damaged, seed)
    with tempfile.TemporaryDirectory() as scratch:
        counts |= messy_machine.campaign(Path(scratch), tests)
    print(json.dumps(counts, indent=2))
    sys.exit(any("FAILED" in part for part in counts.values()))


if __name__ == "__main__":
    tyro.cli(main)
