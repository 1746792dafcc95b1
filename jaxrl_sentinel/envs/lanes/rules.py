"""One operation for many environments, whose axis is the last. Any without a rule goes through `jax.vmap`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_sentinel.envs.lanes import algebra
from jaxrl_sentinel.envs.lanes.site import SHORT, Rule, Site, bind, spread, spread_each, varies

_ELEMENTWISE = """abs add add_any and ceil clamp convert_element_type div eq exp floor ge gt integer_pow
    is_finite le log log1p logistic lt max min mul ne neg not or rem round rsqrt select_n sign sqrt square
    sub tanh xor"""
_COSTLY = "acos asin atan atan2 cos pow sin tan"
_ALONG_AXES = """argmax argmin concatenate copy cumsum reduce_and reduce_max reduce_min reduce_or reduce_prod
    rev split squeeze stack stop_gradient unstack"""


def apply(site: Site, operands: list[Any]) -> Any:
    rule = _RULES.get(site.eqn.primitive.name)
    if rule is not None and (result := rule(site, *operands)) is not None:
        return result
    axes = [-1 if varies(x, var) else None for x, var in zip(operands, site.eqn.invars, strict=True)]
    return jax.vmap(functools.partial(bind, site.eqn), axes, out_axes=-1)(*operands)


def _elementwise(site: Site, *operands: Any) -> Any:
    takes_scalars = site.eqn.primitive.name not in ("clamp", "select_n")

    def widened(x: Any, var: Any) -> Any:
        if jnp.ndim(x) > site.last or (jnp.ndim(x) == 0 and takes_scalars):
            return x
        return lax.broadcast_in_dim(x, site.shape, [site.last] if varies(x, var) else range(jnp.ndim(x)))

    return bind(site.eqn, *map(widened, operands, site.eqn.invars))


def _costly(site: Site, *operands: Any) -> Any:
    """A call into the maths library for each element, which XLA would repeat for each use."""
    return site.memory.stored(_elementwise(site, *operands))


def _along_axes(site: Site, *operands: Any) -> Any:
    """Its parameters count axes from the front, so they hold as they are."""
    return bind(site.eqn, *spread_each(operands, site.eqn.invars, site.lanes))


def _broadcast(site: Site, x: Any) -> Any:
    return lax.broadcast_in_dim(x, site.shape, (*site.eqn.params["broadcast_dimensions"], site.last))


def _slice(site: Site, x: Any) -> Any:
    start, limit, strides = (site.eqn.params[name] for name in ("start_indices", "limit_indices", "strides"))
    x, cut = site.memory.stored(x), [axis for axis, size in enumerate(site.shape) if size != x.shape[axis]]
    if len(cut) == 1 and site.shape[cut[0]] == 1 and x.shape[cut[0]] <= SHORT:
        return site.memory.view(site.memory.pieces(x, cut[0])[start[cut[0]]])
    return site.memory.view(lax.slice(x, (*start, 0), (*limit, site.lanes), strides and (*strides, 1)))


def _transpose(site: Site, x: Any) -> Any:
    return lax.transpose(x, (*site.eqn.params["permutation"], site.last))


def _reshape(site: Site, x: Any) -> Any:
    return lax.reshape(x, site.shape) if site.eqn.params["dimensions"] is None else None


def _tile(site: Site, x: Any) -> Any:
    return bind(site.eqn, x, reps=(*site.eqn.params["reps"], 1))


def _pad(site: Site, x: Any, fill: Any) -> Any:
    return None if jnp.ndim(fill) else lax.pad(x, fill, (*site.eqn.params["padding_config"], (0, 0, 0)))


def _gather(site: Site, x: Any, indices: Any) -> Any:
    if varies(indices, site.eqn.invars[1]):
        return None
    axes, sizes = site.eqn.params["dimension_numbers"], (*site.eqn.params["slice_sizes"], site.lanes)
    axes = axes._replace(offset_dims=(*axes.offset_dims, site.last))
    return bind(site.eqn, site.memory.stored(x), indices, dimension_numbers=axes, slice_sizes=sizes)


def _dynamic_slice(site: Site, x: Any, *starts: Any) -> Any:
    """Each environment's own choice among a few rows is a selection. A gather would not use SIMD."""
    shape, sizes = site.eqn.invars[0].aval.shape, site.eqn.params["slice_sizes"]
    cut = [axis for axis, size in enumerate(sizes) if size != shape[axis]]
    if len(cut) != 1 or sizes[cut[0]] != 1 or shape[cut[0]] > SHORT:
        return None
    which = jnp.broadcast_to(jnp.clip(starts[cut[0]], 0, shape[cut[0]] - 1), site.shape)
    return lax.select_n(which, *site.memory.pieces(spread(x, shape, site.lanes), cut[0]))


def _scatter(site: Site, x: Any, indices: Any, updates: Any) -> Any:
    if varies(indices, site.eqn.invars[1]):
        return None
    x, updates = (
        spread(x, site.shape[:-1], site.lanes),
        spread(updates, site.eqn.invars[2].aval.shape, site.lanes),
    )
    axes = site.eqn.params["dimension_numbers"]
    axes = axes._replace(update_window_dims=(*axes.update_window_dims, updates.ndim - 1))
    return bind(site.eqn, x, indices, updates, dimension_numbers=axes)


_RULES: dict[str, Rule] = {
    **algebra.RULES,
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_COSTLY.split(), _costly),
    **dict.fromkeys(_ALONG_AXES.split(), _along_axes),
    "broadcast_in_dim": _broadcast,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "slice": _slice,
    "tile": _tile,
    "transpose": _transpose,
}
