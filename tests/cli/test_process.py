"""The command line as its own process: signals, terminals, and real Brax environments."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import time
import types

import pytest

from jaxrl_sentinel.training.devices import usable_cores
from jaxrl_sentinel.training.faults.incidents import Incident
from jaxrl_sentinel.training.processes import stopping
from tests.runs import USER_ENVS, flags, incident, rows, strict, summary
from tests.toys import STEPS

COMMAND = [sys.executable, "-m", "jaxrl_sentinel"]
TOTAL = 600 * STEPS


@pytest.fixture(scope="module", autouse=True)
def quick_commands():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
        yield


def call(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options
    )


def training(out, env="Flaky"):
    return [
        "train",
        "brax",
        f"{USER_ENVS}:{env}",
        *flags(out=out, steps=TOTAL, max_quarantine_rate=1, checkpoint_every=TOTAL // 10),
    ]


def signal_once_saved(arguments, out, number):
    """Signals the command as soon as it has written a new checkpoint. Returns its exit status."""
    before = set(out.glob("checkpoints/*[0-9]"))
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as process:
        while not set(out.glob("checkpoints/*[0-9]")) - before:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    return process.returncode


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A run on a terminal, and what it showed there."""
    out, (screen, terminal) = tmp_path_factory.mktemp("unbroken"), pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([*COMMAND, *training(out)], stdout=terminal, stderr=terminal, env=env) as process:
        os.close(terminal)
        shown = b""
        with (
            os.fdopen(screen, "rb", buffering=0) as reader,
            contextlib.suppress(OSError),
        ):  # Linux's end of file
            while chunk := reader.read(65536):
                shown += chunk
    assert process.returncode == 0, shown.decode()
    return out, shown.decode()


def test_a_terminal_gets_a_live_bar(unbroken):
    _, shown = unbroken
    assert all(part in shown for part in ("compiling", "━", "steps/s", "return", " left", "Finished"))
    assert "compiling..." not in shown


@pytest.mark.long
def test_a_run_survives_a_hang_up_sigterm_and_sigkill_with_the_same_digest(unbroken, tmp_path):
    with subprocess.Popen(
        [*COMMAND, *training(tmp_path)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        while b"warning" not in (line := process.stdout.readline()):
            assert line
        process.stdout.close()  # as `tee` does, before the signal arrives
        for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGHUP, signal.SIGTERM):
            process.send_signal(number)
            time.sleep(0.002)
    assert process.returncode == 128 + signal.SIGHUP
    assert summary(tmp_path)["env_steps"] == rows(tmp_path)[-1]["env_steps"] > 0

    assert signal_once_saved(["resume", tmp_path], tmp_path, signal.SIGTERM) == 128 + signal.SIGTERM
    stopped = summary(tmp_path)
    assert (
        stopped["status"] == "interrupted" and stopped["env_steps"] == rows(tmp_path)[-1]["env_steps"] < TOTAL
    )
    assert (tmp_path / "checkpoints" / str(stopped["env_steps"])).is_dir()

    assert signal_once_saved(["resume", tmp_path], tmp_path, signal.SIGKILL) == -signal.SIGKILL
    assert summary(tmp_path)["env_steps"] < TOTAL

    assert call("resume", tmp_path).returncode == 0
    told = {"fault_lines": None, "warnings": None}  # which depend on what was replayed before each stop
    assert summary(tmp_path) | told == summary(unbroken[0]) | told
    assert [row["env_steps"] for row in rows(tmp_path)] == list(range(0, TOTAL + 1, STEPS))


def test_explain_names_the_line_of_a_quarantine_in_a_new_process(unbroken):
    out, shown = unbroken
    assert "# the NaN" in shown
    Incident.read(out / "incidents" / "1").amended(locate=None, diagnosis=None)
    done = call("explain", out / "incidents" / "1", "--json")
    assert done.returncode == 0, done.stderr
    assert strict(done.stdout) == incident(out)
    assert incident(out)["locate"]["origin"]["frames"][0]["code"].endswith("# the NaN")


def test_an_environments_prints_stay_out_of_the_json_and_its_childs_signal_is_not_ours(tmp_path):
    done = call("train", "brax", f"{USER_ENVS}:Chatty", *flags(out=tmp_path), "--json")
    assert strict(done.stdout)["status"] == "finished"
    assert all(word in done.stderr for word in ("hello", "native", "goodbye"))


@pytest.mark.long
def test_an_endless_loop_is_a_stall_that_names_its_line_and_keeps_the_progress(tmp_path):
    given = flags(out=tmp_path, devices=1, num_evals=1, episode_length=1000, num_eval_envs=1)
    done = call(
        "train", "brax", f"{USER_ENVS}:Stuck", *given, env=os.environ | {"JAXRL_SENTINEL_PATIENCE": "2"}
    )
    assert done.returncode == 4 and "stalled" in done.stderr and "# the loop" in done.stderr, done.stderr
    assert (summary(tmp_path)["status"], summary(tmp_path)["env_steps"]) == ("stalled", 2 * STEPS)

    with subprocess.Popen(
        [*COMMAND, "resume", tmp_path, "--stall-timeout=900"], stderr=subprocess.PIPE
    ) as process:
        while b"training..." not in (line := process.stderr.readline()):
            assert line
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130


@pytest.mark.long
def test_inverted_pendulum_reaches_1000_with_no_flags_and_no_noise(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "TF_", "XLA_"))}
    done = call(
        "train", "brax", "inverted_pendulum", cwd=tmp_path, env=env | {"XDG_CACHE_HOME": str(tmp_path)}
    )
    assert done.returncode == 0, done.stderr
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert summary(run_dir)["eval/episode_reward"] == 1000 and summary(run_dir)["env_steps"] <= 200_000
    assert f"{usable_cores()} CPU device" in done.stderr or "CPU" not in done.stderr
    assert list((tmp_path / "jaxrl-sentinel").iterdir())
    ours = ("loading", "PPO on", "compiling", "evaluating", "training", "step ", "Finished", "The run is in")
    lines = (done.stdout + done.stderr).splitlines()
    assert not [line for line in lines if not line.startswith(ours) and "steps/s" not in line]


def test_a_sigterm_that_is_heard_late_after_a_hang_up_does_not_cut_the_save_short(monkeypatch):
    def insists(first, seconds):
        user = stopping.Insistence()
        for number, now in ((first, 1), (signal.SIGTERM, 1), (signal.SIGTERM, 1 + seconds)):
            monkeypatch.setattr(stopping, "time", types.SimpleNamespace(monotonic=lambda now=now: now))
            answer = user.insists(number)
        return answer

    assert insists(signal.SIGINT, 2) and not insists(signal.SIGHUP, 2) and insists(signal.SIGHUP, 20)
