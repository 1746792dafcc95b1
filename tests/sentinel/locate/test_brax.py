"""Faults in real simulators, on the smallest models that have them."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from brax.generalized import pipeline
from brax.io import mjcf
from mujoco import mjx

from jaxrl_sentinel import locate
from jaxrl_sentinel.suites.brax import setup

BALL = """
<mujoco>
  <option timestep="0.01" iterations="1" ls_iterations="1"/>
  <worldbody>
    <body pos="0 0 1"><freejoint/><geom size="0.1" contype="0" conaffinity="0"/></body>
  </worldbody>
</mujoco>
"""


@pytest.mark.skipif(not setup.has_own_physics(), reason="Brax's own physics needs MuJoCo 3")
def test_the_zero_spin_fault_in_the_generalized_integrator():
    system = mjcf.loads(BALL)

    def pose(velocity):
        state = pipeline.init(system, system.init_q, velocity)
        return pipeline.step(system, state, jnp.zeros(0)).q.sum()

    gradient = jax.jit(jax.vmap(jax.grad(pose)))
    velocities = jnp.ones((3, 6)).at[1, 3:].set(0.0)
    np.testing.assert_array_equal(np.isfinite(gradient(velocities)).all(1), [True, False, True])

    diagnosis = locate(gradient, velocities)
    origin = diagnosis.origin
    assert origin.frames[0].file.endswith("generalized/integrator.py")
    assert "linalg.norm(ang)" in origin.frames[0].code
    assert (origin.phase, origin.index[0], diagnosis.cause) == ("backward", 1, "norm_at_zero")
    assert origin.frames[-1].code.startswith("return pipeline.step(")


def test_a_gradient_through_an_mjx_step():
    """MJX masks non-finite values of its own on the way. None of them may be blamed."""
    model = mjx.put_model(mujoco.MjModel.from_xml_string(BALL))
    start = mjx.make_data(model)

    def drift(velocity):
        data = mjx.step(model, start.replace(qvel=velocity))
        return data.qpos.sum() + jnp.linalg.norm(data.qpos[:2])  # origin

    gradient = jax.jit(jax.grad(drift))
    sideways, straight_down = jnp.zeros(6).at[0].set(1.0), jnp.zeros(6)
    assert np.isfinite(gradient(sideways)).all()
    assert locate(gradient, sideways).verdict == "clean"

    assert np.isnan(gradient(straight_down)).any()
    origin = locate(gradient, straight_down).origin
    assert origin.frames[0].code.endswith("# origin")
    assert origin.phase == "backward"
