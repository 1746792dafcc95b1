"""NumPy versions of the primitives that only rearrange data.

They work for any dtype, so running one on the positions of its inputs tells where each output came from.
`device_ndim` is the number of leading device axes, and `shape` is the shape of the first result.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl_sentinel.sentinel.replay.arrays import Arrays, align
from jaxrl_sentinel.sentinel.replay.program import Op

Shape = tuple[int, ...]


def numpy_move(op: Op) -> Callable[..., Arrays] | None:
    """`op` as a function on NumPy arrays, if all it does is move elements about."""
    move = op.move
    if move is not None:
        return lambda x: [np.asarray(move(x))]
    if op.name not in _MOVES or any(var.key_dtype for var in op.ins):
        return None
    return functools.partial(_MOVES[op.name], len(op.axes), op.outs[0].shape, op.params)


def _identity(device_ndim: int, shape: Shape, params: Any, *xs: np.ndarray) -> Arrays:
    return xs


def _broadcast_in_dim(device_ndim: int, shape: Shape, params: Any, x: np.ndarray) -> Arrays:
    kept = [*range(device_ndim), *(device_ndim + dim for dim in params["broadcast_dimensions"])]
    x = x.transpose(np.argsort(kept)) if kept else x
    added = tuple(dim for dim in range(len(shape)) if dim not in kept)
    return [np.broadcast_to(np.expand_dims(x, added), shape)]


def _permuted(device_ndim: int, x: np.ndarray, order: Shape | None) -> np.ndarray:
    return x if order is None else x.transpose((*range(device_ndim), *(device_ndim + dim for dim in order)))


def _reshape(device_ndim: int, shape: Shape, params: Any, x: np.ndarray) -> Arrays:
    return [_permuted(device_ndim, x, params["dimensions"]).reshape(shape)]


def _squeeze(device_ndim: int, shape: Shape, params: Any, x: np.ndarray) -> Arrays:
    return [x.reshape(shape)]


def _transpose(device_ndim: int, shape: Shape, params: Any, x: np.ndarray) -> Arrays:
    return [_permuted(device_ndim, x, params["permutation"])]


def _rev(device_ndim: int, shape: Shape, params: Any, x: np.ndarray) -> Arrays:
    return [np.asarray(np.flip(x, tuple(device_ndim + dim for dim in params["dimensions"])))]


def _slice(device_ndim: int, shape: Shape, params: Any, x: np.ndarray) -> Arrays:
    strides = params["strides"] or (1,) * (x.ndim - device_ndim)
    index: Any = (..., *map(slice, params["start_indices"], params["limit_indices"], strides))
    return [x[index]]


def _concatenate(device_ndim: int, shape: Shape, params: Any, *xs: np.ndarray) -> Arrays:
    return [np.concatenate(xs, device_ndim + params["dimension"])]


def _stack(device_ndim: int, shape: Shape, params: Any, *xs: np.ndarray) -> Arrays:
    return [np.stack(xs, device_ndim + params["axis"])]


def _split(device_ndim: int, shape: Shape, params: Any, x: np.ndarray) -> Arrays:
    return np.split(x, np.cumsum(params["sizes"])[:-1], device_ndim + params["axis"])


def _unstack(device_ndim: int, shape: Shape, params: Any, x: np.ndarray) -> Arrays:
    return [np.asarray(part) for part in np.moveaxis(x, device_ndim + params["axis"], 0)]


def _pad(device_ndim: int, shape: Shape, params: Any, x: np.ndarray, fill: np.ndarray) -> Arrays:
    out = np.broadcast_to(align(fill, len(shape)), shape).copy()
    sources, targets = [], []
    for dim, (low, _, interior) in enumerate([(0, 0, 0)] * device_ndim + list(params["padding_config"])):
        positions = low + np.arange(x.shape[dim]) * (interior + 1)
        inside = (positions >= 0) & (positions < shape[dim])
        sources.append(np.flatnonzero(inside))
        targets.append(positions[inside])
    out[np.ix_(*targets)] = x[np.ix_(*sources)]
    return [out]


def _iota(device_ndim: int, shape: Shape, params: Any) -> Arrays:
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
