"""The state that a user is handed is true, down to the fields of MJX's `Data` that training never reads."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from brax import envs
from mujoco import mjx

import jaxrl_sentinel as js
from jaxrl_sentinel.training.storage import store
from tests.runs import TINY
from tests.toys import STEPS

pytestmark = pytest.mark.usefixtures("quick_compiles")

XML = '<mujoco><worldbody><body><joint type="slide"/><geom size="1"/></body></worldbody></mujoco>'


class Slider(envs.Env):
    """It keeps its state in MJX's `Data`, but its physics is its own, and compiles at once."""

    observation_size, action_size, backend = 1, 1, "none"

    def __init__(self):
        self._data = mjx.make_data(mujoco.MjModel.from_xml_string(XML), impl="jax")

    def reset(self, rng):
        data = self._data.replace(qpos=jax.random.uniform(rng, (1,)))
        return envs.State(data, data.qpos, jnp.zeros(()), jnp.zeros(()), {}, {"count": 0})

    def step(self, state, action):
        old = state.pipeline_state
        # qacc reaches the observation only two steps later. Nothing reads qfrc_bias, time or the count.
        data = old.replace(qpos=old.qpos + old.qvel, qvel=old.qacc, qacc=0.1 * action)
        data = data.replace(qfrc_bias=data.qpos + 9, time=old.time + 1)
        info = {"count": state.info["count"] + 1}
        return state.replace(pipeline_state=data, obs=data.qpos, reward=-(data.qpos[0] ** 2), info=info)


def test_a_field_that_nothing_reads_is_up_to_date_in_the_result_and_the_checkpoint(tmp_path):
    episodes = js.train(Slider(), out=tmp_path, **TINY | {"steps": 3 * STEPS}).state.local.episodes
    data, has_stepped = episodes.state.pipeline_state, episodes.length[:, None] > 0
    assert has_stepped.any()
    np.testing.assert_array_equal(data.qfrc_bias, np.where(has_stepped, data.qpos + 9, 0))
    stored = store.load(tmp_path / "checkpoints" / str(3 * STEPS))
    np.testing.assert_array_equal(stored[".local.episodes.state.pipeline_state.qfrc_bias"], data.qfrc_bias)
