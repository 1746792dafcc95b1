"""What an algorithm is given of an episode that blew up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms import quarantine, rollout
from jaxrl_sentinel.algorithms.rollout import Experience, collect
from jaxrl_sentinel.algorithms.state import Local, Tally
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.envs.host.trajectories import Trajectories
from jaxrl_sentinel.training.devices import BATCH, REPLICATED, SPLIT
from tests.toys import assert_close, on_devices

pytestmark = pytest.mark.usefixtures("quick_compiles")

T, B, HORIZON = 12, 8, 20


def _on_device(batch, broken, rate):
    tally = Tally(0, jax.lax.psum(broken.sum(), js.AXIS), 0, 0, 0)
    return quarantine.apply(Experience(batch, broken, tally, None), HORIZON, rate)


on_device = on_devices(_on_device, 2, (BATCH, BATCH, REPLICATED), BATCH)
on_host = on_devices(
    lambda given: quarantine.apply(rollout.from_host(given), HORIZON, 0.0), 2, (BATCH,), BATCH
)


def healthy(seed=0, shift=1.0):
    """Observations before each step and after the last, and rewards."""
    rng = np.random.default_rng(seed)
    return np.float32(rng.normal(size=(T + 1, B, 2))), np.float32(shift + rng.uniform(-1, 1, (T, B)))


def quarantined(obs, reward, rate=0.0, **changes):
    broken, never = ~(np.isfinite(obs[1:]).all(-1) & np.isfinite(reward)), np.zeros((T, B), bool)
    before = obs[:-1].copy()
    before[1:][broken[:-1]] = 0.5  # a reset
    given = js.Batch(before, np.ones((T, B, 1)), np.ones((T, B)), reward, obs[1:], never, never, ~never)
    given = given._replace(**changes)
    return given, jax.device_get(on_device(given, broken, np.float32(rate)))


@pytest.mark.parametrize("seed", range(12))
def test_the_last_sound_step_is_charged_and_the_wild_ones_are_left_out(seed):
    rng = np.random.default_rng(seed)
    obs, reward = healthy(seed, shift=rng.choice([-50, -1, 0, 1, 50]))
    env, wild = rng.integers(B), rng.integers(5)
    cause = rng.integers(T - wild)
    for i in range(wild):
        obs[cause + 1 + i, env, 0] = reward[cause + i, env] = rng.choice([-1, 1]) * 10.0 ** (4 + 7 * i)
    obs[cause + 1 + wild, env, 1] = rng.choice([np.nan, np.inf])
    given, batch = quarantined(obs, reward)

    valid, sound = np.ones((2, T, B), bool)
    valid[cause + 1 : cause + 1 + wild, env] = sound[cause : cause + 1 + wild, env] = False
    np.testing.assert_array_equal(batch.valid, valid)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(batch))
    assert_close(*(jax.tree.map(lambda x: x[sound], each) for each in (batch, given)))
    assert batch.truncated[cause, env] and not batch.terminated.any()
    np.testing.assert_array_equal(batch.next_obs[cause, env], given.obs[cause, env])
    cost = HORIZON * np.abs(reward[sound]).mean() + max(-reward[sound].min(), 0)
    assert batch.reward[cause, env] == pytest.approx(-cost, rel=1e-5)


def test_a_blow_up_costs_something_where_no_step_does():
    obs, reward = healthy()
    obs[4, 0] = np.nan
    assert quarantined(obs, 0 * reward)[1].reward.sum(0).tolist() == [-1] + [0] * (B - 1)


def test_an_earlier_prize_and_force_of_a_broken_episode_stay():
    obs, reward = healthy()
    obs[2, 0], reward[1, 0], obs[7, 0] = 3000, 1e4, np.nan
    _, batch = quarantined(obs, reward)
    assert batch.valid.all() and (batch.reward[1, 0], batch.obs[2, 0, 0]) == (1e4, 3000)


@pytest.mark.parametrize("end", [T, 6], ids=["the rollout's end", "a time limit"])
def test_a_runaway_that_is_cut_off_before_its_nan_is_charged_only_where_episodes_do_blow_up(end):
    obs, reward = healthy()
    obs[end - 2 : end + 1, 3, 0] = reward[end - 3 : end, 3] = 1e4, 1e8, 1e12
    truncated = np.zeros((T, B), bool)
    truncated[end - 1, 3] = end < T
    assert_close(*quarantined(obs, reward, truncated=truncated))
    _, batch = quarantined(obs, reward, rate=0.1, truncated=truncated)
    assert np.argwhere(~batch.valid).tolist() == [[end - 2, 3], [end - 1, 3]]
    assert batch.reward[end - 3, 3] < -HORIZON / 2 and batch.reward.max() <= 2


def test_an_action_that_was_not_finite_is_not_learned_from():
    (obs, reward), sample = healthy(), np.ones((T, B, 1))
    obs[4, 0], sample[3, 0] = np.nan, np.nan
    _, batch = quarantined(obs, reward, sample=sample)
    assert np.argwhere(~batch.valid).tolist() == [[3, 0]] and np.isfinite(batch.sample).all()


@pytest.mark.parametrize("cause", [2, T - 2])
def test_on_the_host_too(cause):
    given = Trajectories.blank(js.Spec((2,), 1), T, B)
    given.obs[:], given.reward[:], given.usable[:] = *healthy(), True
    given.obs[cause + 1, 5], given.obs[cause + 2, 5], given.obs_nonfinite[cause + 1, 5] = 1e20, 0, np.nan
    given.usable[cause + 2 : cause + 3, 5] = False  # the step that fetches the next episode's observation
    batch = jax.device_get(on_host(given))
    assert np.flatnonzero(~batch.valid[:, 5]).tolist() == list(range(T)[cause + 1 : cause + 3])
    assert batch.truncated[cause, 5] and batch.reward[cause, 5] < -HORIZON / 2
    np.testing.assert_array_equal(batch.next_obs[cause, 5], given.obs[cause, 5])
    np.testing.assert_array_equal(batch.obs[: cause + 1], given.obs[: cause + 1])
    assert np.abs(batch.obs).max() < 10


class Doubling:
    """Multiplies its state by a factor that a reset puts back to 2."""

    spec = js.Spec((1,), 1)

    def reset(self, key):
        return (jnp.ones(1), jnp.float32(2)), js.TimeStep(jnp.ones(1))

    def step(self, state, action):
        x = state[0] * state[1]
        return (x, state[1]), js.TimeStep(x, 1.0)


class Still(js.Policy):
    def act(self, carry, obs, key=None):
        return carry, 0 * obs


def test_a_rollout_resets_a_broken_episode_and_counts_what_it_earned():
    envs, keys = EnvBatch(Doubling(), episode_length=4), jax.random.split(jax.random.key(0), 2)
    episodes = envs.reset(keys)._replace(state=(jnp.ones((2, 1)), jnp.float32([2, 1e15])))

    def rollout(episodes, keys):
        _, result = collect(envs, Still(), Local(episodes, keys), 7)
        return quarantine.apply(result, HORIZON, 0.0), result.tally

    batch, tally = on_devices(rollout, 2, (SPLIT, SPLIT), (BATCH, REPLICATED))(episodes, keys)
    assert batch.valid.T.tolist() == [[True] * 7, [True, False, False] + [True] * 4]
    assert batch.obs[..., 0].T.tolist() == [[1, 2, 4, 8, 1, 2, 4], [1, 0, 0, 1, 2, 4, 8]]
    assert batch.next_obs[:, 0, 0].tolist() == [2, 4, 8, 16, 2, 4, 8]
    assert tally[:5] == (3, 1, 3, 11, 11)
