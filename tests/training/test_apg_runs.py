"""APG on the trainer's loop."""

import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.cli.main import main
from tests import user_envs
from tests.runs import USER_ENVS, incident, repro, rows, summary

pytestmark = pytest.mark.usefixtures("quick_compiles")

TINY = {
    "algo": "apg",
    "num_envs": 16,
    "horizon_length": 6,
    "policy_hidden_sizes": 8,
    "episode_length": 20,
    "devices": 2,
    "num_evals": 2,
    "steps": 20 * 96,
}


def train(env, out, **changes):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (TINY | changes).items()]
    return main(["train", "brax", env, f"--out={out}", *flags])


@pytest.mark.long
def test_the_defaults_learn_an_unknown_environment_without_a_warning(tmp_path, recwarn):
    result = js.train(user_envs.Reach, algo="apg", out=tmp_path, episode_length=50, num_evals=2, devices=2)
    assert rows(tmp_path)[0]["eval/episode_reward"] < -15 and result.metrics["eval/episode_reward"] > -1.5
    assert result.metrics["dropped"] == 0 and not [w for w in recwarn if "gradient" in str(w.message)]


@pytest.mark.parametrize("env", [pytest.param("Kinked", marks=pytest.mark.long), "KinkedInLanes"])
def test_a_nan_derivative_exits_3_and_names_the_line_and_the_backward_pass(env, tmp_path, capsys):
    assert train(f"{USER_ENVS}:{env}", tmp_path, episode_length=100) == 3
    assert "gradients were not finite" in capsys.readouterr().err
    report = incident(tmp_path)
    origin = report["locate"]["origin"]
    assert origin["frames"][0]["code"].endswith("# the kink")
    assert (report["update"], origin["phase"], origin["steps"]) == (1, "backward", [3])
    assert "A norm has no derivative at zero" in report["diagnosis"]
    assert (summary(tmp_path)["status"], summary(tmp_path)["env_steps"]) == ("fault", 0)


def test_a_rare_nan_derivative_is_dropped_counted_and_explained(tmp_path, capsys):
    assert train(f"{USER_ENVS}:RarelyKinked", tmp_path) == 0
    assert f"{summary(tmp_path)['dropped']} dropped" in capsys.readouterr().out
    assert summary(tmp_path)["dropped"] > 1 and summary(tmp_path)["skipped"] == 0
    assert [path.name for path in (tmp_path / "incidents").iterdir()] == ["1"]
    assert (incident(tmp_path)["kind"], incident(tmp_path)["halted"]) == ("dropped", False)
    assert incident(tmp_path)["locate"]["origin"]["frames"][0]["code"].endswith("# the kink")
    assert "gradient of" in repro(tmp_path)


@pytest.mark.long
@pytest.mark.filterwarnings("error:.*dtype")
def test_float64_with_a_terminal_value_resumes_exactly_and_gives_its_policy(tmp_path):
    settings = TINY | {"float64": True, "terminal_value": True, "decay_steps": 960, "num_evals": 1}
    whole = js.train(f"{USER_ENVS}:Reach", out=tmp_path / "whole", **settings)
    js.train(f"{USER_ENVS}:Reach", out=tmp_path / "parts", **settings | {"steps": 960})
    js.resume(tmp_path / "parts", steps=TINY["steps"])
    assert summary(tmp_path / "parts") == summary(tmp_path / "whole")
    assert whole.state.learner.params["policy"]["head"]["kernel"].dtype == np.float64
    assert whole.state.local.episodes.obs.dtype == np.float64
    np.testing.assert_array_equal(js.load_policy(tmp_path / "parts")([0.5]), whole.policy([0.5]))


def test_an_mjx_solver_loop_is_refused_by_name_and_nothing_is_written(tmp_path, capsys):
    assert train("reacher", tmp_path / "run", backend="mjx", solver_iterations=4) == 2
    assert "--solver-iterations 1" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
