"""What a Brax or Playground environment keeps from one episode to the next, against their own wrappers."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax import envs as brax_envs
from jax import lax

from jaxrl_sentinel.envs import brax
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.envs.checked import Rules
from jaxrl_sentinel.suites.brax.adapter import Options
from tests.user_envs import Levels

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEYS = jax.random.split(jax.random.key(0), 2)
PRESERVED = "AutoResetWrapper_preserve_info"


def play(env, steps, resets="fresh", **options):
    adapted = Options(**{"wrapped": resets == "cached"} | options).adapt(env, "sys")
    envs = EnvBatch(adapted.under(Rules(resets=resets)), 10)

    def advance(episodes, _):
        episodes, outcome = envs.step(episodes, jnp.ones((2, 1)), KEYS)
        return episodes, (episodes.state, outcome)

    return jax.device_get(jax.jit(lambda: lax.scan(advance, envs.reset(KEYS), length=steps)[1])())


def test_the_named_entries_and_playgrounds_own_are_kept_and_no_others():
    info = play(Levels(), 7, keep_info=("level",))[0].info
    assert (info["level"][-1, 0], info[PRESERVED][-1, 0], info["other"][-1, 0]) == (7, 7, 1)
    with pytest.raises(ValueError, match="Did you mean 'level'"):
        play(Levels(), 1, keep_info=("levle",))


def test_with_full_resets_the_wrappers_still_count_episodes():
    info = play(Levels(), 7, wrapped=True)[0].info
    assert (info["AutoResetWrapper_done_count"][-1, 0], info["steps"][-1, 0], info["level"][-1, 0]) == (
        2,
        1,
        1,
    )


def test_with_cached_starts_the_states_are_those_of_braxs_wrappers():
    ours, outcome = play(Levels(), 8, "cached")
    wrapped = brax_envs.training.wrap(Levels(), episode_length=10)

    def advance(state, _):
        return (wrapped.step(state, jnp.ones((2, 1))),) * 2

    theirs = jax.jit(lambda: lax.scan(advance, wrapped.reset(jax.random.key_data(KEYS)), length=8)[1])()
    for name in ("level", "other", "t", "rng", "episode_done", "truncation"):
        np.testing.assert_array_equal(ours.info[name], theirs.info[name])
    np.testing.assert_allclose(ours.obs, theirs.obs, atol=1e-6)
    np.testing.assert_allclose(outcome.reward, theirs.reward, atol=1e-6)
    assert ours.info["steps"][:, 0].tolist() == [1, 2, 0, 1, 2, 0, 1, 2]
    assert ours.info["AutoResetWrapper_done_count"][-1, 0] == 2


@pytest.mark.parametrize("resets", ["fresh", "cached"])
def test_a_nan_does_not_leave_its_quarantined_episode_but_a_sound_level_does(resets):
    class Spoiled(Levels):
        def step(self, state, action):
            state = super().step(state, action)
            poison = jnp.where(state.info["level"] == 2, jnp.nan, 0)
            state.info["other"] += poison
            state.info[PRESERVED] += poison
            return state.replace(reward=state.reward + 0 * (state.info["other"] + state.info[PRESERVED]))

    state, outcome = play(Spoiled(), 6, resets, keep_info=("level",))
    assert outcome.broken[:, 0].tolist() == [False, True, False, False, False, False]
    assert (state.info["level"][-1, 0], state.info[PRESERVED][-1, 0]) == (6, 4)


def test_a_fall_of_braxs_pendulum_is_no_time_out_although_it_says_so():
    env = brax.load("inverted_pendulum", "spring")
    assert not env.timed_out(types.SimpleNamespace(info={"time_out": 1.0}))


@pytest.mark.parametrize("bootstrap", [None, True, False])
def test_an_end_with_time_out_is_a_truncation(bootstrap):
    class Timed(Levels):
        def reset(self, rng):
            state = super().reset(rng)
            return state.replace(info=state.info | {"time_out": jnp.zeros(())})

        def step(self, state, action):
            state = super().step(state, action)
            return state.replace(info=state.info | {"time_out": state.done})

    last = jax.tree.map(lambda x: x[-1, 0], play(Timed(), 3, bootstrap_on_timeout=bootstrap)[1])
    assert (last.truncated, last.terminated, last.finished) == (
        bootstrap is not False,
        bootstrap is False,
        True,
    )
