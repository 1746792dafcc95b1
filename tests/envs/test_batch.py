import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.envs.batch import EnvBatch
from tests.toys import Point

envs = EnvBatch(Point(), episode_length=3)
step = jax.jit(envs.step)


def keys(seed):
    return jax.random.split(jax.random.key(seed), 3)


def episodes_at(x, length):
    start = envs.reset(keys(0))
    return start._replace(state={"x": jnp.float32(x), "t": jnp.int32(length)}, length=jnp.int32(length))


def test_the_final_observation_survives_the_reset():
    after, outcome = step(episodes_at([0.5, 0.5, 1.4], [0, 2, 2]), jnp.ones((3, 1)), keys(1))
    np.testing.assert_allclose(outcome.obs, [[0.8, 0.1], [0.8, 0.3], [1.7, 0.3]], rtol=1e-6)
    assert outcome.truncated.tolist() == [False, True, False]
    assert outcome.terminated.tolist() == [False, False, True]
    np.testing.assert_array_equal(after.obs[0], outcome.obs[0])
    np.testing.assert_array_equal(after.obs[1:], envs.reset(keys(1)).obs[1:])
    assert after.length.tolist() == after.state["t"].tolist() == [1, 0, 0]


def test_every_episode_starts_somewhere_new():
    episodes, starts = envs.reset(keys(0)), []
    for t in range(12):
        if t % 3 == 0:
            starts += episodes.obs[:, 0].tolist()
        episodes, _ = step(episodes, jnp.zeros((3, 1)), keys(t + 1))
    assert len(set(starts)) == 12


def test_a_broken_environment_is_cleared_and_its_neighbours_go_on():
    after, outcome = step(episodes_at([0.5, np.nan, 0.5], [1, 1, 1]), jnp.zeros((3, 1)), keys(1))
    assert outcome.broken.tolist() == [False, True, False]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(after))
    assert (after.length.tolist(), after.total_reward.tolist()) == ([2, 0, 2], [0.5, 0, 0.5])
