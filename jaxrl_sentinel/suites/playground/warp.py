"""Gives an environment on MuJoCo Warp a state that has a row for each environment.

Warp keeps the contacts of a whole batch in shared buffers, which `jax.vmap` does not batch. The trainer
selects, splits and saves states by row, so those buffers stay out of the state. Each physics step fills them
again. An environment that reads contacts before it has stepped the physics finds none.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx
from mujoco.mjx.warp.types import DATA_NON_VMAP


class PerEnvironment:
    def __init__(self, env: Any) -> None:
        self._env = env
        sizes = jax.eval_shape(env.reset, jax.ShapeDtypeStruct((2,), "uint32")).data._impl
        limits = {name: getattr(sizes, name) for name in ("naconmax", "naccdmax", "njmax")}
        self._blank = jax.device_get(mjx.make_data(env.mj_model, impl="warp", **limits)._impl)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, key: jax.Array) -> Any:
        return _without_shared(self._env.reset(key))

    def step(self, state: Any, action: jax.Array) -> Any:
        blank = jax.tree.map(lambda x: x if np.any(x) else jnp.zeros(x.shape, x.dtype), self._blank)
        data = state.data.replace(_impl=blank.replace(**state.data._impl))
        return _without_shared(self._env.step(state.replace(data=data), action))


def _without_shared(state: Any) -> Any:
    fields = {
        field.name: getattr(state.data._impl, field.name) for field in dataclasses.fields(state.data._impl)
    }
    own = {name: x for name, x in fields.items() if name not in DATA_NON_VMAP and isinstance(x, jax.Array)}
    return state.replace(data=state.data.replace(_impl=own))
