"""Two processes of two CPU devices each, on this machine's loopback address."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.training.storage import store
from tests.runs import USER_ENVS, flags, incident, outcome, rows, summary
from tests.toys import STEPS, assert_close
from tests.training.cluster import member

pytestmark = pytest.mark.usefixtures("quick_compiles")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@contextlib.contextmanager
def pair(arguments):
    """`arguments(address, process)` is what Python is run with."""
    address = free_address()
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_DISABLE_MOST_OPTIMIZATIONS": "true"}
    options = {"env": env, "cwd": Path(__file__).parents[3], "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, *map(str, arguments(address, n))], **options) for n in (0, 1)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def commands(*arguments):
    def place(address, process):
        return [f"--coordinator={address}", "--num-processes=2", f"--process-id={process}"]

    return pair(lambda *where: ["-m", "jaxrl_sentinel", *arguments, *place(*where)])


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    with pair(lambda address, n: ["-m", member.__name__, folder, address, n]) as processes:
        errors = [process.communicate(timeout=900)[1] for process in processes]
    assert [process.returncode for process in processes] == [3, 3], errors
    return folder, [json.loads((folder / f"notes-{n}.json").read_text()) for n in (0, 1)]


def test_what_a_pair_does(played, subtests):
    folder, notes = played

    def statuses(scene):
        return [own[scene]["status"] for own in notes]

    with subtests.test("differing settings are refused"):
        assert statuses("mismatch") == [2, 2] and not (folder / "mismatch").exists()
        assert all("seed is 1 against 0" in own["mismatch"]["said"] for own in notes)

    with subtests.test("a program that started jax.distributed itself trains, and JAX's process 0 writes"):
        first, second = (own["own program"] for own in notes)
        assert first["action"] == second["action"] == pytest.approx([0.5], abs=0.2)
        assert (first["rows"], second["rows"]) == (0, len(rows(folder / "own")))

    with subtests.test("a pod without flags saves, stops together, and resumes exactly"):
        assert statuses("pod") == [128 + signal.SIGTERM] * 2 and statuses("pod resumed") == [0, 0]
        assert summary(folder / "pod")["state_digest"] == summary(folder / "own")["state_digest"]
        assert "This is process 1. Process 0, on worker-1, writes" in notes[0]["pod"]["said"]

    with subtests.test("bad input to one host of a pod ends them all"):
        assert statuses("pod mistyped") == [2, 2]
        assert all("num_envs (7) must be divisible" in own["pod mistyped"]["said"] for own in notes)

    with subtests.test("doctor tests its own host of a pod"):
        assert all(
            {own["doctor"][name] for name in ("matmul", "scatter", "copies")} == {"ok"} for own in notes
        )

    with subtests.test("flags that contradict JAX are refused"):
        assert statuses("miscounted") == statuses("same id") == [2, 2]
        assert all(
            "num_processes is 3, but JAX's CPU devices are in 2" in own["miscounted"]["said"] for own in notes
        )
        assert all("do not have one each from 0 to 1" in own["same id"]["said"] for own in notes)

    with subtests.test("values are shared in the order of the ids, however the devices are listed"):
        assert notes[0]["shared"] == notes[1]["shared"] == ["0" * 3000, "1" * 3000]

    with subtests.test("the audit spans processes"):
        audits = notes[0]["audits"]
        assert audits == notes[1]["audits"]
        assert [audits["healthy"][key] for key in ("verdict", "copies", "leaves_checked")] == [
            "healthy",
            4,
            2,
        ]
        (leaf,) = audits["flipped"]["leaves"]
        assert (leaf["path"], leaf["replicas"], leaf["processes"]) == ("['flipped']", [2], [0])
        assert leaf["first_index"] == [2] and leaf["devices"][0].endswith("in process 0")
        assert (audits["data"]["verdict"], audits["data"]["leaves"][0]["first_index"]) == (
            "nonfinite",
            [3, 1],
        )
        assert (audits["stacked"]["verdict"], audits["stacked"]["leaves"][0]["replicas"]) == ("diverged", [3])

    with subtests.test("the update equals that of one process with four devices"):
        expected = member.update_on_a_fixed_batch()
        for n in (0, 1):
            assert_close(dict(np.load(folder / f"update-{n}.npz")), expected, 1e-5)

    with subtests.test("they learn, and the one with the id 0 writes the log"):
        assert ["Finished" in own["ppo"]["printed"] for own in notes] == [True, False]
        assert statuses("ppo") == statuses("vtrace") == [0, 0]
        assert [row["updates"] for row in rows(folder / "ppo")] == list(range(41))
        assert (
            rows(folder / "ppo")[0]["eval/episode_reward"]
            < -5
            < -2
            < summary(folder / "ppo")["eval/episode_reward"]
        )
        assert summary(folder / "vtrace")["eval/episode_reward"] > 150

    with subtests.test("a NaN derivative is traced to its line"):
        assert statuses("apg") == [3, 3] and all("# the kink" in own["apg"]["said"] for own in notes)
        assert incident(folder / "apg")["replay"]["exact"]

    with subtests.test("a flipped bit is traced to its leaf, process and device"):
        (leaf,) = incident(folder / "flip")["audit"]["leaves"]
        assert leaf["path"] == ".learner.params['value']['head']['kernel']"
        assert (leaf["replicas"], leaf["processes"]) == ([3], [0])
        assert all(f"replica 3 ({leaf['devices'][0]}) held a wrong" in own["flip"]["said"] for own in notes)

    with subtests.test("skip rolls it back"):
        assert statuses("rollback") == [0, 0] and outcome(folder / "rollback") == outcome(folder / "ppo")


@pytest.mark.long
def test_signals_and_resuming_on_other_processes(tmp_path, capfd):
    def wait_for_rows(processes, count):
        log = tmp_path / "metrics.jsonl"
        while not (log.exists() and len(log.read_text().splitlines()) > count):
            assert all(process.poll() is None for process in processes), processes[0].communicate()
            time.sleep(0.02)

    settings = flags(out=tmp_path, steps=1000 * STEPS, checkpoint_every="1M", num_evals=1, stall_timeout=20)
    with commands("train", "brax", f"{USER_ENVS}:Reach", *settings) as processes:
        wait_for_rows(processes, 3)
        processes[1].terminate()
        assert [process.wait(100) for process in processes] == [128 + signal.SIGTERM] * 2
    assert not capfd.readouterr().out
    saved = summary(tmp_path)
    assert saved["status"] == "interrupted" and saved["env_steps"] == rows(tmp_path)[-1]["env_steps"]

    for victim in (1, 0):
        (tmp_path / "metrics.jsonl").unlink()
        with commands("resume", tmp_path) as processes:
            wait_for_rows(processes, 3)
            processes[victim].kill()
            _, message = processes[1 - victim].communicate(timeout=100)
        # JAX itself may end the survivor first, in its own words.
        status = processes[1 - victim].returncode
        ours = status == 4 and re.search("another process|the other processes\\.", message)
        assert ours or (status and "Terminating process" in message), message

    state = js.resume(tmp_path, devices=1, steps=saved["env_steps"]).state
    assert store.digest(store.flatten(state.replicated)) == saved["state_digest"]
    assert main(["resume", str(tmp_path), "--devices=4", f"--steps={saved['env_steps'] + STEPS}"]) == 0


@pytest.mark.long
def test_a_process_that_lives_but_hangs_ends_the_other(tmp_path):
    script = """
import sys, time
from jaxrl_sentinel.cli import main, progress

if "--process-id=0" in sys.argv:
    progress.Display.write = lambda self, env_steps, row: time.sleep(1000 * (row["updates"] == 3))
sys.exit(main.main())
"""
    train = ["-c", script, "train", "brax", f"{USER_ENVS}:Reach", "--num-processes=2"]
    settings = flags(out=tmp_path, checkpoint_every="1M", num_evals=1, stall_timeout=8)
    with pair(
        lambda address, n: [*train, *settings, f"--coordinator={address}", f"--process-id={n}"]
    ) as processes:
        _, message = processes[1].communicate(timeout=300)
    assert processes[1].returncode == 4 and "with the other processes" in message, message
    assert "the learner" in (tmp_path / "stacks-1.txt").read_text()


def test_an_address_that_is_taken_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        place = [f"--coordinator=127.0.0.1:{taken.getsockname()[1]}", "--num-processes=2", "--process-id=0"]
        assert main(["train", "brax", "fast", *place]) == 2
    assert "Process 0 cannot listen at 127.0.0.1" in capsys.readouterr().err
