"""The tools on a step of each of Brax's backends and of MJX, away from contact."""

import importlib

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from brax.io import mjcf
from mujoco import mjx

import jaxrl_sentinel as js

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.slow]
MODEL = """
<mujoco>
  <option timestep="0.01"/>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <body pos="0 0 1"><freejoint/><geom type="box" size="0.1 0.2 0.3"/>{}</body>
  </worldbody>
</mujoco>
"""
ARM = '<body pos="0.3 0 0"><joint axis="0 1 0"/><geom pos="0.2 0 0" size="0.05"/></body>'
MOVING = np.float32([0.3, -0.2, 0.5, 0.7, -0.4, 0.6, 0.8])


def stepping(backend, xml):
    """The positions after one step, from the velocities before it."""
    if backend == "mjx":
        model = mjx.put_model(mujoco.MjModel.from_xml_string(xml))
        data = mjx.make_data(model)
        return lambda velocity: mjx.step(model, data.replace(qvel=velocity)).qpos
    pipeline, system = importlib.import_module(f"brax.{backend}.pipeline"), mjcf.loads(xml)
    bent = system.init_q.at[7:].set(0.4)
    return lambda velocity: pipeline.step(system, pipeline.init(system, bent, velocity), jnp.zeros(0)).q


def test_the_guard_in_mjx_for_a_body_at_rest():
    report = js.check_gradient(stepping("mjx", MODEL.format("")), jnp.zeros(6))
    line = report.origin.frames[0]
    assert (report.verdict, line.function) == ("wrong", "norm") and line.file.endswith("mjx/_src/math.py")
    assert "is_zero" in line.code and "Taylor" in report.remedy
    assert (report.derivative, report.right) == pytest.approx((0, 0.01 / 2), abs=1e-6)


@pytest.mark.parametrize(
    "backend",
    ["spring", *(pytest.param(x, marks=pytest.mark.long) for x in ("positional", "generalized", "mjx"))],
)
@pytest.mark.long
def test_a_moving_arm_raises_no_false_alarm(backend):
    step = jax.jit(stepping(backend, MODEL.format(ARM)))
    assert (report := js.check_gradient(step, MOVING)).verdict == "agrees" and not report.unchecked, report
    assert (report := js.compare(step, MOVING)).verdict == "agrees", report

    def update(offset, velocity):
        return offset - jax.lax.pmean(step(velocity), "i")

    mapped, velocities = jax.pmap(update, "i"), np.stack([MOVING, -MOVING])
    assert js.locate_divergence(mapped, np.zeros((2, 8), np.float32), velocities).verdict == "clean"
