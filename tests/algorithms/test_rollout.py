import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.algorithms.rollout import collect
from jaxrl_sentinel.algorithms.state import Local
from jaxrl_sentinel.envs.base import Spec, TimeStep
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.training.devices import BATCH, REPLICATED, SPLIT
from tests.toys import on_devices


class Doubling:
    """Multiplies its state by a factor that a reset puts back to 2."""

    spec = Spec((1,), 1)

    def reset(self, key):
        return (jnp.ones(1), jnp.float32(2)), TimeStep(jnp.ones(1), jnp.float32(0), jnp.bool(False), {})

    def step(self, state, action):
        x = state[0] * state[1]
        return (x, state[1]), TimeStep(x, jnp.float32(1), jnp.bool(False), {})


class Still(Policy):
    def act(self, carry, obs, key=None):
        return carry, 0 * obs


def test_an_episode_that_blows_up_is_left_out_from_its_start():
    envs, keys = EnvBatch(Doubling(), episode_length=4), jax.random.split(jax.random.key(0), 2)
    episodes = envs.reset(keys)._replace(state=(jnp.ones((2, 1)), jnp.float32([2, 1e15])))

    def rollout(episodes, keys):
        _, result = collect(envs, Still(), Local(episodes, keys), 7)
        return result.batch, result.tally

    batch, tally = on_devices(rollout, 2, (SPLIT, SPLIT), (BATCH, REPLICATED))(episodes, keys)
    assert batch.valid.T.tolist() == [[True] * 7, [False] * 3 + [True] * 4]
    assert batch.obs[..., 0].T.tolist() == [[1, 2, 4, 8, 1, 2, 4], [0, 0, 0, 1, 2, 4, 8]]
    assert batch.next_obs[:, 0, 0].tolist() == [2, 4, 8, 16, 2, 4, 8]
    assert all(np.isfinite(leaf).all() for leaf in batch)
    assert tally[:5] == (3, 1, 2, 8, 8)
