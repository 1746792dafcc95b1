"""Runs one operation.

Compiling even one operation takes tens of milliseconds, and a simulator step has thousands. So operations
that only move data run in NumPy, and elementwise ones run on flat tiles, which takes one compilation per
primitive and dtype rather than one per shape. Rounding, and the flushing of subnormals, remain those of the
backend.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.extend.core import Primitive

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.jaxprs import COLLECTIVES, Params
from jaxrl_sentinel.sentinel.replay import devices
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, align
from jaxrl_sentinel.sentinel.replay.program import Axes, Op
from jaxrl_sentinel.upstream import quick_options

ELEMENTWISE = frozenset(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type cos cosh cospi digamma div eq erf erf_inv
    erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite
    le lgamma log log1p log2 log2p1 logistic lt max min mul ne neg nextafter not one_minus_square or polygamma
    polynomial population_count pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi
    xor zeta""".split()  # noqa: SIM905
)

_SMALL_TILE, _LARGE_TILE = 512, 32768

# A scatter's parameters include its combining function, typed for one dtype on one mesh. These rebuild it.
_SCATTERS: dict[str, Callable[..., jax.Array]] = {
    f"scatter-{name}": getattr(lax, f"scatter_{name}") for name in ("add", "max", "min", "mul", "sub")
}
_SCATTER_PARAMS = ("dimension_numbers", "indices_are_sorted", "mode", "unique_indices")

Kernel = Callable[..., list[jax.Array]]


def kernel(op: Op, primitive: Primitive | None = None, **overrides: object) -> Kernel:
    """`op` as a jitted function, optionally with another primitive or other parameters."""
    move = op.move
    if move is not None:
        return lambda x: [move(x)]
    if op.function is not None:
        return op.function
    params = tuple(sorted((op.params | overrides).items()))
    return _kernel(primitive or op.primitive, params, op.axes, tuple(var.key_dtype for var in op.ins))


def numpy_kernel(op: Op, quick: bool = False) -> Callable[..., Arrays]:
    """The fastest way to run `op` by itself, from NumPy arrays to NumPy arrays. `quick` is `Runner`'s."""
    move = numpy_move(op)
    if move:
        return move
    if op.function is None and not any(var.key_dtype for var in op.ins):
        if op.name == "select_n":
            return _select
        if op.name == "reduce_sum" and op.outs[0].dtype.itemsize >= 4:
            axes = tuple(len(op.axes) + axis for axis in op.params["axes"])
            return lambda x: [np.asarray(x.sum(axes, x.dtype))]
        if op.name in ELEMENTWISE and 0 not in op.outs[0].shape:
            flat = _kernel(op.primitive, tuple(sorted(op.params.items())), (), (None,) * len(op.ins))
            return functools.partial(_tiled, flat, op.outs[0].shape)
    compiled = _with_quick_options(kernel(op)) if quick and op.function is None else kernel(op)
    return lambda *ins: [np.asarray(out) for out in compiled(*ins)]


@functools.lru_cache(maxsize=4096)
def _with_quick_options(function: Kernel) -> Kernel:
    return jax.jit(function, compiler_options=quick_options() or None)


@functools.lru_cache(maxsize=4096)
def _kernel(
    primitive: Primitive,
    items: tuple[tuple[str, Any], ...],
    axes: Axes,
    key_dtypes: Sequence[Any],
) -> Kernel:
    params = dict(items)
    if axes and primitive.name == "pure_callback":
        params["vmap_method"] = "sequential"

    def bind(*ins: jax.Array) -> list[jax.Array]:
        pairs = zip(ins, key_dtypes, strict=True)
        operands = [x if dtype is None else jax.random.wrap_key_data(x, dtype=dtype) for x, dtype in pairs]
        outs: PyTree
        if primitive.name in COLLECTIVES:
            outs = [devices.bind_collective(primitive, x, params) for x in operands]
        elif primitive.name in _SCATTERS:
            outs = _SCATTERS[primitive.name](*operands, **{key: params[key] for key in _SCATTER_PARAMS})
        else:
            outs = primitive.bind(*operands, **primitive.get_bind_params(params))
        return [_raw(out) for out in jax.tree.leaves(outs)]

    # `vmap` cannot map the initial value of a `reduce`.
    each = sequential_vmap(bind) if axes and primitive.name == "reduce" else bind
    return jax.jit(devices.on_every_device(each, axes), inline=True)


def _raw(x: jax.Array) -> jax.Array:
    return jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def _select(which: np.ndarray, *cases: np.ndarray) -> Arrays:
    which, out = align(which, cases[0].ndim), cases[0]
    for number, case in enumerate(cases[1:], 1):
        out = np.where(which >= number, case, out)
    return [out]


def _tiled(flat: Kernel, shape: tuple[int, ...], *ins: np.ndarray) -> Arrays:
    size = math.prod(shape)
    tile = _SMALL_TILE if size <= 8 * _SMALL_TILE else _LARGE_TILE
    padded = [np.ones(size + -size % tile, x.dtype) for x in ins]
    for buffer, x in zip(padded, ins, strict=True):
        buffer[:size].reshape(shape)[...] = align(x, len(shape))
    tiles = [flat(*(buffer[i : i + tile] for buffer in padded))[0] for i in range(0, size, tile)]
    return [np.concatenate(list(map(np.asarray, tiles)))[:size].reshape(shape)]


Shape = tuple[int, ...]


def numpy_move(op: Op) -> Callable[..., Arrays] | None:
    """`op` as a function on NumPy arrays, if all it does is move elements about.

    It works for any dtype, so running it on the positions of its inputs tells where each output came from.
    """
    move = op.move
    if move is not None:
        return lambda x: [np.asarray(move(x))]
    if op.name not in _MOVES or any(var.key_dtype for var in op.ins):
        return None
    return functools.partial(_MOVES[op.name], len(op.axes), op.outs[0].shape, op.params)


# In these, `device_ndim` is the number of leading device axes, and `shape` is the shape of the first result.
def _identity(device_ndim: int, shape: Shape, params: Params, *xs: np.ndarray) -> Arrays:
    return xs


def _broadcast_in_dim(device_ndim: int, shape: Shape, params: Params, x: np.ndarray) -> Arrays:
    kept = [*range(device_ndim), *(device_ndim + dim for dim in params["broadcast_dimensions"])]
    x = x.transpose(np.argsort(kept)) if kept else x
    added = tuple(dim for dim in range(len(shape)) if dim not in kept)
    return [np.broadcast_to(np.expand_dims(x, added), shape)]


def _permuted(device_ndim: int, x: np.ndarray, order: Shape | None) -> np.ndarray:
    return x if order is None else x.transpose((*range(device_ndim), *(device_ndim + dim for dim in order)))


def _reshape(device_ndim: int, shape: Shape, params: Params, x: np.ndarray) -> Arrays:
    return [_permuted(device_ndim, x, params["dimensions"]).reshape(shape)]


def _squeeze(device_ndim: int, shape: Shape, params: Params, x: np.ndarray) -> Arrays:
    return [x.reshape(shape)]


def _transpose(device_ndim: int, shape: Shape, params: Params, x: np.ndarray) -> Arrays:
    return [_permuted(device_ndim, x, params["permutation"])]


def _rev(device_ndim: int, shape: Shape, params: Params, x: np.ndarray) -> Arrays:
    return [np.asarray(np.flip(x, tuple(device_ndim + dim for dim in params["dimensions"])))]


def _slice(device_ndim: int, shape: Shape, params: Params, x: np.ndarray) -> Arrays:
    strides = params["strides"] or (1,) * (x.ndim - device_ndim)
    index: Any = (..., *map(slice, params["start_indices"], params["limit_indices"], strides))
    return [x[index]]


def _concatenate(device_ndim: int, shape: Shape, params: Params, *xs: np.ndarray) -> Arrays:
    return [np.concatenate(xs, device_ndim + params["dimension"])]


def _stack(device_ndim: int, shape: Shape, params: Params, *xs: np.ndarray) -> Arrays:
    return [np.stack(xs, device_ndim + params["axis"])]


def _split(device_ndim: int, shape: Shape, params: Params, x: np.ndarray) -> Arrays:
    return np.split(x, np.cumsum(params["sizes"])[:-1], device_ndim + params["axis"])


def _unstack(device_ndim: int, shape: Shape, params: Params, x: np.ndarray) -> Arrays:
    return [np.asarray(part) for part in np.moveaxis(x, device_ndim + params["axis"], 0)]


def _pad(device_ndim: int, shape: Shape, params: Params, x: np.ndarray, fill: np.ndarray) -> Arrays:
    out = np.broadcast_to(align(fill, len(shape)), shape).copy()
    sources, targets = [], []
    for dim, (low, _, interior) in enumerate([(0, 0, 0)] * device_ndim + list(params["padding_config"])):
        positions = low + np.arange(x.shape[dim]) * (interior + 1)
        inside = (positions >= 0) & (positions < shape[dim])
        sources.append(np.flatnonzero(inside))
        targets.append(positions[inside])
    out[np.ix_(*targets)] = x[np.ix_(*sources)]
    return [out]


def _iota(device_ndim: int, shape: Shape, params: Params) -> Arrays:
    dim = device_ndim + params["dimension"]
    return [np.broadcast_to(align(np.arange(shape[dim]).astype(params["dtype"]), len(shape) - dim), shape)]


_MOVES: dict[str, Callable[..., Arrays]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": _concatenate,
    "iota": _iota,
    "optimization_barrier": _identity,
    "pad": _pad,
    "probe": _identity,
    "reshape": _reshape,
    "rev": _rev,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": _stack,
    "transpose": _transpose,
    "unstack": _unstack,
}
