"""gymnax, Jumanji and Pgx, each against a plain loop over the library's own `step`."""

import json
import subprocess
import sys

import gymnax
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import onnxruntime
import pgx
import pytest
from gymnax.environments.classic_control import cartpole
from gymnax.wrappers import compat, purerl
from jumanji import wrappers
from jumanji.environments import Snake
from PIL import Image

import jaxrl_sentinel as js
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.suites import adapter, registry
from jaxrl_sentinel.suites.base import Request
from jaxrl_sentinel.training.resolving import resolve
from tests.runs import TINY, rows, summary

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEY = jax.random.key(0)
BRIEF = {name: value for name, value in TINY.items() if name != "episode_length"} | {"devices": 1}


def load(env, library=None, **env_config):
    settings = resolve({"env": env, "library": library, "env_config": env_config or None})
    return settings.suite.load(settings.env, Request())


def first_episode(env, actions):
    """The library's first state, and the trainer's outcomes up to the end. Its own limit is far away."""
    envs, keys = EnvBatch(env, 10_000), jax.random.split(KEY, 1)
    episodes, step, outcomes = jax.jit(envs.reset)(keys), jax.jit(envs.step), []
    start = jax.tree.map(lambda x: x[0], episodes.state.own)
    for action in actions:
        episodes, outcome = step(episodes, np.asarray(action, np.int32)[None], keys)
        outcomes.append(jax.tree.map(lambda x: x[0], jax.device_get(outcome)))
        if outcomes[-1].ended:
            break
    return start, outcomes


class Doubled(purerl.GymnaxWrapper):
    """As many users' wrappers do, it leaves `info["final_observation"]` as it was."""

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return 2 * obs, state

    def step(self, key, state, action, params=None):
        obs, *rest = self._env.step(key, state, action, params)
        return 2 * obs, *rest


class Generous(cartpole.CartPole):
    def step(self, key, state, action, params=None):
        obs, state, reward, *rest = super().step(key, state, action, params)
        return obs, state, reward + 1, *rest


@pytest.mark.parametrize(
    ("make", "limit", "scale", "ends"),
    [
        (lambda env: Doubled(purerl.LogWrapper(env)), 4, 2, (False, True)),
        (lambda env: env, "at the fall", 1, (True, False)),
        (lambda env: Generous(), 4, 1, (False, True)),
        pytest.param(lambda env: env, 500, 1, (True, False), marks=pytest.mark.long),
        pytest.param(compat.LegacyStepAPIWrapper, 4, 1, (False, True), marks=pytest.mark.long),
        pytest.param(compat.LegacyStepAPIWrapper, "at the fall", 1, (True, False), marks=pytest.mark.long),
    ],
    ids=["wrapped", "both", "own step", "fall", "five values", "five values and both"],
)
def test_gymnax_ends_with_the_true_final_observation(make, limit, scale, ends):
    bare, params = gymnax.make("CartPole-v1")
    state, expected = load((bare, params)).env.reset(jax.random.split(KEY, 1)[0])[0].own, []
    while not (expected and expected[-1][1]):
        _, state, _, fell, _, info = bare.step(KEY, state, 1, params)
        expected.append((info["final_observation"], fell))
    limit, env = len(expected) if limit == "at the fall" else limit, make(bare)
    loaded = load((env, params.replace(max_steps_in_episode=limit)))
    _, outcomes = first_episode(loaded.env, [1] * 50)
    assert loaded.settings["episode_length"] == limit
    np.testing.assert_allclose([x.obs for x in outcomes], [scale * x for x, _ in expected[:limit]], atol=1e-5)
    assert (outcomes[-1].terminated, outcomes[-1].truncated) == ends
    assert outcomes[0].reward == 1 + isinstance(env, Generous)
    assert "_env" not in vars(bare) and type(bare) is cartpole.CartPole


def test_a_horizon_that_the_agent_sees_is_a_real_end_and_each_step_has_a_new_key():
    loaded = load("GaussianBandit-misc", "gymnax", max_steps_in_episode=6)
    _, outcomes = first_episode(loaded.env, [1] * 9)
    assert len({float(x.reward) for x in outcomes}) == 6 and outcomes[-1].terminated


def test_env_config_reaches_the_constructor_and_the_parameters():
    loaded = load("Catch-bsuite", "gymnax", rows=7, max_steps_in_episode=2500)
    assert loaded.env.spec.observation_shape == (7, 5) and loaded.settings["episode_length"] == 2500
    assert loaded.config == {"rows": 7, "columns": 5, "max_steps_in_episode": 2500}
    (note,) = registry.find("gymnax")().load("CartPole-v1", Request(episode_length=600)).notes
    assert "after 500 steps" in note


def test_an_integer_that_a_wrapper_has_scaled_is_not_one_hot():
    class Scaled(Doubled):
        def reset(self, key, params=None):
            obs, state = self._env.reset(key, params)
            return (obs + 0.5) / 16, state

        def step(self, key, state, action, params=None):
            obs, *rest = self._env.step(key, state, action, params)
            return (obs + 0.5) / 16, *rest

    lake = gymnax.make("FrozenLake-misc")[0]
    assert load(lake).env.reset(KEY)[1].obs.tolist() == [1] + [0] * 15
    assert load(Scaled(lake)).env.reset(KEY)[1].obs.tolist() == 0.5 / 16


def test_a_step_that_was_bound_with_its_reset_is_refused():
    env, snake = Doubled(cartpole.CartPole()), wrappers.Wrapper(wrappers.AutoResetWrapper(Snake()))
    for wrapper in (env, snake):
        wrapper.fast = jax.jit(wrapper._env.step)
        with pytest.raises(ValueError, match="fast holds a step that resets by itself"):
            load(wrapper)
    hidden = Doubled(cartpole.CartPole())
    hidden.step = lambda *arguments: cartpole.CartPole().step(*arguments)
    with pytest.raises(ValueError, match="does not step its `_env`"):
        load(hidden)


@pytest.mark.long
def test_a_policy_takes_a_first_observation_in_numpy_and_gives_an_action_of_the_librarys_shape():
    tsp = jumanji.make("TSP-v1")
    first = jax.device_get(tsp.reset(jax.random.PRNGKey(0))[1].observation)
    assert np.isfinite(load(tsp).env.spec.packed(first)).all()
    rescue = wrappers.MultiToSingleWrapper(jumanji.make("SearchAndRescue-v0"))
    assert load(rescue).env.spec.actions.idle().shape == rescue.action_spec.shape


class Interrupted(Snake):
    def step(self, state, action):
        state, step = super().step(state, action)
        return state, step.replace(discount=jnp.ones(()))


@pytest.mark.parametrize(
    ("make", "terminates"),
    [
        (lambda: wrappers.AutoResetWrapper(Snake(time_limit=2)), True),
        pytest.param(lambda: Interrupted(time_limit=2), False, marks=pytest.mark.long),
    ],
)
def test_jumanjis_discount_tells_how_an_episode_ended(make, terminates):
    env = make()
    adapted = load(env).env
    state, _ = adapted.reset(jax.random.split(KEY, 1)[0])
    action = 0 if state.own.head_position.row > 1 else 2
    state, outcomes = first_episode(adapted, [action] * 5)
    assert len(outcomes) == 2
    for outcome in outcomes:
        state, step = jax.jit(env.unwrapped.step)(state, action)
        grid, count, mask = step.observation
        np.testing.assert_array_equal(outcome.obs, np.concatenate([grid.ravel(), [count], mask]))
    assert (outcome.terminated, outcome.truncated) == (terminates, not terminates)


@pytest.mark.long
@pytest.mark.parametrize(
    ("library", "name", "config", "steps"),
    [("jumanji", "PacMan-v1", {"time_limit": 3}, 3), ("pgx", "minatar-freeway", {}, 2501)],
)
def test_a_clock_that_the_agent_cannot_see_truncates(library, name, config, steps):
    _, outcomes = first_episode(load(name, library, **config).env, [0] * 3000)
    assert len(outcomes) == steps and outcomes[-1].truncated


def test_pgx_steps_as_its_own_step_does():
    loaded = load("minatar-breakout", "pgx", sticky_action_prob=0.0)
    state, outcomes = first_episode(loaded.env, [1] * 100)
    step = jax.jit(type(pgx.make("minatar-breakout"))(sticky_action_prob=0.0).step)
    for outcome in outcomes:
        assert not state.terminated
        state = step(state, 1, KEY)
        np.testing.assert_array_equal(outcome.obs, np.append(state.observation, state.legal_action_mask))
        assert outcome.reward == state.rewards[0]
    assert state.terminated and outcome.terminated and loaded.settings["episode_length"] == adapter.NO_LIMIT


class Forgetful(purerl.GymnaxWrapper):
    def step(self, key, state, action, params=None):
        obs, state, reward, terminated, truncated, _ = self._env.step(key, state, action, params)
        return obs, state, reward, terminated | truncated, {}


@pytest.mark.parametrize(
    ("env", "library", "config", "message"),
    [
        ("Cartpole-v0", "gymnax", {}, "Did you mean 'CartPole-v1'"),
        ("snake", "jumanji", {}, "Did you mean 'Snake-v1'"),
        ("minatar_breakout", "pgx", {}, "Did you mean 'minatar-breakout'"),
        ("CartPole-v1", "gymnax", {"gravty": 1}, "Did you mean 'gravity'"),
        ("CartPole-v1", "gymnax", {"gravity": "moon"}, "must be a number"),
        ("Snake-v1", "jumanji", {"rows": 5}, "Did you mean 'num_rows'"),
        ("chess", "pgx", {}, "two players or more.*supported: 2048, minatar-asterix"),
        ("Connector-v3", "jumanji", {}, "each of several agents.*MultiToSingleWrapper.*Snake-v1"),
        (lambda: pgx.make("tic_tac_toe"), None, {}, "two players or more"),
        (lambda: jumanji.make("LevelBasedForaging-v0"), None, {}, "each of several agents"),
        (lambda: wrappers.VmapAutoResetWrapper(Snake()), None, {}, "steps a batch"),
        (lambda: Forgetful(cartpole.CartPole()), None, {}, "Forgetful.step gives 5 values"),
        ((1, 2), None, {}, "not a gymnax Environment"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_its_cause(env, library, config, message):
    with pytest.raises(ValueError, match=message):
        load(env() if callable(env) else env, library, **config)


@pytest.mark.parametrize("library", ["gymnax", "jumanji", "pgx"])
def test_a_missing_extra_is_named(library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ValueError, match=rf"pip install '.\[{library}\]'"):
        load("Anything-v0", library)


class SameKeyTwice(cartpole.CartPole):
    def step_env(self, key, state, action, params):
        state = state.replace(x=state.x + 0.01 * jax.random.normal(key))
        state = state.replace(theta=state.theta + 0.01 * jax.random.uniform(key))
        return super().step_env(key, state, action, params)


class Counting(cartpole.CartPole):
    calls = 0

    def step_env(self, key, state, action, params):
        self.calls += 1
        return super().step_env(key, state.replace(x=state.x + 0.001 * self.calls), action, params)


class Frozen(cartpole.CartPole):
    def reset_env(self, key, params):
        _, state = super().reset_env(key, params)
        state = state.replace(x=state.x + np.random.uniform(-0.1, 0.1))
        return self.get_obs(state), state


@pytest.mark.long
@pytest.mark.parametrize("wrap", [lambda env: env, purerl.LogWrapper], ids=["bare", "wrapped"])
@pytest.mark.parametrize(
    ("kind", "finding"), [(SameKeyTwice, "key_reused"), (Counting, "impure"), (Frozen, "impure")]
)
def test_a_mistake_in_a_subclass_is_found(kind, finding, wrap):
    assert [found.kind for found in js.check_env(wrap(kind())).findings] == [finding]


@pytest.mark.parametrize(
    ("name", "config", "network"),
    [
        ("Minesweeper-v0", {}, "auto"),
        pytest.param("Tetris-v0", {"time_limit": 9}, "gru", marks=pytest.mark.long),
        pytest.param("Cleaner-v0", {"time_limit": 9}, "auto", marks=pytest.mark.long),
    ],
)
def test_a_policy_takes_and_gives_what_jumanji_does(name, config, network, tmp_path):
    js.train(name, library="jumanji", env_config=config or None, network=network, out=tmp_path, **BRIEF)
    policy, env, random = js.load_policy(tmp_path), jumanji.make(name, **config), np.random.default_rng(0)
    assert "Conv_0" in policy.params["torso"]
    obs = jax.tree.map(
        lambda x: random.integers(0, 2, (32, *x.shape)).astype(x.dtype), env.observation_spec.generate_value()
    )
    obs.action_mask[..., -1] = True
    actions = np.asarray(jax.jit(policy.act)(policy.initial_carry(), obs)[1])
    assert actions.shape == (32, *env.action_spec.shape)
    for mask, action in zip(obs.action_mask, actions, strict=True):
        assert mask[np.arange(3), action].all() if name == "Cleaner-v0" else mask[tuple(action)]

    model = onnxruntime.InferenceSession(js.export(tmp_path))
    described = {key: json.loads(x) for key, x in model.get_modelmeta().custom_metadata_map.items()}
    pieces = []
    for key in described["obs_entries"]:
        entry = getattr(obs, key)
        if key in described["one_hot"]:
            low, high = (np.max(described["one_hot"][key][end]) for end in ("low", "high"))
            entry = entry[..., None] == np.arange(low, high + 1)
        pieces.append(entry.reshape(32, -1))
    given = {"obs": np.hstack(pieces).astype("float32"), "action_mask": obs.action_mask.reshape(32, -1)}
    given |= {"carry": np.zeros((32, 64), "float32")} if network == "gru" else {}
    np.testing.assert_array_equal(model.run(["action"], given)[0], actions)


@pytest.mark.long
@pytest.mark.parametrize(
    ("library", "name"),
    [("gymnax", "Pendulum-v1"), ("gymnax", "FourRooms-misc"), ("jumanji", "Snake-v1"), ("pgx", "2048")],
)
def test_a_run_resumes_exactly_and_is_drawn(library, name, tmp_path):
    settings = BRIEF | {"library": library, "episode_length": 8, "decay_steps": 10_000}
    js.train(name, out=tmp_path / "whole", **settings)
    js.train(name, out=tmp_path / "parts", **settings | {"steps": BRIEF["steps"] // 2})
    js.resume(tmp_path / "parts", steps=BRIEF["steps"])
    assert summary(tmp_path / "parts")["status"] == "finished"
    assert (
        rows(tmp_path / "parts")[-1]["training/total_loss"]
        == rows(tmp_path / "whole")[-1]["training/total_loss"]
    )
    with Image.open(js.render(tmp_path / "whole", tmp_path / "episode.gif")) as film:
        assert min(film.size) >= 300 and len(film.convert("RGB").getcolors()) > 1


@pytest.mark.long
def test_matplotlib_is_left_as_it_was():
    program = """
import builtins, sys, types
import jax, matplotlib, matplotlib.pyplot as plt
from jaxrl_sentinel.suites.base import Request
from jaxrl_sentinel.suites.jumanji import Jumanji

builtins.__IPYTHON__ = True  # in a notebook, Jumanji would ask this shell to switch the backend
magics = []
shell = types.SimpleNamespace(run_line_magic=lambda *words: magics.append(words))
sys.modules["IPython"] = types.SimpleNamespace(get_ipython=lambda: shell)
before = dict(dict.items(matplotlib.rcParams))
env = Jumanji().load("Snake-v1", Request()).env
del sys.modules["IPython"]
assert env.frame(env.reset(jax.random.key(0))[0].own).std() > 0
assert not magics and not plt.get_fignums() and plt._backend_mod is None
assert dict(dict.items(matplotlib.rcParams)) == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


DOWNLOADED = {"MNISTBandit-bsuite", "Sokoban-v0"}
TRUE_FINDINGS = {"FlatPack-v0": {"key_reused"}, "MMST-v0": {"key_reused", "out_of_bounds"}}


@pytest.mark.long
@pytest.mark.parametrize("library", ["gymnax", "jumanji", "pgx"])
def test_every_task_can_be_trained_and_raises_no_false_alarm(library):
    for name in sorted(set(registry.find(library)().names()) - DOWNLOADED):
        found = {finding.kind for finding in js.check_env(name, library=library).findings}
        assert found == TRUE_FINDINGS.get(name, set()), name
        ppo = js.PPO(load(name, library).env)
        assert "total_loss" in jax.eval_shape(lambda key, ppo=ppo: ppo.step(ppo.init(key)), KEY)[1].metrics
