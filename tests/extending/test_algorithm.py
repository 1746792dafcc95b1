"""An algorithm of a user's own gets flags, quarantine, incidents, `explain` and exact resume."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.cli.main import main
from tests import user_algorithms
from tests.runs import TINY, incident, rows, summary
from tests.toys import STEPS, Point
from tests.user_algorithms import Kinked, Reinforce, Target

pytestmark = pytest.mark.usefixtures("quick_compiles")

FILE = user_algorithms.__file__
BRIEF = {"devices": 2, "steps": 10240, "episode_length": 10, "num_evals": 1, "checkpoint_every": "1M"}


def command(env, out, **changes):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (BRIEF | changes).items()]
    return ["train", "jax", f"{FILE}:{env}", f"--algo={FILE}:Reinforce", f"--out={out}", *flags]


def test_it_learns_through_quarantine_and_resumes_exactly(tmp_path, capsys):
    whole, halves = tmp_path / "whole", tmp_path / "halves"
    assert main(command("FlakyTarget", whole, step_size=3)) == 0
    assert js.load_policy(whole)(jnp.zeros(1)) == pytest.approx(0.5, abs=0.05)
    assert "step_size = 3.0" in (whole / "config.toml").read_text()
    assert summary(whole)["quarantined"] > 0 and "training/loss" in rows(whole)[-1]

    assert main(["explain", str(whole)]) == 0
    assert "# the unlucky log" in capsys.readouterr().out

    assert main(["train", "jax", f"{FILE}:FlakyTarget", f"--config={whole / 'config.toml'}",
                 "--step-size=3", "--steps=4096", f"--out={halves}"]) == 0  # fmt: skip
    assert main(["resume", str(halves), "--steps=10240"]) == 0
    assert summary(halves)["state_digest"] == summary(whole)["state_digest"]


def test_its_settings_are_flags_with_their_help_and_limits(tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", f"--algo={FILE}:Reinforce", "--help"])
    assert "--step-size" in capsys.readouterr().out
    assert main(command("Target", tmp_path / "run", step_size=-1)) == 2
    assert "step_size must be above 0" in capsys.readouterr().err


def test_a_nan_in_its_gradient_is_traced_to_its_line(tmp_path):
    with pytest.raises(js.TrainingFault, match=r"(?s)backward pass.*# the kink"):
        js.train(Target(), algo=Kinked, out=tmp_path, **BRIEF)
    assert summary(tmp_path)["env_steps"] == 0 and incident(tmp_path)["kind"] == "nonfinite"


def test_a_missing_pmean_stops_the_run_and_names_the_leaf_and_the_line(tmp_path, capsys):
    assert main(command("Target", tmp_path, algo=f"{FILE}:Unaveraged")) == 3
    told, report = capsys.readouterr().err, incident(tmp_path)
    assert report["kind"] == "diverged" and "['mean']" in told and "pmean(grads, js.AXIS)" in told
    line = report["locate"]["origin"]["frames"][0]["code"]
    assert "self.average(gradient)" in line and line in told
    assert report["locate"]["input"]["path"].startswith("state.local")


def test_an_overridden_loss_is_descended_and_its_metrics_are_logged(tmp_path):
    class Shrinking(js.PPO):
        @dataclasses.dataclass(frozen=True)
        class Config(js.PPO.Config):
            weight: float = 100.0

        def loss(self, params, normalizer, samples):
            total, metrics = super().loss(params, normalizer, samples)
            size = jnp.square(params["policy"]["hidden_0"]["kernel"]).sum()
            return total + self.config.weight * size, metrics | {"size": size}

    settings = TINY | {"learning_rate": 0.05, "num_evals": 1, "checkpoint_every": "1M"}
    js.train(Point(), algo=Shrinking, out=tmp_path, **settings)
    first, *_, last = rows(tmp_path)
    assert last["training/size"] < first["training/size"] / 10 and "training/policy_loss" in last

    with pytest.raises(ValueError, match=r"algo, <Shrinking>, was a Python object"):
        js.resume(tmp_path, env=Point())
    assert js.resume(tmp_path, env=Point(), algo=Shrinking).metrics["env_steps"] == 8 * STEPS


def variant(**members):
    return type("Mine", (Reinforce,), members)


class Scored(user_algorithms.Noisy):
    def act_with_log_prob(self, carry, obs, key=None):
        return carry, obs, obs, 0.0


class Forgetful(Scored):
    def act(self, carry, obs, key=None):
        return carry, -obs


def test_a_sequence_and_a_negative_default_are_ordinary_settings():
    @dataclasses.dataclass(frozen=True)
    class Config(Reinforce.Config):
        hidden: Sequence[int] = (8, 8)
        log_std: float = js.setting(-0.5, "The first spread.")

    stored = Config(hidden="4,2").to_dict()
    assert (stored["hidden"], stored["log_std"]) == ((4, 2), -0.5)


class Undecorated(Reinforce.Config):
    momentum: float = 0.9


@dataclasses.dataclass(frozen=True)
class Clashing(Reinforce.Config):
    seed: int = 3


@pytest.mark.parametrize(
    ("algo", "message"),
    [
        (Reinforce(Target.spec), "Pass Reinforce itself"),
        (dict, "must be a subclass of js.Algorithm"),
        (js.Algorithm, "must define init_learner and policy"),
        (f"{FILE}:Reinforse", "Did you mean 'Reinforce'"),
        ("pop", "Did you mean 'ppo'"),
        (variant(Config=dict), "must be a subclass of js.Algorithm.Config"),
        (variant(Config=Undecorated), "Put @dataclasses.dataclass"),
        (variant(Config=Clashing), "cannot have a field seed"),
        (variant(learn=js.Algorithm.learn), "must define learn"),
        (variant(policy=lambda self, learner: len), "must return a js.Policy"),
        (variant(policy=lambda self, learner: Forgetful(0.0)), "Override act_with_log_prob too"),
        (variant(learn=lambda self, learner, *_: learner), "learn must return a pair"),
        (variant(learn=lambda *_: ({"mean": jnp.zeros(2)}, {})), r"returned learner\['mean'\] float32\[2\]"),
        (variant(loss=lambda self, *_: self.absent), r"(?s)AttributeError.*test_algorithm.py:\d+"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(algo, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        js.train(Target(), algo=algo, out=tmp_path / "run", **BRIEF)
    assert not list(tmp_path.iterdir())
