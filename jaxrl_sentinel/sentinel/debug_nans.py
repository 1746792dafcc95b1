"""`debug_nans`: run at full speed, and explain the first output that is not finite."""

import collections
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.sentinel.locate.call import Call, holds_floats, locating, named_outputs, undisturbed
from jaxrl_sentinel.sentinel.locate.verdict import diagnose

P = ParamSpec("P")
R = TypeVar("R")

# The ways in which a value can fail to be finite, as bits.
_NAN, _PLUS_INF, _MINUS_INF = 1, 2, 4


def debug_nans(fn: Callable[P, R]) -> Callable[P, R]:
    """Wrap `fn` so that a non-finite output raises a `FloatingPointError` that says where it came from.

    The error's message is the diagnosis that `locate` gives, and its `diagnosis` attribute is the object.
    While all is well, the cost is one check of the outputs, which waits for them, and a copy of any argument
    that `fn` donates. Apply it outside `jax.jit` and every other transformation.
    """
    # Per structure of arguments: the leaves that `fn` donates, and the infinities it returns on purpose.
    donated: dict[Any, set[int]] = {}
    deliberate: dict[Any, set[tuple[int, int]]] = collections.defaultdict(set)

    @functools.wraps(fn)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        if locating.get():
            return fn(*args, **kwargs)
        leaves, structure = jax.tree.flatten((args, kwargs))
        # What a function donates shows only afterwards, so the first call copies everything.
        at_risk = donated.get(structure, range(len(leaves)))
        kept = [x.copy() if i in at_risk and _is_concrete(x) else x for i, x in enumerate(leaves)]
        with jax.debug_nans(False), jax.debug_infs(False):
            result = fn(*args, **kwargs)

        given = set(map(id, leaves))
        updated = [leaf for leaf in jax.tree.leaves((args, kwargs)) if id(leaf) not in given]
        outputs = [leaf for leaf in jax.tree.leaves(result) + updated if holds_floats(leaf)]
        if any(isinstance(leaf, jax.core.Tracer) for leaf in outputs):
            warnings.warn(_TRACED, stacklevel=2)
            return result
        donated.setdefault(structure, set()).update(i for i, x in enumerate(leaves) if _is_deleted(x))
        faults = _faults(outputs)
        if faults <= deliberate[structure]:
            return result

        if any(map(_is_deleted, kept)):
            raise FloatingPointError(_LOST)
        try:
            with undisturbed():
                diagnosis = diagnose(Call(fn, kept, structure), named_outputs(result, (args, kwargs), given))
        except (TypeError, ValueError) as refusal:
            raise FloatingPointError(str(refusal)) from refusal
        if diagnosis.verdict == "clean":
            deliberate[structure] |= faults
            warnings.warn(f"debug_nans lets an infinity through.\n{diagnosis}", stacklevel=2)
            return result
        error = FloatingPointError(str(diagnosis))
        error.diagnosis = diagnosis  # type: ignore[attr-defined]
        raise error

    return checked


_TRACED = (
    "debug_nans checks nothing here, because the function is being traced. Apply it last, as in "
    "debug_nans(jax.jit(fn))."
)
_LOST = (
    "An output is not finite, but the call cannot be replayed: the function donated an argument that it had "
    "not donated before, so no copy was kept. From now on one is."
)


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def _is_deleted(leaf: Any) -> bool:
    return _is_concrete(leaf) and leaf.is_deleted()


def _faults(outputs: Sequence[Any]) -> set[tuple[int, int]]:
    """Pairs of an output's position and a way in which it is not finite. Every device checks its own copy."""
    by_device: dict[Any, list[tuple[int, Any]]] = collections.defaultdict(list)
    for position, x in enumerate(outputs):
        if not isinstance(x, jax.Array):
            by_device[None].append((position, x))
        elif len(devices := x.sharding.device_set) == 1:
            by_device[next(iter(devices))].append((position, x))
        else:
            for shard in x.addressable_shards:
                by_device[shard.device].append((position, shard.data))
    pending = [(group, _classify([x for _, x in group])) for group in by_device.values()]
    return {
        (position, way)
        for group, bits in pending
        for (position, _), found in zip(group, jax.device_get(bits).tolist(), strict=True)
        for way in (_NAN, _PLUS_INF, _MINUS_INF)
        if found & way
    }


@jax.jit
def _classify(arrays: list[jax.Array]) -> jax.Array:
    def ways(x: jax.Array) -> jax.Array:
        bits = jnp.where(jnp.isnan(x), _NAN, jnp.isinf(x) * jnp.where(x.real < 0, _MINUS_INF, _PLUS_INF))
        return jnp.bitwise_or.reduce(bits.astype(np.uint8), axis=None)

    return jnp.stack([ways(x) for x in arrays])
