"""Gives an environment on MuJoCo Warp a state that has a row for each environment.

Warp keeps the contacts of a whole batch in shared buffers, which `jax.vmap` does not batch. The trainer
selects, splits and saves states by row, so those buffers stay out of the state. Each physics step fills them
again. An environment that reads contacts before it has stepped the physics finds none.
"""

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
        whole = state.data._impl.replace(**_shared(blank))
        return _without_shared(self._env.step(state.replace(data=state.data.replace(_impl=whole)), action))


def _shared(warp_data: Any) -> dict[str, jax.Array]:
    arrays = {keys[0].name: x for keys, x in jax.tree.leaves_with_path(warp_data)}
    return {name: x for name, x in arrays.items() if name in DATA_NON_VMAP}


def _without_shared(state: Any) -> Any:
    """`_impl` keeps its class, by which MJX tells what physics a `Data` is for."""
    own = state.data._impl.replace(**dict.fromkeys(_shared(state.data._impl)))
    return state.replace(data=state.data.replace(_impl=own))
