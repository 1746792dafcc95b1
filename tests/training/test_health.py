"""A run that is finite and sick says so, and a sound one says nothing."""

import dataclasses
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms import signs
from jaxrl_sentinel.algorithms.state import Tally, Update
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.training.health import monitor, symptoms
from jaxrl_sentinel.training.health.symptoms import Window
from tests.runs import TINY, summary
from tests.sentinel.locate.expect import marked
from tests.toys import STEPS, Point, small_ppo

pytestmark = pytest.mark.usefixtures("quick_compiles")


@dataclasses.dataclass
class Cart(js.Env):
    """A cart with a lagging motor, which should go to zero. Each field changes one of its values."""

    force: object = jnp.asarray
    seen: object = jnp.asarray
    distance: object = jnp.square
    spec = js.Spec({"position": (1,), "speed": (1,)}, 1)

    def reset(self, key):
        return self.observe(jax.random.uniform(key, (1,), minval=-1), jnp.zeros(1), jnp.zeros(1))

    def step(self, state, action):
        motor = 0.5 * (state["motor"] + action)
        speed = 0.5 * state["speed"] + 0.2 * self.force(motor)
        return self.observe(state["position"] + speed, speed, motor)

    def observe(self, position, speed, motor):
        terms = {"effort": 0.01 * jnp.square(motor).sum(), "distance": self.distance(position).sum()}
        obs = {"position": self.seen(position), "speed": self.seen(speed)}
        state = {"position": position, "speed": speed, "motor": motor}
        return state, js.TimeStep(obs, -sum(terms.values()), metrics=terms)


def warned(env, out, **settings):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        js.train(env, out=out, **settings)
    saved = {each["topic"]: each["message"] for each in summary(out)["warnings"]}
    assert all(sum(message in str(each.message) for each in shown) == 1 for message in saved.values())
    return saved


def test_bad_scales_are_named_once_kept_on_resume_and_head_the_report(tmp_path):
    env = Cart(seen=lambda x: 1e-7 * x, distance=lambda x: 1e12 * jnp.square(x))
    found = warned(env, tmp_path, **TINY | {"steps": 12 * STEPS})
    assert "the term distance" in found["rewards"] and "--reward-scaling 1e-1" in found["rewards"]
    assert "obs['position'][0], obs['speed'][0]" in found["observations"]
    assert "largest in params['value']" in found["gradients"]
    before = summary(tmp_path)["warnings"]
    js.resume(tmp_path, env=env, steps=14 * STEPS)
    assert summary(tmp_path)["warnings"] == before
    page = js.report(tmp_path).read_text(encoding="utf-8")
    assert page.index("the term distance") < page.index("<svg") and "status finished" not in page


def test_a_blind_policy_is_named_once_the_return_is_stuck(tmp_path):
    found = warned(Cart(seen=jnp.zeros_like), tmp_path, **TINY | {"steps": 20 * STEPS})
    assert "has not risen" in found["observations"] and "do not change" in found["observations"]


def test_apg_names_huge_gradients_and_the_rule_behind_them(tmp_path):
    distance = jax.custom_jvp(jnp.square)
    distance.defjvp(lambda xs, dxs: (jnp.square(xs[0]), 1e20 * dxs[0]))
    settings = {"num_envs": 8, "horizon_length": 4, "episode_length": 20, "steps": 96, "num_evals": 1}
    found = warned(Cart(distance=distance), tmp_path, algo="apg", devices=1, **settings)
    assert "explodes" in found["gradients"] and "params['policy']" in found["gradients"]
    assert "wrong" in found["simulator"] and "self.distance(position)" in found["simulator"]


SOUND = {
    "ranges": [[-1, 0, -1, 0], [1, 0, 1, 2]],  # the reward, termination, and two observations
    "gradients": signs.ByLeaf(np.array([0.1, 0.2]), ("['a']", "['b']")),
    "saturated": [0.1],
    "explained_variance": 0.8,
    "grad_norm": 1.0,
    "kl_mean": 0.02,
    "entropy": 0.3,
}


@pytest.mark.parametrize(
    ("change", "topic", "words", "always"),
    [
        ({"ranges": [[-1e-9, 0, -1, 0], [0, 0, 1, 2]]}, "rewards", "too small", True),
        ({"ranges": [[0, 0, -1, 0], [0, 0, 1, 2]]}, "rewards", "always 0", False),
        ({"ranges": [[-1, 0, -1, 0], [1, 0, 1, 1e-7]]}, "observations", "obs[1] stay below", False),
        ({"ranges": [[-1, 0, 1e7, 0], [1, 0, 1e7 + 2, 2]]}, "observations", "obs[0] vary only", False),
        ({"grad_norm": 1e-12}, "gradients", "vanishes", True),
        ({"gradients": signs.ByLeaf(np.array([0.1, 0]), ("['a']", "['b']"))}, "gradients", "['b']", False),
        ({"kl_mean": 50}, "kl", "--learning-rate", True),
        ({"kl_mean": 1}, "kl", "too fast", False),
        ({"saturated": [0.99], "entropy": -9}, "actions", "action[0]", False),
        ({"entropy": math.log(0.001 * 4.13)}, "entropy", "--entropy-cost", True),
        ({"explained_variance": -0.2}, "value", "explains nothing", False),
    ],
)
def test_each_symptom_has_one_warning(change, topic, words, always):
    def found(signs, stuck):
        update = Update(*[None] * 5, {}, Tally(0, 0, 0, 0, 0), 0, signs)
        return dict(symptoms.found(Window(small_ppo(Point()), [update]), stuck))

    assert found(SOUND, stuck=True) == {}
    assert list(messages := found(SOUND | change, stuck=True)) == [topic] and words in messages[topic]
    assert list(found(SOUND | change, stuck=False)) == [topic] * always


@pytest.mark.parametrize(("first", "last", "stuck"), [(480, 499, False), (30, 33, True), (-5, -50, True)])
def test_a_rise_is_measured_against_the_spread_of_the_returns(first, last, stuck):
    def row(updates, mean, std):
        return {
            "updates": updates,
            "eval/episodes": 16,
            "eval/episode_reward": mean,
            "eval/episode_reward_std": std,
        }

    assert monitor.is_stuck([row(0, first, 15), row(40, last, 1)]) == stuck
    episodes = np.r_[first, last + np.random.default_rng(0).normal(0, 3, 40)]
    assert monitor.is_stuck([{"updates": 1, "episode/sum_reward": x} for x in episodes]) == stuck


def test_explained_variance_matches_numpy():
    values, noise = np.random.default_rng(0).normal(size=(2, 50))
    targets, valid = values + noise + 3, np.arange(50) % 5 > 0
    expected = 1 - noise[valid].var() / targets[valid].var()
    assert signs.explained_variance(values, targets, valid) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "cart",
    [
        Cart(force=lambda x: jnp.round(16 * x) / 16),  # origin
        Cart(force=lambda x: jnp.where(x > 0, 1.0, -1.0)),  # origin
        Cart(distance=lambda x: 1.0 * (jnp.abs(x) > 0.1)),  # origin
    ],
    ids=["rounded", "switched", "sparse"],
)
def test_a_control_cost_does_not_hide_a_cut(cart):
    report = monitor.simulator_report(CheckedEnv(cart), seed=0)
    assert report.verdict == "cut" and marked(report.origin.frames), report


@pytest.mark.parametrize(
    "cart", [Cart(), Cart(seen=jnp.round), Cart(force=lambda x: x + jax.lax.stop_gradient(jnp.round(x) - x))]
)
def test_a_simulator_with_a_slope_passes(cart):
    assert (report := monitor.simulator_report(CheckedEnv(cart), seed=0)).verdict == "agrees", report


@pytest.mark.parametrize(
    ("platform", "check"),
    [
        ("gpu", lambda: monitor.simulator_report(CheckedEnv(Cart()), seed=0)),
        ("tpu", lambda: js.check_gradient(jnp.sin, jnp.ones(2))),
        ("tpu", lambda: js.compare(jnp.sin, jnp.ones(2))),
    ],
    ids=["the check of a simulator", "check_gradient", "compare"],
)
def test_float64_runs_on_the_cpu(platform, check, monkeypatch):
    """The last device stands in for an accelerator."""
    used, jit = set(), jax.jit

    def spied(function, **options):
        jitted = jit(function, **options)

        def run(*arguments):
            results = jitted(*arguments)
            used.update(x.device for x in jax.tree.leaves(results) if x.dtype == np.float64)
            return results

        return run if "compiler_options" in options else jitted

    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(jax, "jit", spied)
    with jax.default_device(jax.devices()[-1]):
        assert check().verdict == "agrees"
    assert used == {jax.devices("cpu")[0]}


def stopped():
    return Cart(force=jax.lax.stop_gradient)


def test_doctor_checks_a_named_environment(capsys):
    assert main(["doctor", "jax", f"{__file__}:stopped"]) == 3
    assert "self.force(motor)" in capsys.readouterr().out
    assert main(["doctor", "brax", "nothing"]) == main(["doctor", "brax"]) == 2
    assert "name its library" in capsys.readouterr().err
