"""Any MJX model takes lanes by its operations, if a short check agrees with `jax.vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrl_sentinel as js
from jaxrl_sentinel.envs import lanes
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.envs.lanes import algebra, choice, rules
from tests.runs import summary

mujoco, mjx = pytest.importorskip("mujoco"), pytest.importorskip("mujoco.mjx")
pytestmark = pytest.mark.usefixtures("quick_compiles")

LEG = """<mujoco><option timestep="0.01" iterations="2" ls_iterations="4"/>
  <custom><numeric name="max_contact_points" data="2"/></custom>
  <worldbody><geom type="plane" size="5 5 1"/>
    <body pos="0 0 0.3"><joint type="slide" axis="0 0 1"/><joint axis="0 1 0"/>
      <geom type="capsule" size="0.05" fromto="0 0 0 0.1 0 -0.1"/>
      <body pos="0.1 0 -0.1"><joint name="knee" axis="0 1 0" range="-20 20" frictionloss="0.1"/>
        <geom type="capsule" size="0.04" fromto="0 0 0 -0.1 0 -0.1"/><site name="foot"/></body></body>
  </worldbody>
  <actuator><motor joint="knee" gear="3"/></actuator>
  <sensor><framepos objtype="site" objname="foot"/><accelerometer site="foot"/></sensor></mujoco>"""
SLIDER = """<mujoco><worldbody><body><joint name="x" type="slide"/><geom size="0.1"/></body></worldbody>
  <actuator><motor joint="x"/></actuator></mujoco>"""


class Robot(js.Env):
    def __init__(self, xml=SLIDER):
        self.model = mjx.put_model(mujoco.MjModel.from_xml_string(xml), impl="jax")
        self.spec = js.Spec(observation_shape=(self.model.nv,), action_size=1)

    def reset(self, key):
        data = mjx.make_data(self.model, impl="jax")
        data = data.replace(qvel=jax.random.normal(key, (self.model.nv,)))
        return data, js.TimeStep(data.qvel)

    def step(self, data, action):
        data = lax.fori_loop(0, 3, lambda _, data: mjx.step(self.model, data.replace(ctrl=action)), data)
        return data, js.TimeStep(data.qvel, data.qpos[0])


def test_every_field_of_a_step_with_contacts_and_sensors_is_that_of_vmap():
    with jax.enable_x64(True):
        env = CheckedEnv(Robot(LEG), "float64")
        state = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 5))[0]
        ours, theirs = (jax.jit(vmap(env.step)) for vmap in (env.vmap, jax.vmap))
        touched = False
        for action in np.random.default_rng(0).uniform(-1, 1, (15, 5, 1)):
            actual, expected = ours(state, action), theirs(state, action)
            for x, y in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
                if y is not expected[0]._impl.solver_niter:  # which at convergence hangs on rounding
                    np.testing.assert_allclose(x, y, 1e-6, 1e-6, strict=True)
            state = expected[0]
            touched |= bool((state._impl.contact.dist < 0).any())
    assert env.vmap is lanes.vmap and touched and np.all(np.ptp(state.sensordata, axis=0)[[0, 2, 3, 5]] > 0)


def test_a_step_that_mostly_does_what_lanes_have_no_rule_for_keeps_vmap():
    class Sorting(Robot):
        def step(self, data, action):
            data, step = super().step(data, action)
            return data, step._replace(reward=jnp.sort(step.reward * jnp.ones(100_000))[0])

    assert CheckedEnv(Robot()).vmap is lanes.vmap and CheckedEnv(Sorting()).vmap is jax.vmap


def test_a_run_takes_lanes_only_if_they_pass_the_check(tmp_path, monkeypatch):
    brief = {"steps": 1, "devices": 1, "num_envs": 8, "batch_size": 1, "run_evals": False}
    assert choice.agrees_with_vmap(CheckedEnv(Robot()))

    def wrong(site, *operands):
        return 1.1 * algebra.triangular_solve(site, *operands)

    monkeypatch.setitem(rules._RULES, "triangular_solve", wrong)
    with pytest.warns(match="Lanes are off.*not those of jax.vmap"):
        js.train(Robot, out=tmp_path, **brief)
    assert summary(tmp_path)["lanes"] is False and "lanes = false" in (tmp_path / "config.toml").read_text()
