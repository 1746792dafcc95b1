"""`--env-config` reaches the constructor, is recorded, and is checked."""

import math
import tomllib

import pytest
from brax import envs as brax_envs

import jaxrl_sentinel as js
from jaxrl_sentinel import tables
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.suites.brax.adapter import Options
from jaxrl_sentinel.suites.brax.suite import configured
from jaxrl_sentinel.suites.construction import arguments
from tests import user_algorithms
from tests.runs import USER_ENVS, strict, summary
from tests.user_algorithms import Reinforce, Target

pytestmark = pytest.mark.usefixtures("quick_compiles")

BRIEF = {"algo": Reinforce, "devices": 2, "steps": 1024, "episode_length": 10, "num_evals": 1}


def test_flags_join_a_config_file_reach_the_constructor_and_outlast_the_run(tmp_path, capsys):
    (file := tmp_path / "task.toml").write_text("[env_config]\nrise = 5\nscales.effort = 9\n")
    flags = [f"--algo={user_algorithms.__file__}:Reinforce", "--devices=2", "--steps=1024", "--num-evals=1"]
    flags += [
        "--env-config",
        "scales.effort=2",
        "--env-config",
        "scales.distance=0",
        "--keep-info",
        "level",
        "t",
    ]
    out = tmp_path / "run"
    assert main(["train", "brax", f"{USER_ENVS}:Levels", f"--config={file}", f"--out={out}", *flags]) == 0
    whole = {"rise": 5, "scales": {"distance": 0, "effort": 2}}
    stored = tomllib.loads((out / "config.toml").read_text())
    assert summary(out)["env_config"] == stored["env_config"] == whole
    assert (stored["keep_info"], stored["matmul_precision"]) == (["level", "t"], "highest")
    result = js.resume(out, steps=2048)
    assert result.metrics["eval/episode_reward"] == -2 * 3
    assert set(result.state.local.episodes.state.info["level"].tolist()) == {5 * 32}


def test_a_factory_of_a_js_env_gets_its_required_argument(tmp_path):
    def make(prize, label="darts"):
        env = Target()
        env.reward = lambda *_: prize
        return env

    result = js.train(make, env_config={"prize": 3.0}, out=tmp_path, **BRIEF)
    assert result.metrics["eval/episode_reward"] == 30
    assert summary(tmp_path)["env_config"] == {"prize": 3.0, "label": "darts"}


def test_keywords_that_a_brax_class_passes_to_its_base_are_known():
    with pytest.raises(ValueError, match="Did you mean 'n_frames'"):
        configured("inverted_pendulum", None, Options(), {"n_frame": 4})
    assert arguments(brax_envs.ant.Ant, None)[1].keys().isdisjoint({"n_frames", "sys"})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["scales.efort=1"], "Did you mean 'scales.effort'"),
        (["rise=fast"], "env_config.rise must be a number"),
        (["rise=0,5"], "env_config.rise must be a number"),
        (["rise={[1]}"], "env_config.rise must be a number"),
        (["rise"], "KEY=VALUE"),
        (["rise=None"], "only numbers, text and lists"),
        (["scales=1", "scales.effort=1"], "both a value and keys"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(words, message, tmp_path, capsys):
    assert (
        main(["train", "brax", f"{USER_ENVS}:Levels", f"--out={tmp_path}/run", "--env-config", *words]) == 2
    )
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_an_environment_that_is_already_made_cannot_be_configured():
    with pytest.raises(ValueError, match="already made"):
        js.train(Target(), env_config={"prize": 1}, **BRIEF)


def test_values_are_read_as_python_writes_them():
    words = [
        "a=1e-3",
        "b.c=[1, 2]",
        "b.d=True",
        "e=false",
        "f=jax",
        "g='7'",
        "h=a=b",
        "i=-inf",
        "j=[0.5,inf]",
    ]
    expected = {"a": 1e-3, "b": {"c": [1, 2], "d": True}, "e": False, "f": "jax", "g": "7", "h": "a=b"}
    assert tables.nested(tables.parse("env_config", words)) == expected | {
        "i": -math.inf,
        "j": [0.5, math.inf],
    }


def test_a_dry_run_prints_a_config_file_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["train", "brax", "ant", "--dry-run"]
    assert main([*command, "--preset=accelerator", "--env-config", "healthy_reward=2"]) == 0
    printed = capsys.readouterr().out
    assert not list(tmp_path.iterdir())
    settings = tomllib.loads(printed)
    assert settings["num_envs"] >= 2048 and settings["resets"] == "ahead"

    assert main([*command, "--env-config", "helthy_reward=2"]) == 2
    assert main([*command, "--env-config", "healthy_z_range=2"]) == 2
    (tmp_path / "again.toml").write_text(printed)
    assert main([*command, "--config=again.toml", "--json"]) == 0
    assert strict(capsys.readouterr().out) == settings
