"""Whole runs through the Python interface, on users' Brax environments."""

import asyncio
import shutil
import signal
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxrl_sentinel as js
from jaxrl_sentinel.training.storage.run_folder import RunFolder
from tests import user_envs
from tests.runs import TINY, USER_ENVS, incident, outcome, rows, summary
from tests.toys import STEPS

pytestmark = pytest.mark.usefixtures("quick_compiles")

REACH = f"{USER_ENVS}:Reach"
LEARNS = TINY | {"steps": 40 * STEPS, "learning_rate": 1e-2, "num_evals": 5, "checkpoint_every": None}


def untimed(run_dir):
    return [
        {k: v for k, v in row.items() if k not in ("training/sps", "training/walltime")}
        for row in rows(run_dir)
    ]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    heard = []

    async def notebook_cell():  # which runs inside an event loop
        return js.train(
            REACH, progress_fn=lambda *x: heard.append(x), out=tmp_path_factory.mktemp("run"), **LEARNS
        )

    return asyncio.run(notebook_cell()), heard


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished[0].run_dir, tmp_path / "copy"))


def test_a_run_learns_and_reports_as_brax_does(finished):
    result, heard = finished
    assert [steps for steps, _ in heard] == [n * STEPS for n in (0, 10, 20, 30, 40)]
    assert heard[-1][1] == result.metrics == rows(result.run_dir)[-1]
    assert heard[0][1]["eval/episode_reward"] < -5 and result.metrics["eval/episode_reward"] > -2
    assert result.metrics["eval/episode_distance"] == pytest.approx(-result.metrics["eval/episode_reward"])
    assert "training/sps" not in heard[0][1] and result.metrics["training/sps"] > 0
    assert {row["episode/length"] for row in rows(result.run_dir) if "episode/length" in row} == {20}


def test_the_run_folder(finished):
    result, _ = finished
    written = summary(result.run_dir)
    assert (written["format_version"], written["status"], written["env_steps"]) == (2, "finished", 40 * STEPS)
    assert written["eval/episode_reward"] == result.metrics["eval/episode_reward"]
    assert (written["quarantined"], written["versions"]["jax"]) == (0, jax.__version__)
    assert {path.name for path in (result.run_dir / "checkpoints").iterdir()} == {"3072", "3456", "3840"}
    events = EventAccumulator(str(result.run_dir / "tensorboard")).Reload().Scalars("eval/episode_reward")
    assert (events[-1].step, events[-1].value) == (40 * STEPS, pytest.approx(written["eval/episode_reward"]))


def test_a_loaded_policy_is_the_trained_one(finished):
    result, obs = finished[0], np.float32([[-0.5], [0.05], [0.5]])
    policy = js.load_policy(result.run_dir)
    np.testing.assert_allclose(jax.jit(policy)(obs), result.policy(obs), atol=1e-6)
    np.testing.assert_allclose(jax.vmap(policy)(obs), policy(obs), atol=1e-6)
    assert policy(obs[0]) > 0.5 and policy(obs[2]) < -0.5
    assert (policy(obs, jax.random.key(0)) != policy(obs, jax.random.key(1))).any()
    with pytest.raises(ValueError, match=r"shape \(1,\)"):
        policy(np.zeros(3))


def test_a_runs_config_file_repeats_the_run_and_another_seed_does_not(finished, tmp_path):
    first = finished[0].run_dir
    for seed in (None, 1):
        again = js.train(REACH, config=first / "config.toml", out=tmp_path / str(seed), seed=seed).run_dir
        assert (summary(again)["state_digest"] == summary(first)["state_digest"]) == (seed is None)


@pytest.mark.parametrize(
    "stop", [lambda: signal.raise_signal(signal.SIGINT), lambda: 1 / 0], ids=["ctrl-c", "error"]
)
def test_an_interrupted_run_saves_first_and_resumes_exactly(finished, tmp_path, stop):
    def progress(steps, _):
        if steps == 10 * STEPS:
            stop()

    with pytest.raises((KeyboardInterrupt, ZeroDivisionError)):
        js.train(user_envs.Reach(), progress_fn=progress, out=tmp_path, **LEARNS)
    assert (summary(tmp_path)["status"], summary(tmp_path)["env_steps"]) == ("interrupted", 10 * STEPS)
    with pytest.raises(ValueError, match="<Reach>, was a Python object"):
        js.resume(tmp_path)
    js.resume(tmp_path, env=user_envs.Reach())
    assert summary(tmp_path) == summary(finished[0].run_dir)
    assert untimed(tmp_path) == untimed(finished[0].run_dir)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(finished, copy):
    (copy / "checkpoints" / "3840" / "manifest.json").write_text("[{")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"env_steps": 39')
    with pytest.warns(UserWarning, match="3840 is damaged"):
        js.resume(copy)
    assert outcome(copy) == outcome(finished[0].run_dir)
    assert untimed(copy) == untimed(finished[0].run_dir)
    assert len(list(copy.glob("checkpoints/damaged-*/3840"))) == 1


def test_with_every_checkpoint_damaged_nothing_is_touched(copy):
    for manifest in copy.glob("checkpoints/*/manifest.json"):
        manifest.unlink()
    before = rows(copy), summary(copy)
    with pytest.raises(ValueError, match="Every checkpoint"), pytest.warns(UserWarning, match="damaged"):
        js.resume(copy)
    assert (rows(copy), summary(copy)) == before


def test_a_finished_run_can_go_on_and_on_other_devices(copy):
    assert js.resume(copy).metrics["env_steps"] == 40 * STEPS
    assert js.resume(copy, steps=42 * STEPS, devices=1).metrics["env_steps"] == 42 * STEPS
    assert tomllib.loads((copy / "config.toml").read_text())["steps"] == 42 * STEPS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed cannot change"),
        ({"steps": 10}, "already taken more"),
        ({"devices": 3}, "divisible by the 3 devices"),
        ({"env": user_envs.Buttons}, "does not fit"),
    ],
)
def test_resume_refuses_what_would_spoil_the_run(copy, changes, message):
    before = (copy / "config.toml").read_text(), summary(copy)
    with pytest.raises(ValueError, match=message):
        js.resume(copy, **changes)
    assert ((copy / "config.toml").read_text(), summary(copy)) == before


def test_a_run_is_never_overwritten_or_shared(copy):
    with pytest.raises(ValueError, match="already holds a run"):
        js.train(REACH, out=copy)
    with pytest.raises(ValueError, match="not an empty folder"):
        js.train(REACH, out=copy.parent)
    with RunFolder(copy).claimed(), pytest.raises(ValueError, match="Another process"):
        js.resume(copy)


def test_a_newer_format_is_refused(copy):
    (copy / "summary.json").write_text('{"format_version": 3}')
    with pytest.raises(ValueError, match="format_version 3"):
        js.load_policy(copy)


@pytest.mark.long
def test_discrete_actions_learn(tmp_path):
    js.train(user_envs.Buttons, out=tmp_path, **LEARNS)
    assert js.load_policy(tmp_path)(np.float32([[-0.8], [0.8]])).tolist() == [2, 0]


def test_rare_nans_are_quarantined_and_training_goes_on(tmp_path):
    with pytest.warns(UserWarning, match="quarantined") as warned:
        result = js.train(user_envs.Flaky, out=tmp_path, **LEARNS | {"num_eval_envs": 63})
    assert sum("went non-finite" in str(warning.message) for warning in warned) == 1
    assert (summary(tmp_path)["status"], summary(tmp_path)["skipped"]) == ("finished", 0)
    # 0.3% of 3,840 steps is 11.5, and every step began in a sound state, so none is lost.
    quarantined = summary(tmp_path)["quarantined"]
    assert 4 <= quarantined <= 25
    assert int(result.state.learner.normalizer.seen) == 40 * STEPS
    first = next(row["updates"] for row in rows(tmp_path) if row["quarantined"])
    assert (incident(tmp_path)["kind"], incident(tmp_path)["update"]) == ("quarantine", first)
    assert result.metrics["eval/nonfinite_episodes"] > 0
    assert result.metrics["eval/episodes"] == 63
    assert 18 < result.metrics["eval/avg_episode_length"] < 20 and result.metrics["eval/episode_reward"] > 10


@pytest.mark.parametrize(
    ("env", "kind", "line"),
    [("Flaky", "quarantine", "the NaN"), ("HiddenNaN", "debug_nans", "the hidden NaN")],
)
def test_debug_nans_stops_at_a_nan_that_would_have_passed(tmp_path, env, kind, line):
    with pytest.raises(js.TrainingFault, match=f"# {line}"):
        js.train(f"{USER_ENVS}:{env}", out=tmp_path, debug_nans=True, **LEARNS)
    assert (incident(tmp_path)["kind"], incident(tmp_path)["locate"]["verdict"]) == (kind, "located")


@pytest.mark.long
def test_huge_rewards_are_blamed_where_they_overflow(tmp_path):
    with pytest.raises(js.TrainingFault, match="Update 1 was not finite"):
        js.train(user_envs.Huge, out=tmp_path, **TINY)
    assert "jnp.square" in incident(tmp_path)["locate"]["origin"]["frames"][0]["code"]


def test_a_run_whose_checkpoints_are_gone_is_not_restarted(copy):
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(ValueError, match="checkpoints are missing"):
        js.resume(copy)
    assert summary(copy)["status"] == "finished"


def test_resuming_mends_a_damaged_summary(finished, copy):
    (copy / "summary.json").write_text("{")
    js.resume(copy)
    assert outcome(copy) == outcome(finished[0].run_dir)


def test_an_infinite_reward_that_is_written_in_the_code_is_named(tmp_path):
    with pytest.raises(js.TrainingFault, match=r"is a constant, written at .*user_envs.py"):
        js.train(user_envs.Forbidden, out=tmp_path, **TINY | {"num_evals": 1})
    assert incident(tmp_path)["kind"] == "quarantine"
