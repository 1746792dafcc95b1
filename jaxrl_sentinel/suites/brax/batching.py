"""Which models are batched in lanes by default. `test_lane_models.py` checks each against vmap."""

from pathlib import PurePath
from typing import Any

import jax

_MANY_ITERATIONS, _FEW_FREEDOMS = 50, 6
MJX_MODELS = {
    "cartpole.xml": "CartpoleBalance",
    "cheetah.xml": "CheetahRun",
    "go1/xmls/scene_mjx_feetonly_flat_terrain.xml": "Go1JoystickFlatTerrain",
}
"""The files of Playground's models, each with a task that uses it."""


def gains_from_lanes(env: Any) -> bool:
    """Short vectors do, and so does a small solver with iterations to spare."""
    if jax.default_backend() != "cpu":
        return False
    if not hasattr(env, "sys"):
        path = PurePath(getattr(env, "xml_path", None) or "")
        listed = "mujoco_playground" in path.parts and any(map(path.match, MJX_MODELS))
        return listed and env.mjx_model.impl.value == "jax"
    if env.backend == "generalized":
        return bool(env.sys.solver_iterations >= _MANY_ITERATIONS and env.sys.qd_size() <= _FEW_FREEDOMS)
    return env.backend in ("positional", "spring")
