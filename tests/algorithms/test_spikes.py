import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms import spikes
from jaxrl_sentinel.training.devices import BATCH, REPLICATED
from tests.runs import summary
from tests.toys import assert_close, on_devices

pytestmark = pytest.mark.usefixtures("quick_compiles")

SHAPE = (32, 16)
clipped = on_devices(spikes.clipped, 4, (BATCH,), (BATCH, REPLICATED))


def batch_of(obs, reward, terminated=False):
    obs, never = np.float32(obs), np.zeros(SHAPE, bool)
    reward = np.broadcast_to(np.float32(reward), SHAPE)
    return js.Batch(obs, reward, reward, reward, obs, never | terminated, never, ~never)


def rare(value, usual=0.0, count=1):
    values = np.array(np.broadcast_to(usual, SHAPE), np.float32)
    values.flat[7 : 7 + count] = value
    return values


@pytest.mark.parametrize("seed", range(20))
def test_spikes_of_any_size_and_sign_are_clipped_and_nothing_else_moves(seed):
    rng = np.random.default_rng(seed)
    scale, offset = 10.0 ** rng.uniform(-6, 6, 3), rng.choice([0, 1000], 3)
    clean = np.float32(scale * (offset + rng.normal(size=(*SHAPE, 3))))
    hit = np.zeros(clean.shape, bool)
    hit.flat[rng.choice(clean.size, 6, replace=False)] = True
    jumps = (
        np.maximum(1e3 * scale, 1e4)
        * 10.0 ** rng.uniform(0, 25, clean.shape)
        * rng.choice([-1, 1], clean.shape)
    )
    batch, signs = clipped(batch_of(spiked := np.where(hit, clean + jumps, clean), 0))
    np.testing.assert_array_equal(np.asarray(batch.obs)[~hit], clean[~hit])
    assert (np.abs(batch.obs - scale * offset) < 100 * scale).all()
    assert (np.abs(batch.obs - scale * offset) > 20 * scale)[hit].all()
    assert signs["observation_spike"].value == np.float32(spiked.flat[np.abs(hit * jumps).argmax()])
    assert not signs["reward_spike"].entries


@pytest.mark.parametrize(
    ("values", "terminated"),
    [
        (rare(1), False),
        (rare(2000), False),
        (rare(100, np.random.default_rng(0).normal(0, 1e-3, SHAPE)), False),
        (rare(1e8, 1, count=200), False),
        (np.random.default_rng(0).lognormal(20, 1, SHAPE), False),
    ],
    ids=["a contact flag", "a contact force", "a noisy sensor", "a common value", "a large scale"],
)
def test_what_is_rare_but_honest_gets_through(values, terminated):
    batch, signs = clipped(given := batch_of(values[..., None], values, terminated))
    assert_close(batch, given)
    assert not any(spike.entries for spike in signs.values())


@pytest.mark.parametrize("size", [1e4, -1e8])
@pytest.mark.parametrize("count", [1, 16, 100])
def test_so_is_one_that_lasts_or_ends_its_episode(size, count):
    values = rare(size, np.random.default_rng(0).normal(size=SHAPE), count)
    batch, signs = clipped(batch_of(values[..., None], values, terminated=values == size))
    assert max(np.abs(batch.obs).max(), np.abs(batch.reward).max()) < 100
    assert [spike.value for spike in signs.values()] == [size, size]


def test_a_sparse_reward_gets_through_unless_it_is_absurd():
    for prize, kept in ((1e5, True), (1e8, False)):
        assert (clipped(batch_of(np.zeros((*SHAPE, 1)), rare(prize)))[0].reward.max() == prize) == kept


class Spiky(js.Env):
    """Push a slider to zero. An untrained policy earns about 13 in 20 steps, and a good one 19."""

    spec = js.Spec({"contact": (1,), "x": (1,)}, 1)

    def reset(self, key):
        x = jax.random.uniform(key, (1,), minval=-1)
        return (x, key), js.TimeStep({"contact": jnp.zeros(1), "x": x})

    def step(self, state, action):
        key, luck = jax.random.split(state[1])
        x, (touch, glitch, windfall) = state[0] + 0.2 * action, jax.random.uniform(luck, (3,)) < 1 / 2000
        obs = {"contact": touch[None], "x": jnp.where(glitch, 1e8, x)}
        return (x, key), js.TimeStep(obs, jnp.where(windfall, -1e4, 1 - x[0] ** 2))


def test_a_run_learns_through_spikes_and_names_them(tmp_path):
    settings = {
        "steps": "60k",
        "devices": 1,
        "episode_length": 20,
        "run_evals": False,
        "checkpoint_every": "1M",
    }
    with pytest.warns(UserWarning, match="spiked"):
        result = js.train(Spiky(), out=tmp_path, reward_scaling=0.1, **settings)
    said = {each["topic"]: each["message"] for each in summary(tmp_path)["warnings"]}
    assert "obs['x'][0] spiked to 1e+08" in said.pop("observation_spike")
    assert "reward spiked to -1e+04" in said.pop("reward_spike") and not said
    actions = result.policy({"contact": np.zeros((2, 1)), "x": np.array([[-0.5], [0.5]])})
    assert actions[0] > 0.7 and actions[1] < -0.7
    assert (
        0 < result.state.learner.normalizer.variance[0] < 0.01
        and result.state.learner.normalizer.variance[1] < 1
    )
