"""One operation for many environments, whose axis is the last. Any without a rule goes through `jax.vmap`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_sentinel.envs.lanes.memory import Memory

_SHORT = 4
"""Sums of up to this many terms are written out. XLA would call a library for each, and fuse nothing."""

_ELEMENTWISE = """abs add add_any and ceil clamp convert_element_type div eq exp floor ge gt integer_pow
    is_finite le log log1p logistic lt max min mul ne neg not or rem round rsqrt select_n sign sqrt square
    sub tanh xor"""
_COSTLY = "acos asin atan atan2 cos pow sin tan"
_ALONG_AXES = """argmax argmin concatenate copy cumsum reduce_and reduce_max reduce_min reduce_or reduce_prod
    rev split squeeze stack stop_gradient unstack"""


class Site(NamedTuple):
    eqn: Any
    lanes: int
    memory: Memory

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result, for all environments."""
        return (*self.eqn.outvars[0].aval.shape, self.lanes)

    @property
    def last(self) -> int:
        """The result's environment axis."""
        return len(self.shape) - 1


def varies(x: Any, var: Any) -> bool:
    return bool(jnp.ndim(x) > var.aval.ndim)


def spread(x: Any, shape: tuple[int, ...], lanes: int) -> Any:
    """`x`, which has `shape` in one environment, with a copy for each if it does not vary."""
    return x if jnp.ndim(x) > len(shape) else lax.broadcast_in_dim(x, (*shape, lanes), range(len(shape)))


def bind(eqn: Any, *operands: Any, **changes: Any) -> Any:
    return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))


def apply(site: Site, operands: list[Any]) -> Any:
    """At least one operand varies. A rule returns None where it does not apply."""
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
    pairs = zip(operands, site.eqn.invars, strict=True)
    return bind(site.eqn, *(spread(x, var.aval.shape, site.lanes) for x, var in pairs))


def _broadcast(site: Site, x: Any) -> Any:
    return lax.broadcast_in_dim(x, site.shape, (*site.eqn.params["broadcast_dimensions"], site.last))


def _slice(site: Site, x: Any) -> Any:
    start, limit, strides = (site.eqn.params[name] for name in ("start_indices", "limit_indices", "strides"))
    x, cut = site.memory.stored(x), [axis for axis, size in enumerate(site.shape) if size != x.shape[axis]]
    if len(cut) == 1 and site.shape[cut[0]] == 1 and x.shape[cut[0]] <= _SHORT:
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


def _sum(site: Site, x: Any) -> Any:
    axes = site.eqn.params["axes"]
    return (
        functools.reduce(lax.add, _terms(site, x, axes[0])) if _is_short(site, x, axes) else bind(site.eqn, x)
    )


def _dot(site: Site, left: Any, right: Any) -> Any:
    """As multiplications and additions of whole lanes."""
    (summed, batched), dtype = site.eqn.params["dimension_numbers"], site.eqn.outvars[0].aval.dtype
    if not _is_short(site, left, summed[0]):
        return None
    factors, position = [], len(batched[0])
    for x, var, (axis,), batch in zip((left, right), site.eqn.invars, summed, batched, strict=True):
        free = [i for i in range(var.aval.ndim) if i != axis and i not in batch]
        order = [i - (i > axis) for i in (*batch, *free, *range(var.aval.ndim, jnp.ndim(x)))]
        places = [*range(len(batch)), *range(position, position + len(free)), site.last][: len(order)]
        whole = jnp.asarray(site.memory.stored(x) if varies(x, var) else x, dtype)
        terms = (lax.transpose(term, order) for term in _terms(site, whole, axis))
        factors.append([lax.broadcast_in_dim(term, site.shape, places) for term in terms])
        position += len(free)
    return functools.reduce(lax.add, map(lax.mul, *factors))


def _is_short(site: Site, x: Any, axes: tuple[int, ...]) -> bool:
    """Types narrower than float32 are left to XLA, which sums them in a wider one."""
    wide = site.eqn.outvars[0].aval.dtype in (jnp.float32, jnp.float64)
    return wide and len(axes) == 1 and 0 < jnp.shape(x)[axes[0]] <= _SHORT


def _terms(site: Site, x: Any, axis: int) -> list[Any]:
    return [lax.squeeze(piece, [axis]) for piece in site.memory.pieces(x, axis)]


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_COSTLY.split(), _costly),
    **dict.fromkeys(_ALONG_AXES.split(), _along_axes),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "gather": _gather,
    "pad": _pad,
    "reduce_sum": _sum,
    "reshape": _reshape,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "slice": _slice,
    "tile": _tile,
    "transpose": _transpose,
}
