"""The device axis. A step is written against it, and runs as one device where nobody has mapped it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import PRNGKeyArray

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import is_key

AXIS = "devices"
"""The name of the axis that spans the devices, as in `jax.lax.pmean(gradients, js.AXIS)`."""


def is_mapped() -> bool:
    try:
        lax.axis_size(AXIS)
    except NameError:
        return False
    return True


def call_mapped(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)` with `AXIS` bound: by the caller's `pmap`, `shard_map` or `vmap`, or else to size 1."""
    if is_mapped():
        return fn(*args)
    return jax.tree.map(lambda x: x[0], jax.vmap(lambda: fn(*args), axis_name=AXIS, axis_size=1)())


def as_varying(tree: PyTree) -> PyTree:
    """Where shard_map tracks replication, it would otherwise sum gradients over the devices by itself."""
    on_a_mesh = AXIS in jax.sharding.get_abstract_mesh().manual_axes
    return lax.pcast(tree, AXIS, to="varying") if on_a_mesh else tree


def average(tree: PyTree) -> PyTree:
    """The mean over devices, as one collective."""
    flat, unravel = ravel_pytree(tree)
    return unravel(lax.pmean(flat, AXIS))


def first_devices_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """The key of device 0, on every device."""
    data = lax.psum(jnp.where(lax.axis_index(AXIS) == 0, jax.random.key_data(key), 0), AXIS)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key)) if is_key(key) else data


def own_share(tree: PyTree) -> PyTree:
    """This device's rows of each leaf."""

    def share(x: jax.Array) -> jax.Array:
        rows = len(x) // lax.axis_size(AXIS)
        return lax.dynamic_slice_in_dim(x, lax.axis_index(AXIS) * rows, rows)

    return jax.tree.map(share, tree)
