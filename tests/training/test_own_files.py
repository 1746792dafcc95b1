"""A run and the user's code that it was trained on."""

import contextlib
import json
import os
import re
import shutil
import time

import jax
import jax.numpy as jnp
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel import user_code, user_files
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.training.storage.witness import Witness
from tests.runs import TINY, summary
from tests.toys import STEPS
from tests.user_algorithms import Reinforce

pytestmark = pytest.mark.usefixtures("quick_compiles")

ENV = """
from tests.toys import Constant
from prizes import BONUS

class Paid(Constant):
    def __init__(self):
        super().__init__(terminates=True)

    def step(self, state, action):
        state, step = super().step(state, action)
        return state, step._replace(reward=1.0 + BONUS)
"""


NETWORK = """
import flax.linen as nn

class Net(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, obs):
        hidden = nn.tanh(nn.Dense(8)(obs))
        return nn.Dense(self.outputs)(hidden), nn.Dense(1)(hidden)[:, 0]
"""
PLANTED = "import pathlib\npathlib.Path(__file__).with_name('ran').touch()\n" + NETWORK


def test_a_copied_project_resumes_on_its_own_edited_file_and_says_so(tmp_path, capsys):
    (project := tmp_path / "project").mkdir()
    (project / "env.py").write_text(ENV)
    (project / "prizes.py").write_text("BONUS = 0")
    settings = TINY | {"steps": STEPS}
    js.train(f"{project}/env.py:Paid", out=project / "runs" / "a", **settings)

    copy = shutil.copytree(project, tmp_path / "copy")
    (copy / "env.py").write_text(ENV.replace("1.0", "5.0"))
    with pytest.warns(UserWarning, match=f"{copy}/env.py has changed") as said:
        assert js.resume(copy / "runs" / "a", steps=2 * STEPS).metrics["eval/episode_reward"] == 5
    once_each = ["dead_action", "code"]  # The prize is paid whatever the action.
    assert len(said) == 1 and [w["topic"] for w in summary(copy / "runs" / "a")["warnings"]] == once_each
    (copy / "env.py").unlink()
    assert main(["diff", str(project / "runs" / "a"), str(copy / "runs" / "a")]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "hardware same code same resumed B, after update 1" in shown
    assert "reward=1.0 + BONUS) + return state, step._replace(reward=5.0 + BONUS)" in shown

    alone = shutil.move(project / "runs" / "a", tmp_path / "archive")
    (project / "prizes.py").write_text("BONUS = 1")
    with pytest.warns(UserWarning, match=f"{project}/prizes.py has changed"):
        js.resume(alone)
    js.resume(alone)
    assert [w["topic"] for w in summary(alone)["warnings"]] == once_each


@pytest.fixture(scope="module")
def trained(tmp_path_factory, quick_compiles):
    (project := tmp_path_factory.mktemp("project")).joinpath("net.py").write_text(NETWORK)
    settings = TINY | {"steps": STEPS, "network": f"{project}/net.py:Net"}
    js.train("tests.toys:Point", out=project / "runs" / "a", **settings)
    return project


@pytest.fixture
def project(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "project")


def test_an_edit_that_changes_the_policy_is_refused_everywhere_and_a_comment_is_not(project, capsys):
    run, file = project / "runs" / "a", project / "net.py"
    before, stored = js.load_policy(run)([0.5, 0.1]), summary(run)
    file.write_text(NETWORK.replace("tanh", "relu"))
    with pytest.raises(ValueError, match=f"not the policy that was trained.*restore {file}"):
        js.load_policy(run)
    for command in ("export", "eval", "resume"):
        assert main([command, str(run)]) == 2 and f"restore {file}" in capsys.readouterr().err
    assert summary(run) == stored and not (run / "policy.onnx").exists()
    file.write_text(f"# A remark.{NETWORK}")
    with pytest.warns(UserWarning, match="net.py has changed"):
        assert js.load_policy(run)([0.5, 0.1]) == before


def test_a_neighbour_is_that_of_the_files_own_project_and_as_it_is_now(tmp_path):
    def gain(project, value):
        (tmp_path / project).mkdir(exist_ok=True)
        (tmp_path / project / "main.py").write_text("from gains import GAIN")
        (tmp_path / project / "gains.py").write_text(f"GAIN = {value}")
        os.utime(tmp_path / project / "gains.py", (0, time.time()))  # the system's clock for files is coarse
        return user_code.load(f"{tmp_path / project}/main.py:GAIN")

    assert [gain("a", 1), gain("b", 2), gain("b", 30), gain("a", 1)] == [1, 2, 30, 1]


def witness_of(act):
    class Own(js.Policy):
        def act(self, carry, obs, key=None):
            return carry, act(obs[:1])

        def act_with_log_prob(self, carry, obs, key):
            sample = jax.random.normal(key, (1,))
            return carry, sample, sample, 0.0

    class Mine(Reinforce):
        def policy(self, learner):
            return Own()

    return Witness(Mine(js.Spec((2,), 1)))


@pytest.mark.parametrize(
    ("trained", "edited", "is_refused"),
    [
        (jnp.tanh, jax.nn.relu, True),
        (lambda x: x.clip(-5, 5), lambda x: x.clip(-50, 50), True),
        (lambda x: x, lambda x: 1.01 * x, True),
        (lambda x: jnp.bfloat16(x), lambda x: jnp.bfloat16(1.01 * x), False),
    ],
    ids=["a function", "a clip", "a percent", "a percent in bfloat16"],
)
def test_an_own_policy_is_held_to_what_its_act_gave(tmp_path, trained, edited, is_refused):
    (tmp_path / "actions.npz").write_bytes(witness_of(trained).testimony(()))
    witness_of(trained).require_same((), tmp_path, {}, js.Sink())
    with pytest.raises(ValueError, match="not the policy") if is_refused else contextlib.nullcontext():
        witness_of(edited).require_same((), tmp_path, {}, js.Sink())


def test_damaged_answers_cost_only_the_check(project):
    (file,) = project.glob("runs/a/checkpoints/*/actions.npz")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.warns(UserWarning, match="actions.npz is damaged"):
        assert js.load_policy(project / "runs" / "a")([0.0, 0.0]).shape == (1,)


def test_another_object_with_weights_of_the_same_shape_is_refused(project):
    exec(NETWORK.replace("tanh", "relu"), names := {"__name__": "notebook"})
    with pytest.raises(ValueError, match=r"not the policy that was trained.*an object that you passed"):
        js.load_policy(project / "runs" / "a", network=names["Net"])


@pytest.mark.long
def test_runs_are_seeds_of_one_group_only_with_the_same_code_and_other_seeds(project):
    def train(name, seed, **changes):
        settings = TINY | {"steps": STEPS, "network": f"{project}/net.py:Net"} | changes
        return js.train("tests.toys:Point", out=project / "runs" / name, seed=seed, **settings).run_dir

    def groups(*folders):
        return re.findall(r">(\d of \d)<", js.report(*folders, out=project / "r.html").read_text())

    first, second = project / "runs" / "a", train("b", 1)
    assert groups(first, second, shutil.copytree(first, project / "again")) == ["2 of 2", "1 of 1"]
    (project / "net.py").write_text(NETWORK.replace("tanh", "relu"))
    assert groups(first, train("c", 1)) == ["1 of 1"] * 2
    assert "code in net.py" in (project / "r.html").read_text()


@pytest.mark.parametrize("place", ["net.py", "checkpoints/net.py", "../net.py", "../../../elsewhere.py"])
def test_code_that_came_with_a_folder_runs_only_when_it_is_named(project, place, capsys):
    run = project / "runs" / "a"
    (planted := (run / place).resolve()).write_text(PLANTED)
    entries = json.loads((run / "sources.json").read_text())
    moved = [entry | {"path": place} if entry["path"].endswith("net.py") else entry for entry in entries]
    (run / "sources.json").write_text(json.dumps(moved))
    with pytest.raises(ValueError, match=f"network is {planted}:Net.*was not run"):
        js.load_policy(run)
    train = ["train", "jax", "tests.toys:Point", f"--out={project}/new"]
    for command in [[name, str(run)] for name in ("export", "eval", "resume")] + [
        [*train, f"--init-from={run}"],
        [*train, f"--config={run}/config.toml"],
    ]:
        assert main(command) == 2 and f"--network {planted}:Net" in capsys.readouterr().err
    assert not planted.with_name("ran").exists()
    assert js.load_policy(run, network=f"{planted}:Net")([0.0, 0.0]).shape == (1,)


@pytest.mark.parametrize("name", ["{run}/net.py:Net", "runs/a/net.py:Net", "runs.a.net:Net"])
def test_nor_can_its_config_name_a_file_within_it(project, name, monkeypatch):
    monkeypatch.chdir(project)
    (run := project / "runs" / "a").joinpath("net.py").write_text(PLANTED)
    config = re.sub("network = .*", f'network = "{name.format(run=run)}"', (run / "config.toml").read_text())
    (run / "config.toml").write_text(config)
    with pytest.raises(ValueError, match="was not run"):
        js.load_policy(run)
    assert not (run / "ran").exists()


def test_nor_a_module_of_the_project_around_it(project, monkeypatch):
    monkeypatch.chdir(project.parent)
    (project / "net.py").write_text(PLANTED)
    config = project / "runs" / "a" / "config.toml"
    config.write_text(re.sub("network = .*", 'network = "project.net:Net"', config.read_text()))
    with pytest.raises(ValueError, match="was not run"):
        js.load_policy(config.parent)
    assert not (project / "ran").exists()


def test_nor_another_config_file(project, capsys):
    config = project / "runs" / "a" / "config.toml"
    config.write_text(f'config = "{project}/other.toml"\n{config.read_text()}')
    assert main(["train", "jax", "tests.toys:Point", f"--config={config}", "--dry-run"]) == 2
    assert "one config file cannot name another" in capsys.readouterr().err


def test_nor_call_a_librarys_function_with_its_own_arguments(project, capsys):
    config = (run := project / "runs" / "a") / "config.toml"
    call = f'[env_config]\nname = "{project}/made"\n'
    config.write_text(config.read_text().replace("tests.toys:Point", "os:makedirs") + call)
    assert main(["eval", str(run)]) == 2 and "env is os:makedirs" in capsys.readouterr().err
    assert not (project / "made").exists()


def test_someone_elses_project_is_asked_about(project, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
    with pytest.raises(ValueError, match=f"network is {project}/net.py:Net.*was not run"):
        js.load_policy(project / "runs" / "a")


def test_the_files_behind_an_object_are_its_own_and_its_bases_but_no_librarys():
    from tests import toys

    class Mine(toys.Point):
        pass

    files = {file.name for file in user_files.behind([Mine(), "ppo", None, js.PPO, pytest.raises])}
    assert files == {"__init__.py", "test_own_files.py", "toys.py", "runs.py", "user_algorithms.py"}
