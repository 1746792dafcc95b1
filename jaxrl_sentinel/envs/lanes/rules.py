"""One operation for many environments. Any without a rule goes through `jax.vmap`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxrl_sentinel.envs.lanes import algebra
from jaxrl_sentinel.envs.lanes.site import SHORT, Site, bind, spread, spread_each, varies
from jaxrl_sentinel.jaxprs import Atom, aval, is_overwrite

Rule = Callable[..., Array | list[Array] | None]
"""It takes a `Site` and the operands, of which at least one varies. It gives None where it does not apply."""


_ELEMENTWISE = """abs add add_any and ceil clamp convert_element_type div eq exp floor ge gt integer_pow
    is_finite le log log1p logistic lt max min mul ne neg not or rem round rsqrt select_n sign sqrt square
    sub tanh xor"""
_COSTLY = "acos asin atan atan2 cos sin tan"
_ALONG_AXES = """argmax argmin concatenate copy cumsum reduce_and reduce_max reduce_min reduce_or reduce_prod
    rev split squeeze stack stop_gradient unstack"""


def apply(site: Site, operands: list[Array]) -> Array | list[Array]:
    rule = _RULES.get(site.eqn.primitive.name)
    result = None if rule is None else rule(site, *operands)
    if result is not None:
        return result
    axes = [-1 if varies(x, var) else None for x, var in zip(operands, site.eqn.invars, strict=True)]
    return jax.vmap(functools.partial(bind, site.eqn), axes, out_axes=-1)(*operands)


def covers(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _RULES


def _elementwise(site: Site, *operands: Array) -> Array:
    takes_scalars = site.eqn.primitive.name not in ("clamp", "select_n")

    pairs = zip(operands, site.eqn.invars, strict=True)
    return bind(
        site.eqn, *(x if takes_scalars and not jnp.ndim(x) else _widened(site, x, var) for x, var in pairs)
    )


def _widened(site: Site, x: Array, var: Atom) -> Array:
    """An operand with as many axes as the result."""
    if jnp.ndim(x) > site.last:
        return x
    return lax.broadcast_in_dim(x, site.shape, [site.last] if varies(x, var) else range(jnp.ndim(x)))


def _costly(site: Site, *operands: Array) -> Array:
    """A call into the maths library for each element, which XLA would repeat for each use."""
    return site.memory.stored(_elementwise(site, *operands))


def _pow(site: Site, *operands: Array) -> Array:
    """MuJoCo raises each constraint's distance to a power from the model, which is nearly always 2."""
    if any(aval(var).dtype != aval(site.eqn.outvars[0]).dtype for var in site.eqn.invars):
        return _costly(site, *operands)
    return site.memory.view(_power(*map(functools.partial(_widened, site), operands, site.eqn.invars)))


@jax.custom_jvp
def _power(base: Array, exponent: Array) -> Array:
    is_simple = ((exponent == 1) | (exponent == 2)).all()
    return lax.cond(is_simple, lambda x, y: jnp.where(y == 2, x * x, x), lax.pow, base, exponent)


@functools.partial(_power.defjvp, symbolic_zeros=True)
def _power_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """A fixed exponent must add no term, since that has the logarithm of the base."""
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, jax.custom_derivatives.SymbolicZero)}

    def power(moved: dict[int, Array]) -> Array:
        return lax.pow(*(moved.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(power, [{i: primals[i] for i in moving}], [moving])


def _along_axes(site: Site, *operands: Array) -> Array | list[Array]:
    """Its parameters count axes from the front, so they hold as they are."""
    return bind(site.eqn, *spread_each(operands, site.eqn.invars, site.lanes))


def _broadcast(site: Site, x: Array) -> Array:
    return lax.broadcast_in_dim(x, site.shape, (*site.eqn.params["broadcast_dimensions"], site.last))


def _slice(site: Site, x: Array) -> Array:
    start, limit, strides = (site.eqn.params[name] for name in ("start_indices", "limit_indices", "strides"))
    x, cut = site.memory.stored(x), [axis for axis, size in enumerate(site.shape) if size != x.shape[axis]]
    if len(cut) == 1 and site.shape[cut[0]] == 1 and x.shape[cut[0]] <= SHORT:
        return site.memory.view(site.memory.pieces(x, cut[0])[start[cut[0]]])
    return site.memory.view(lax.slice(x, (*start, 0), (*limit, site.lanes), strides and (*strides, 1)))


def _transpose(site: Site, x: Array) -> Array:
    turned = lax.transpose(x, (*site.eqn.params["permutation"], site.last))
    return site.memory.view(turned) if site.memory.holds(x) else turned


def _reshape(site: Site, x: Array) -> Array | None:
    return lax.reshape(x, site.shape) if site.eqn.params["dimensions"] is None else None


def _tile(site: Site, x: Array) -> Array:
    return bind(site.eqn, x, reps=(*site.eqn.params["reps"], 1))


def _pad(site: Site, x: Array, fill: Array) -> Array | None:
    return None if jnp.ndim(fill) else lax.pad(x, fill, (*site.eqn.params["padding_config"], (0, 0, 0)))


def _gather(site: Site, x: Array, indices: Array) -> Array | None:
    if varies(indices, site.eqn.invars[1]):
        return None
    axes, sizes = site.eqn.params["dimension_numbers"], (*site.eqn.params["slice_sizes"], site.lanes)
    axes = axes._replace(offset_dims=(*axes.offset_dims, site.last))
    return bind(site.eqn, site.memory.stored(x), indices, dimension_numbers=axes, slice_sizes=sizes)


def _dynamic_slice(site: Site, x: Array, *starts: Array) -> Array | None:
    """Each environment's own choice among a few rows is a selection. A gather would not use SIMD."""
    shape, sizes = aval(site.eqn.invars[0]).shape, site.eqn.params["slice_sizes"]
    cut = [axis for axis, size in enumerate(sizes) if size != shape[axis]]
    if len(cut) != 1 or sizes[cut[0]] != 1 or shape[cut[0]] > SHORT:
        return None
    which = jnp.broadcast_to(jnp.clip(starts[cut[0]], 0, shape[cut[0]] - 1), site.shape)
    return lax.select_n(which, *site.memory.pieces(spread(x, shape, site.lanes), cut[0]))


def _scatter(site: Site, x: Array, indices: Array, updates: Array) -> Array | None:
    if varies(indices, site.eqn.invars[1]):
        return None
    if is_overwrite(site.eqn) and not varies(updates, site.eqn.invars[2]):  # a selection fuses
        mask = bind(site.eqn, jnp.zeros(site.shape[:-1], bool), indices, jnp.ones(jnp.shape(updates), bool))
        values = bind(site.eqn, jnp.zeros_like(x, shape=mask.shape), indices, updates)
        return jnp.where(mask[..., None], values[..., None], x)
    x = spread(x, site.shape[:-1], site.lanes)
    updates = spread(updates, aval(site.eqn.invars[2]).shape, site.lanes)
    axes = site.eqn.params["dimension_numbers"]
    axes = axes._replace(update_window_dims=(*axes.update_window_dims, updates.ndim - 1))
    return bind(site.eqn, x, indices, updates, dimension_numbers=axes)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_COSTLY.split(), _costly),
    **dict.fromkeys(_ALONG_AXES.split(), _along_axes),
    "broadcast_in_dim": _broadcast,
    "cholesky": algebra.cholesky,
    "dot_general": algebra.product,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "pow": _pow,
    "reduce_sum": algebra.total,
    "reshape": _reshape,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "slice": _slice,
    "tile": _tile,
    "transpose": _transpose,
    "triangular_solve": algebra.triangular_solve,
}
