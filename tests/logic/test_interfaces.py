"""The ways in which a user meets the checks: the command, a run, pytest, and each library's environments."""

import functools
import json

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

import jaxrl_sentinel as js
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.suites.brax.setup import import_envs, quiet
from jaxrl_sentinel.training import devices
from tests import host_envs, runs
from tests.logic.pucks import Puck, assert_as_marked
from tests.toys import Point

pytestmark = pytest.mark.usefixtures("quick_compiles")
envs = import_envs()


class Miswired(Puck):
    def move(self, s, action):
        action = action[:1]  # dead_action: Entry 1
        action += np.random.normal()  # impure
        return super().move(s, action) | {"key": s["key"]}  # key_reused


def test_the_command_exits_with_3_if_it_finds_something(capsys):
    assert main(["check", "jax", "tests.logic.pucks:Puck"]) == 0
    assert capsys.readouterr().out.startswith("clean")
    assert main(["check", "jax", f"{__file__}:Miswired", "--json"]) == 3
    report = json.loads(capsys.readouterr().out)
    assert report["verdict"] == "found" and len(report["findings"]) == 3
    assert report["findings"][0].keys() == {"kind", "message", "origin", "remedy"}


def test_a_run_reports_each_mistake_before_its_first_update_and_goes_on(tmp_path):
    events = []

    class Order(js.Sink):
        def warning(self, topic, message):
            events.append(topic)

        def write(self, env_steps, row):
            events.append("row")

    with pytest.warns(UserWarning) as shown:
        js.train(Miswired(), out=tmp_path, sinks=[Order()], **runs.TINY)
    assert events[:4] == ["impure", "key_reused", "dead_action", "row"]
    assert any("action = action[:1]" in str(warning.message) for warning in shown)
    summary = runs.summary(tmp_path)
    assert summary["status"] == "finished" and [x["topic"] for x in summary["warnings"]] == events[:3]
    js.report(tmp_path)
    assert "action = action[:1]" in (tmp_path / "report.html").read_text("utf-8")


def test_a_check_that_fails_does_not_stop_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(CheckedEnv, "check_logic", lambda *_, **__: 1 / 0)
    with pytest.warns(UserWarning, match="could not be checked.*ZeroDivisionError"):
        js.train(Point(), out=tmp_path, **runs.TINY)
    assert runs.summary(tmp_path)["status"] == "finished"


def test_the_fixture_fails_with_the_report(numerics):
    numerics.assert_env(Puck())
    with pytest.raises(AssertionError, match="dead_action at"):
        numerics.assert_env(Miswired())
    numerics.assert_keys(Puck().reset, random.key(0))
    with pytest.raises(AssertionError, match="key_reused at"):
        numerics.assert_keys(lambda key: [Puck().reset(key), Puck().reset(key)], random.key(0))


def test_an_environment_that_cannot_be_traced_is_refused_with_its_line():
    class Branches(Puck):
        def fell(self, s):
            return bool(s["x"][0] > 3)

    with pytest.raises(ValueError, match=r"(?s)Branches.step failed: TracerBool.*return bool\(s"):
        js.check_env(Branches())


@pytest.mark.parametrize(
    "name", ["PPO", *(pytest.param(x, marks=pytest.mark.long) for x in ("APG", "VTrace", "SAC"))]
)
def test_our_algorithms_reuse_no_key_on_four_devices(name):
    kind = getattr(js, name)
    algorithm = kind(Puck(), kind.Config(num_envs=8, policy_hidden_sizes=8), 20)
    specs = devices.STATE, (devices.STATE, devices.REPLICATED)
    step = devices.mapped(algorithm.step, devices.mesh_of(jax.devices()), (specs[0],), specs[1])

    def train(key):
        return step(step(algorithm.init(key))[0])

    assert not js.check_keys(train, random.key(0)).findings
    twice = js.check_keys(lambda key: (train(key), train(key)), random.key(0))
    assert {finding.origin.frames[0].function for finding in twice.findings} > {"start", "move"}


class Slider(envs.Env):
    """Brax's protocol, with a model to randomise."""

    action_size, observation_size, backend = 1, 1, "none"

    def __init__(self):
        self.sys = {"gain": jnp.ones(2), "drag": jnp.zeros(())}

    def reset(self, rng):
        x = random.uniform(rng, (1,))
        return envs.State(x, x, jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        x = state.pipeline_state + self.sys["gain"].sum() * action
        return state.replace(pipeline_state=x, obs=x, reward=-x[0])


def randomize(model, rng):
    @jax.vmap
    def draw(key):
        first, second = random.split(key)
        gain = model["gain"].at[0].set(2.0)  # dropped_update
        gain = model["gain"].at[1].set(random.uniform(first))
        return {"gain": gain, "drag": random.uniform(second)}  # dead_randomization: stored

    return draw(rng), {"gain": 0, "drag": 0}


def test_it_takes_braxs_wrappers_and_randomization_fn():
    bound = functools.partial(randomize, rng=random.split(random.PRNGKey(0), 4))
    wrapped = envs.training.wrap(Slider(), randomization_fn=bound)
    report = js.check_env(wrapped)
    assert report.verdict == "clean" and "pass it as randomization_fn" in report.note
    assert_as_marked(js.check_env(wrapped, randomization_fn=randomize), randomize)


def test_a_users_wrapper_around_braxs_is_checked_too():
    class Late(envs.Wrapper):
        def step(self, state, action):
            obs = 2 * state.pipeline_state  # stale_observation
            return self.env.step(state, action).replace(obs=obs)

    assert_as_marked(js.check_env(Late(envs.training.wrap(Slider()))), Late)


def test_a_brax_step_that_forgets_the_observation():
    class Forgets(Slider):
        def step(self, state, action):
            return super().step(state, action).replace(obs=state.obs)  # stale_observation: never replaced

    assert_as_marked(js.check_env(Forgets()), Forgets)


def test_a_brax_script_is_told_too(tmp_path, monkeypatch):
    from jaxrl_sentinel.compat.brax import ppo

    monkeypatch.chdir(tmp_path)
    sizes = {"num_envs": 4, "batch_size": 4, "num_minibatches": 1, "unroll_length": 2, "num_eval_envs": 4}
    with pytest.warns(UserWarning) as shown:
        ppo.train(Slider(), 8, episode_length=5, randomization_fn=randomize, **sizes)
    assert {"dropped_update", "dead_randomization"} <= {str(x.message).split()[0] for x in shown}


@pytest.mark.slow
@pytest.mark.long
def test_a_real_robot_is_clean_until_its_healthy_range_leaves_out_its_start():
    with quiet():
        healthy = envs.create("hopper", backend="spring", batch_size=2)
    assert js.check_env(healthy).verdict == "clean"
    (finding,) = js.check_env("hopper", backend="spring", env_config={"healthy_z_range": (1.5, 9)}).findings
    assert finding.kind == "ends_at_once" and "min_z <" in finding.origin.frames[0].code


class Cart(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def __init__(self, gain=1.0, limit=9.0, seeded=True):
        self.gains, self.limit, self.seeded = np.array([1, gain]), limit, seeded

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = (self.np_random if self.seeded else np.random).uniform(0.5, 1, 2)
        return np.float32(np.tanh(self.x)), {}

    def step(self, action):
        self.x = self.x + 0.01 * self.gains * action
        return np.float32(np.tanh(self.x)), -action @ action, bool(self.x[0] > self.limit), False, {}


@pytest.mark.parametrize(
    ("env", "config", "kinds"),
    [
        (Cart, {}, []),
        (Cart, {"gain": 0.0}, ["dead_action"]),
        (Cart, {"limit": 0.1}, ["ends_at_once"]),
        (host_envs.Aim, {}, []),
        ("Blackjack-v1", {}, []),
        ("CartPole-v1", {}, []),
    ],
)
def test_an_environment_on_the_host_gets_the_kinds_that_playing_shows(env, config, kinds):
    report = js.check_env(env, library="gymnasium", env_config=config)
    assert [finding.kind for finding in report.findings] == kinds
    assert len(report.unchecked) == 6 and "key_reused" in str(report)
    assert kinds != ["dead_action"] or report.findings[0].message.startswith("Entry 1 ")


def test_an_unseeded_one_is_told_that_its_actions_were_not_checked():
    report = js.check_env(Cart, env_config={"gain": 0.0, "seeded": False})
    assert report.verdict == "clean" and "dead_action" in report.unchecked and "np_random" in report.note
