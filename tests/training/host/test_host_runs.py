"""PPO and V-trace on environments that run on the host."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.training.storage import store
from tests import host_envs
from tests.runs import incident, rows, summary

pytestmark = pytest.mark.usefixtures("quick_compiles")

FILE = host_envs.__file__
TINY = {
    "algo": "vtrace",
    "num_envs": 4,
    "batch_size": 4,
    "unroll_length": 6,
    "policy_hidden_sizes": 8,
    "value_hidden_sizes": 8,
    "steps": 2400,
    "num_evals": 1,
    "num_eval_envs": 4,
    "checkpoint_every": "1M",
}


def arguments(library, env, out, **changes):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (TINY | changes).items()]
    return ["train", library, env, f"--out={out}", *flags]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("the ")]


@pytest.mark.long
def test_ppo_learns_cartpole_on_policy_and_names_the_bottleneck(tmp_path, capsys, recwarn):
    # This early, one seed's return turns on the processor's rounding. 475 is the mark of a solved CartPole.
    returns = []
    for seed in range(3):
        out = tmp_path / str(seed)
        flags = [f"--out={out}", f"--seed={seed}", "--steps=120k", "--num-evals=1"]
        assert main(["train", "envpool", "CartPole-v1", *flags]) == 0
        last = rows(out)[-1]
        returns.append(last["eval/episode_reward"])
    assert np.median(returns) >= 475
    assert last["episode/sum_reward"] == last["episode/length"]
    assert {row["training/policy_lag_max"] for row in rows(out)} == {0}
    parts = "environments inference transfer learning waiting".split()
    assert all(0 < last[f"time/{part}"] <= 1 for part in parts)
    line = capsys.readouterr().out.splitlines()[-1]
    assert line.startswith("Bottleneck: ") and "--" in line
    assert not [w for w in recwarn if w.category is UserWarning]


@pytest.mark.long
def test_vtrace_learns_from_an_asynchronous_pool_with_bounded_lag(tmp_path):
    sizes = {"num_envs": 37, "env_batch_size": 16, "batch_size": 16, "devices": 2, "queue_size": 2}
    result = js.train(
        "CartPole-v1", "vtrace", library="envpool", out=tmp_path, steps="200k", num_evals=1, **sizes
    )
    assert result.metrics["eval/episode_reward"] > 150
    lags = [row["training/policy_lag_max"] for row in rows(tmp_path)]
    assert 1 <= max(lags) <= 2 + 2 * 3


@pytest.mark.long
def test_continuous_actions_are_scaled_and_resuming_restores_the_learner(tmp_path):
    settings = TINY | {
        "num_envs": 16,
        "batch_size": 16,
        "steps": "40k",
        "discounting": 0,
        "learning_rate": 2e-3,
    }
    result = js.train(host_envs.Aim, library="gymnasium", out=tmp_path, reward_scaling=1, **settings)
    policy = js.load_policy(tmp_path)
    np.testing.assert_allclose(policy(np.float16([[3], [5]])), [[[3]], [[5]]], atol=0.3)
    assert result.state.learner.params["policy"]["head"]["kernel"].dtype == np.float32

    digest = summary(tmp_path)["state_digest"]
    js.resume(tmp_path, env=host_envs.Aim())
    assert summary(tmp_path)["state_digest"] == digest
    assert js.resume(tmp_path, env=host_envs.Aim, steps="48k").metrics["env_steps"] == 48_000
    assert main(["eval", str(tmp_path), f"--env={FILE}:Aim"]) == 0


@pytest.mark.parametrize(("env", "algo"), [(host_envs.Side, "vtrace"), (host_envs.small_side, "ppo")])
@pytest.mark.long
def test_both_convolutional_networks_learn_from_pixels(tmp_path, env, algo):
    epochs = {"num_minibatches": 1, "num_updates_per_batch": 2} if algo == "ppo" else {}
    settings = TINY | epochs | {"algo": algo, "discounting": 0, "learning_rate": 5e-4, "steps": 1800}
    result = js.train(env, library="gymnasium", out=tmp_path, reward_scaling=1, **settings)
    assert ("Conv_14" in result.state.learner.params["torso"]) == (env is host_envs.small_side)
    assert result.metrics["eval/episode_reward"] == 10


def test_a_nan_from_the_environment_is_quarantined_and_explained(tmp_path, capsys):
    assert main(arguments("gymnasium", f"{FILE}:Flaky", tmp_path)) == 0
    assert summary(tmp_path)["quarantined"] > 5 and summary(tmp_path)["skipped"] == 0
    assert main(["explain", str(tmp_path)]) == 0
    assert "The environment itself gave nan in a reward" in capsys.readouterr().out
    rewards = store.load(tmp_path / "incidents" / "1" / "batch")[".reward"]
    assert np.isnan(rewards[tuple(incident(tmp_path)["locate"]["input"]["index"])])


def test_a_nan_policy_exits_3_before_the_environment_sees_it(tmp_path, capsys):
    # One step of this size leaves the weights finite, and their products not.
    changes = {"learning_rate": 1e30, "algo": "ppo", "num_minibatches": 1, "num_updates_per_batch": 1}
    assert main(arguments("envpool", "Pendulum-v1", tmp_path, **changes)) == 3
    assert "The policy gave an action that was not finite" in capsys.readouterr().err
    report = incident(tmp_path)
    assert (report["update"], report["locate"]["origin"]["primitive"]) == (2, "dot_general")
    assert summary(tmp_path)["quarantined"] == 0


def test_an_actor_that_raises_ends_the_run_with_its_traceback(
    tmp_path_factory, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    assert main(arguments("gymnasium", f"{FILE}:Dies", tmp_path)) == 4
    message = capsys.readouterr().err
    assert "The actor failed while stepping the environments" in message
    assert len(list(Path().glob("closed-*"))) == TINY["num_envs"]
    assert "host_envs.py" in message and "ZeroDivisionError: the simulator fell over" in message
    assert summary(tmp_path)["status"] == "stalled" and summary(tmp_path)["env_steps"] > 0


def test_a_subprocess_outlasts_sigterm_and_is_named_when_it_dies(tmp_path, capsys):
    assert main([*arguments("gymnasium", f"{FILE}:Crashes", tmp_path, num_envs=1), "--subprocesses"]) == 4
    assert "The process of environment 0 (status -9) died" in capsys.readouterr().err


def test_ctrl_c_does_not_wait_for_a_long_evaluation(tmp_path):
    assert main(arguments("gymnasium", f"{FILE}:Endless", tmp_path, steps=48, num_eval_envs=1)) == 130
    assert [summary(tmp_path)[key] for key in ("status", "env_steps", "eval/episode_reward")] == [
        "interrupted",
        48,
        None,
    ]


def test_a_constructor_that_hangs_is_a_stall(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrl_sentinel.training.processes.watchdog.PATIENCE", 0)
    release = threading.Event()
    with pytest.raises(js.TrainingStalled, match="which is starting the environments"):
        js.train(release.wait, library="gymnasium", out=tmp_path, stall_timeout=0.2)
    release.set()
    for thread in threading.enumerate():
        if thread.name == "the actor":
            thread.join()


@pytest.mark.parametrize(
    "flags",
    [pytest.param([], marks=pytest.mark.long), ["--subprocesses"]],
    ids=["on a thread", "in subprocesses"],
)
def test_a_frozen_environment_exits_4_and_leaves_nothing_running(tmp_path, flags):
    out = tmp_path / "run"
    command = arguments("gymnasium", f"{FILE}:Freezes", out, stall_timeout=2, num_envs=2)
    # Reading the pipes to their end waits for every process that inherited them.
    done = subprocess.run(
        [sys.executable, "-m", "jaxrl_sentinel", *command, *flags],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 4, done.stderr
    assert "the learner is waiting for the actor, which is stepping the environments" in done.stderr
    assert "Thread 'the actor'" in (out / "stacks.txt").read_text()
    assert flags or "# the freeze" in done.stderr
    assert summary(out)["status"] == "stalled" and summary(out)["env_steps"] > 0
    assert (out / "checkpoints" / str(summary(out)["env_steps"])).is_dir()
    frozen = [path.name.removeprefix("frozen-") for path in tmp_path.glob("frozen-*")]
    assert len(frozen) == 2 * len(flags) and not any(Path("/proc", pid).exists() for pid in frozen)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("envpool cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("gymnasium CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("brax CartPole-v1", "Set the library to envpool or gymnasium"),
        ("envpool CartPole-v1 --algo apg", "not differentiable"),
        (f"gymnasium {FILE}:Talker", "Text observations"),
        (f"gymnasium {FILE}:Keypad", "has the actions Tuple"),
        (f"gymnasium {FILE}:Unbounded", "finite bounds"),
        (f"gymnasium {FILE}:Path", "not a gymnasium.Env"),
        ("envpool CartPole-v1 --num-envs 4 --env-batch-size 5", "cannot be above num_envs"),
        ("gymnasium CartPole-v1 --env-batch-size 5", "a setting of envpool"),
        ("envpool CartPole-v1 --queue-size 5", "a setting of vtrace, but algo is ppo"),
        ("envpool CartPole-v1 --algo vtrace --batch-size 3 --devices 2", "divisible by the 2 devices"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(command, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *command.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
