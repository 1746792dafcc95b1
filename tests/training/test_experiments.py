"""Fine-tuning, and Weights & Biases."""

import json
import os
import shutil
import sys

import numpy as np
import pytest

import jaxrl_sentinel as js
from tests.runs import TINY, rows, summary
from tests.toys import STEPS, Point, assert_close
from tests.user_algorithms import Clock, FlakyTarget, Target

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture(scope="module")
def source(tmp_path_factory, quick_compiles):
    return js.train(Point(), out=tmp_path_factory.mktemp("source"), activation="tanh", **TINY)


def test_a_run_starts_from_anothers_weights_normaliser_and_network_but_not_its_optimiser(source, tmp_path):
    class Heavy(Point):
        def step(self, state, action):
            return super().step(state, action / 2)

    class First(js.Sink):
        policies = ()

        def policy(self, env_steps, policy):
            self.policies += (policy,)

    settings, first = (
        {name: x for name, x in TINY.items() if "hidden" not in name} | {"steps": STEPS},
        First(),
    )
    tuned = js.train(
        Heavy(), init_from=source.run_dir, out=tmp_path, sinks=[first], normalize_rewards=True, **settings
    )
    obs = np.random.default_rng(0).normal(size=(5, 2))
    np.testing.assert_array_equal(first.policies[0](obs), source.policy(obs))
    assert tuned.state.learner.opt_state[0].count == 8 and tuned.metrics["env_steps"] == STEPS


@pytest.mark.long
def test_another_algorithm_takes_the_policy_even_after_a_kill_with_no_checkpoint(source, tmp_path, capsys):
    def stop(env_steps, row):
        raise KeyboardInterrupt

    settings = {"steps": 64, "num_envs": 4, "devices": 1, "learning_rate": 0, "episode_length": 20}
    with pytest.raises(KeyboardInterrupt):
        js.train(Point(), "sac", stop, init_from=source.run_dir, out=tmp_path, **settings)
    assert (
        "afresh: the optimiser, learner.params['log_temperature'], learner.params['q']"
        in capsys.readouterr().err
    )
    assert_close(js.resume(tmp_path, Point()).policy.params["policy"], source.policy.params["policy"])


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        (Target, {}, r"\['hidden_0'\]\['kernel'\] is \(1, 8\) in this run, but \(2, 8\) in /"),
        (
            Point,
            {"policy_hidden_sizes": (8, 8)},
            r"\['hidden_1'\]\['bias'\] is \(8,\) in this run, but missing",
        ),
        (Point, {"network": "gru"}, r"\['cell'\].* in this run, but missing"),
        (Point, {"init_from": "nowhere"}, "nowhere is not a run folder"),
    ],
)
def test_a_mismatch_names_the_leaf_and_both_shapes(env, changes, message, source, tmp_path):
    with pytest.raises(ValueError, match=message):
        js.train(env(), out=tmp_path / "run", **TINY | {"init_from": source.run_dir} | changes)
    assert not (tmp_path / "run").exists()


def test_weights_that_fit_but_mean_something_else_get_a_warning(source, tmp_path):
    class Strong(Point):
        spec = js.Spec((2,), 1, low=-2, high=2)

    changes = {"steps": 1, "activation": "relu", "action_repeat": 2}
    said = r"high is \[2.0\], and was None; action_repeat is 2, and was 1; activation is relu, and was tanh"
    with pytest.warns(UserWarning, match=said):
        js.train(Strong(), out=tmp_path, init_from=source.run_dir, **TINY | changes)


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """The real client, which contacts nothing and writes only here."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "client"))
    import wandb

    yield wandb
    wandb.teardown()


def records(path):
    """From W&B's log, which has LevelDB's format: blocks of 32 KiB, holding pieces with 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_gets_rows_config_incidents_and_a_video_and_a_resume_continues_the_run(offline, tmp_path):
    class Filmed(FlakyTarget):
        def render(self, state):
            return Clock().render((0, 0, 1))

    run = tmp_path / "run"
    with pytest.warns(UserWarning, match="went non-finite"):
        longer = {"steps": 16 * STEPS, "checkpoint_every": 14 * STEPS}
        js.train(Filmed(), out=run, wandb="robots", diagnose=False, **TINY | longer)
    abandoned = rows(run)
    shutil.rmtree(run / "checkpoints" / str(16 * STEPS))  # as if it had been killed before it saved
    js.resume(run, Filmed(), steps=18 * STEPS)
    logged = [record for path in sorted(run.glob("wandb/offline-*/*.wandb")) for record in records(path)]

    starts = {(r.run.project, r.run.run_id) for r in logged if r.HasField("run")}
    assert starts == {("robots", summary(run)["wandb_id"])}
    history = [as_dict(r.history.item) for r in logged if r.HasField("history")]
    sent = [{name: x[name] for name in x if name[0] != "_"} for x in history if "updates" in x]
    assert sent == abandoned + [row for row in rows(run) if row["updates"] > 14]
    # Online, W&B refuses a row with a step of its own that is before the last.
    assert not [x for x in history if x.get("_step", 0) >= STEPS]
    assert [r.metric.step_metric for r in logged if r.metric.glob_name == "*"] == ["env_steps"] * 2
    config = as_dict(item for r in logged for item in r.config.update)
    assert (config["num_envs"], config["steps"]) == (16, 18 * STEPS)
    assert "went non-finite" in as_dict(item for r in logged for item in r.summary.update)["incident/1"]
    assert list(run.glob("wandb/offline-*/files/incidents/1/report.json"))
    assert list(run.glob("wandb/offline-*/files/media/videos/*.mp4"))


@pytest.mark.parametrize("broken", ["init", "Run.log"])
def test_a_failing_wandb_does_not_stop_training(broken, offline, tmp_path, monkeypatch):
    def fail(*arguments, **keywords):
        raise ConnectionError("no route")

    monkeypatch.setattr(f"wandb.{broken}", fail)
    with pytest.warns(UserWarning, match="WandB failed: ConnectionError: no route") as said:
        js.train(Point(), out=tmp_path / "run", wandb="robots", **TINY)
    assert len(said) == 1 and summary(tmp_path / "run")["status"] == "finished"


def test_a_missing_extra_is_named_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ValueError, match=r"pip install '.\[wandb\]'"):
        js.train(Point(), out=tmp_path / "run", wandb="robots", **TINY)
    assert not (tmp_path / "run").exists()
