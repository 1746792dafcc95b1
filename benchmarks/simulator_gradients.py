"""Runs `check_gradient` on one step of each of Brax's backends and of MJX, for a body in four states.

python benchmarks/simulator_gradients.py
python benchmarks/simulator_gradients.py --backends spring mjx
"""

import importlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import mujoco
import numpy as np
import tyro
from brax.io import mjcf
from mujoco import mjx

import jaxrl_sentinel as js

BALL = """
<mujoco>
  <option timestep="0.01" iterations="{}"/>
  <worldbody>
    <geom type="plane" size="5 5 1"/>
    <body><freejoint/><geom size="0.1"/></body>
  </worldbody>
</mujoco>
"""
_MOVING = [0.3, -0.2, -0.5, 0.7, -0.4, 0.6]
STATES = {
    "moving in the air": (1.0, _MOVING),
    "at rest in the air": (1.0, [0] * 6),
    "sliding on the ground": (0.098, _MOVING),
    "at rest on the ground": (0.098, [0] * 6),
}


def stepping(backend: str) -> Callable[[Any, Any], Any]:
    """From the ball's height and velocity to its next positions and velocities."""

    def place(height: Any) -> Any:
        return jnp.array([0, 0, height, 1, 0, 0, 0])

    if backend == "mjx":  # with more iterations, its solver is a while loop, which has no reverse mode
        model = mjx.put_model(mujoco.MjModel.from_xml_string(BALL.format(1)))
        data = mjx.make_data(model)

        def step(height: Any, velocity: Any) -> Any:
            after = mjx.step(model, data.replace(qpos=place(height), qvel=velocity))
            return {"q": after.qpos, "qd": after.qvel}

        return step
    pipeline, system = importlib.import_module(f"brax.{backend}.pipeline"), mjcf.loads(BALL.format(100))

    def brax_step(height: Any, velocity: Any) -> Any:
        after = pipeline.step(system, pipeline.init(system, place(height), velocity), jnp.zeros(0))
        return {"q": after.q, "qd": after.qd}

    return brax_step


def main(backends: tuple[str, ...] = ("spring", "positional", "generalized", "mjx")) -> None:
    for backend in backends:
        step = stepping(backend)
        for name, (height, velocity) in STATES.items():
            print(
                f"{backend}, {name}:",
                js.check_gradient(step, np.float32(height), np.float32(velocity)),
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
