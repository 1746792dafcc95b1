import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax import envs as brax_envs

from jaxrl_sentinel.envs import brax
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites.brax.suite import BUNDLED
from tests import user_envs

FILE = user_envs.__file__


def test_the_list_of_bundled_environments_is_braxs():
    assert set(BUNDLED) == set(brax_envs._envs)


def test_the_adapter_steps_as_brax_does():
    env, key, action = brax.load("inverted_pendulum", "spring"), jax.random.key(3), jnp.array([0.4])
    _, step = env.step(env.reset(key)[0], action)
    plain = brax_envs.get_environment("inverted_pendulum", backend="spring")
    expected = jax.jit(lambda key: plain.step(plain.reset(key), action))(jax.random.PRNGKey(3))
    np.testing.assert_allclose(step.obs, expected.obs, atol=1e-4)
    assert (step.reward, step.terminated, env.spec[:3]) == (1, False, ((4,), 1, False))


@pytest.mark.parametrize(
    "source",
    [f"{FILE}:Reach", f"{FILE}:make_reach", "tests.user_envs:Reach", user_envs.Reach, user_envs.Reach()],
    ids=["file", "factory", "module", "class", "instance"],
)
def test_ways_to_name_an_environment(source):
    env = brax.load(source)
    state, _ = env.reset(jax.random.key(0))
    after, step = env.step(state, jnp.ones(1))
    assert (state.info["t"], after.info["t"]) == (0, 1)
    assert step.reward == -step.metrics["distance"] == pytest.approx(-abs(state.obs[0] + 0.3))


def test_a_file_can_import_its_neighbours_and_shadows_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbour_of_random.py").write_text(Path(FILE).read_text())
    (tmp_path / "random.py").write_text("from neighbour_of_random import Buttons")
    assert brax.load(f"{tmp_path / 'random.py'}:Buttons").spec[:3] == ((1,), 3, True)
    assert hasattr(sys.modules["random"], "shuffle")


def test_a_nan_done_is_not_an_ordinary_ending():
    class NaNDone(user_envs.Reach):
        def step(self, state, action):
            return state.replace(done=jnp.nan)

    env = brax.load(NaNDone)
    assert np.isnan(env.step(env.reset(jax.random.key(0))[0], jnp.ones(1))[1].reward)


@pytest.mark.parametrize(
    ("source", "backend", "message"),
    [
        ("humanoidstandp", None, "Did you mean 'humanoidstandup'"),
        ("ant", "sprung", "Did you mean 'spring'"),
        ("swimmer", "spring", "only on the generalized backend"),
        (FILE, None, "Name the class or factory too"),
        ("absent.py:Env", None, "no file absent.py"),
        ("absent.module:Env", None, "No module named 'absent'"),
        (f"{FILE}:Raech", None, "Did you mean 'Reach'"),
        (f"{FILE}:jnp", None, "not a brax.envs.Env"),
        (f"{FILE}:Reach", "spring", "takes no `backend` argument"),
        (
            f"{FILE}:Raises",
            None,
            r"(?s)Raises.step failed: AttributeError.*user_envs.py:\d+: return self.missing",
        ),
        (f"{FILE}:GrowsInfo", None, r"differ in state.info\['late'\]"),
        (f"{FILE}:NestedObs", None, "a flat dictionary of arrays"),
        (user_envs.Reach(), "spring", "backend cannot be changed"),
        (lambda: brax_envs.create("fast"), None, "Use brax.envs.get_environment"),
    ],
)
def test_bad_environments_name_the_cause(source, backend, message):
    with pytest.raises(UsageError, match=message):
        brax.load(source, backend)


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "brax.envs", None)
    with pytest.raises(UsageError, match=r"pip install '.\[brax\]'"):
        brax.load("ant")


def test_an_integer_from_reset_is_widened_to_hold_what_step_puts_there():
    class Momentum(user_envs.Reach):
        def reset(self, rng):
            return super().reset(rng).replace(info={"speed": 0, "last_speed": 0})

        def step(self, state, action):
            return state.replace(
                info={"speed": state.info["speed"] + 0.25, "last_speed": state.info["speed"]}
            )

    env = brax.load(Momentum)
    state, _ = jax.lax.scan(env.step, env.reset(jax.random.key(0))[0], jnp.zeros((3, 1)))
    assert state.info == {"speed": 0.75, "last_speed": 0.5}


def test_loading_a_model_makes_no_noise(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    brax.load("halfcheetah", "spring")
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())


def test_swimmer_loads_although_brax_calls_clip_by_an_old_keyword():
    assert brax.load("swimmer").spec[:3] == ((8,), 2, False)
