"""A training step leaves out the derived fields that nothing reads, and changes nothing else."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from brax import envs
from brax.mjx.base import State as MjxState
from mujoco import mjx

import jaxrl_sentinel as js
from jaxrl_sentinel.envs import brax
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


def test_only_the_unread_fields_of_mjxs_data_stay_as_they_began(tmp_path):
    lean, whole = (
        js.train(Slider(), out=tmp_path / str(on), debug_nans=on, **TINY | {"steps": 3 * STEPS}).state
        for on in (False, True)
    )
    pairs = zip(jax.tree.leaves_with_path(lean), jax.tree.leaves(whole), strict=True)
    changed = [jax.tree_util.keystr(path) for (path, x), y in pairs if not (x == y).all()]
    assert changed == [".local.episodes.state.pipeline_state.qfrc_bias"]
    simulator = lean.local.episodes.state
    assert not simulator.pipeline_state.qfrc_bias.any()
    np.testing.assert_array_equal(simulator.pipeline_state.time, lean.local.episodes.length)


def test_what_mjx_cannot_compute_again_is_never_left_out():
    data = Slider()._data
    state = MjxState(q=data.qpos, qd=data.qvel, x=data.xpos, xd=data.cvel, contact=None, **vars(data))
    flags = brax.Options().adapt(Slider(), "sys").derived(state)
    assert flags.xpos and flags.qfrc_bias and all(jax.tree.leaves(flags._impl))
    assert not any(
        [flags.q, flags.qd, flags.x, flags.xd, flags.userdata, flags.mocap_pos, flags.xfrc_applied]
    )
