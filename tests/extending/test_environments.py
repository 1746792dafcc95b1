"""A user's own environment, and a library of them from another package."""

import sys
import textwrap

import jax
import jax.numpy as jnp
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel import user_code
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.envs import lanes
from jaxrl_sentinel.suites import registry
from jaxrl_sentinel.training.settings.library import detect
from tests import host_envs, user_algorithms, user_envs
from tests.runs import strict, summary
from tests.user_algorithms import Reinforce, Target

pytestmark = pytest.mark.usefixtures("quick_compiles")

BRIEF = {"algo": Reinforce, "devices": 2, "steps": 1024, "episode_length": 10, "num_evals": 1}


@pytest.mark.parametrize(
    ("kind", "library"), [(Target, "jax"), (user_envs.Reach, "brax"), (host_envs.Aim, "gymnasium")]
)
def test_the_library_is_worked_out_from_an_instance_a_class_a_factory_or_a_name(kind, library):
    for env in (kind(), kind, lambda: kind(), f"{kind.__module__}:{kind.__name__}"):
        assert detect(env, {})[0] == library


def variant(**members):
    return type("Mine", (Target,), members)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (variant(spec=None), "needs a `spec` attribute"),
        (variant(spec=js.Spec((2,), 1)), r"shape \(1,\), but the spec says \(2,\)"),
        (variant(spec=js.Spec((1,), 0)), "action_size must be a positive integer"),
        (variant(spec=js.Spec((1,), 1, low=1, high=0)), "with low below high"),
        (variant(reset=lambda self, key: jnp.zeros(1)), "Mine.reset must return a pair"),
        (variant(reward=lambda *_: jnp.zeros(2)), "scalar for reward"),
        (variant(step=lambda self, key, _: ([key], self.reset(key)[1])), "states of the same layout"),
        (
            variant(reward=lambda self, action, _: float(action)),
            r"(?s)Mine.step failed.*test_environments.py",
        ),
        (3, "int"),
    ],
)
def test_a_mistake_in_an_environment_is_named_and_nothing_is_written(env, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        js.train(env, out=tmp_path / "run", **BRIEF)
    assert not list(tmp_path.iterdir())


class InLanes(Target):
    vmap = staticmethod(lanes.vmap)


class Chatty(InLanes):
    def reward(self, action, luck):
        jax.debug.callback(lambda: None)
        return super().reward(action, luck)


def test_the_run_records_whether_it_used_lanes_and_the_setting_turns_them_off(tmp_path):
    js.train(InLanes, out=tmp_path, **BRIEF)
    assert summary(tmp_path)["lanes"] is True
    js.resume(tmp_path, env=InLanes, lanes=False)
    assert summary(tmp_path)["lanes"] is False


def test_a_side_effect_does_not_turn_lanes_off_silently(tmp_path):
    with pytest.raises(ValueError, match="Lanes cannot be used"):
        js.train(Chatty, out=tmp_path, lanes=True, **BRIEF)
    with pytest.warns(match=r"Lanes are off.*jax.debug.print"):
        js.train(Chatty, out=tmp_path, **BRIEF)
    assert summary(tmp_path)["lanes"] is False


ARCADE = """
    import dataclasses
    import jaxrl_sentinel as js
    from tests.user_algorithms import Target

    class Arcade(js.Suite):
        @dataclasses.dataclass(frozen=True)
        class Config(js.Suite.Config):
            prize: float = js.setting(1.0, "The reward for each step.")

        def names(self):
            return ["darts"]

        def preset(self, env, algo, accelerator):
            return {"episode_length": 7, "steps": 1024, "discounting": 0.5}

        def load(self, env, request):
            darts = Target()
            darts.reward = lambda *_: self.config.prize
            return darts
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package with two suites, of which one does not import."""
    metadata = tmp_path / "site" / "arcade-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: arcade\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[jaxrl_sentinel.suites]\narcade = arcade:Arcade\nruin = absent:Ruin\n"
    )
    (metadata.parent / "arcade.py").write_text(textwrap.dedent(ARCADE))
    monkeypatch.syspath_prepend(metadata.parent)
    registry.references.cache_clear()
    yield
    registry.references.cache_clear()
    sys.modules.pop("arcade", None)


@pytest.mark.filterwarnings("ignore:The library ruin is left out")
def test_a_suite_from_another_package_has_its_names_presets_and_flags(installed, tmp_path, capsys):
    assert main(["list", "arcade", "--json"]) == 0
    assert [(row["env"], row["steps"]["cpu"]) for row in strict(capsys.readouterr().out)] == [("darts", 1024)]

    flags = [f"--algo={user_algorithms.__file__}:Reinforce", "--devices=2", "--num-evals=1", "--prize=3"]
    assert main(["train", "arcade", "darts", f"--out={tmp_path / 'run'}", *flags]) == 0
    assert main(["eval", str(tmp_path / "run"), "--json"]) == 0
    assert strict(capsys.readouterr().out.splitlines()[-1])["eval/episode_reward"] == 7 * 3

    assert main(["train", "ruin", "anything"]) == 2
    assert "No module named 'absent'" in capsys.readouterr().err


def test_a_file_is_imported_in_the_runs_precision_while_its_library_is_worked_out(tmp_path):
    (file := tmp_path / "gain.py").write_text(
        "import jax.numpy as jnp\nfrom tests.user_envs import Reach\nGAIN = jnp.array(0.1)\n"
    )
    assert detect(f"{file}:Reach", {"algo": "apg", "float64": True})[0] == "brax"
    assert user_code.load(f"{file}:GAIN").dtype == "float64"
