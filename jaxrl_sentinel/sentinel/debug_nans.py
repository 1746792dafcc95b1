"""`debug_nans`: run at full speed, and explain the first output that is not finite."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.leaves import holds_floats
from jaxrl_sentinel.sentinel.locate.verdict import diagnose
from jaxrl_sentinel.sentinel.replay.arrays import Array
from jaxrl_sentinel.sentinel.replay.call import Call, inputs_of, named_outputs
from jaxrl_sentinel.sentinel.replay.context import is_replaying, replaying

P = ParamSpec("P")
R = TypeVar("R")

# The ways in which a value can fail to be finite.
_WAYS: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    np.isnan,
    lambda x: np.isinf(x) & (x.real < 0),
    lambda x: np.isinf(x) & (x.real >= 0),
)


def debug_nans(fn: Callable[P, R]) -> Callable[P, R]:
    """Wraps `fn` so that a NaN or an infinity in its output raises an error which names the line.

    While the outputs are finite, the cost is one check of them, which waits for the result, and a copy of any
    argument that `fn` donates. Apply `debug_nans` last, outside `jax.jit` and every other transformation.
    Inside one, it warns and checks nothing.

    Args:
        fn: Any function that `jax.jit` could trace.

    Returns:
        A function with the same arguments and results as `fn`.

    Raises:
        FloatingPointError: From the returned function, when an output is not finite. The message is
            `locate`'s diagnosis, and the `diagnosis` attribute holds it as an object. If the call cannot be
            replayed, the message says why, and there is no such attribute.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> log = js.debug_nans(jax.jit(jnp.log))
        >>> print(log(jnp.ones(2)))
        [0. 0.]
        >>> try:
        ...     log(jnp.array([1.0, -1.0]))
        ... except FloatingPointError as error:
        ...     print(error.diagnosis.cause, error.diagnosis.origin.index)
        log_of_negative (1,)
    """
    # Per number of argument leaves: the leaves that `fn` donates, and the infinities it returns on purpose.
    donated: dict[int, set[int]] = {}
    deliberate: dict[int, set[tuple[int, int]]] = collections.defaultdict(set)

    @functools.wraps(fn)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_replaying():
            return fn(*args, **kwargs)
        inputs = inputs_of(fn, args, kwargs)
        leaves, structure = jax.tree.flatten(inputs)
        # What a function donates shows only afterwards, so the first call copies everything.
        at_risk = donated.get(len(leaves), range(len(leaves)))
        with jax.debug_nans(False), jax.debug_infs(False):
            kept = [x.copy() if i in at_risk and _is_concrete(x) else x for i, x in enumerate(leaves)]
            result = fn(*args, **kwargs)

        given = set(map(id, leaves))
        updated = [leaf for leaf in jax.tree.leaves(inputs) if id(leaf) not in given]
        outputs = [leaf for leaf in jax.tree.leaves(result) + updated if holds_floats(leaf)]
        if any(isinstance(leaf, jax.core.Tracer) for leaf in outputs):
            warnings.warn(_TRACED, stacklevel=2)
            return result
        donated.setdefault(len(leaves), set()).update(i for i, x in enumerate(leaves) if _is_deleted(x))
        faults = _faults(outputs)
        if faults <= deliberate[len(leaves)]:
            return result

        if any(map(_is_deleted, kept)):
            raise FloatingPointError(_LOST)
        try:
            with replaying("locate"):
                diagnosis = diagnose(Call(fn, kept, structure), named_outputs(result, inputs, given))
        except (TypeError, ValueError) as refusal:
            raise FloatingPointError(str(refusal)) from refusal
        if diagnosis.verdict == "clean":
            deliberate[len(leaves)] |= faults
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


def _is_concrete(leaf: object) -> TypeGuard[jax.Array]:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def _is_deleted(leaf: object) -> bool:
    return _is_concrete(leaf) and leaf.is_deleted()


def _faults(outputs: Sequence[object]) -> set[tuple[int, int]]:
    """Pairs of an output's index and an index into `_WAYS`. Every device checks its own copy."""
    by_device: dict[jax.Device | None, dict[int, Array]] = collections.defaultdict(dict)
    for index, x in enumerate(outputs):
        if not isinstance(x, jax.Array):
            by_device[None][index] = np.asarray(x)
        elif len(x.sharding.device_set) == 1:
            by_device[next(iter(x.sharding.device_set))][index] = x
        else:
            for shard in x.addressable_shards:
                by_device[shard.device][index] = shard.data
    groups = [group for device, group in by_device.items() if device is not None]
    # Start the check on all devices before waiting for any. An active mesh would reject a single shard.
    with contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None):
        finite = [_all_finite(list(group.values())) for group in groups]
    suspects = [by_device[None], *(group for group, ok in zip(groups, finite, strict=True) if not ok)]
    return {
        (index, way)
        for group in suspects
        for index, x in group.items()
        for way, test in enumerate(_WAYS)
        if test(np.asarray(x)).any()
    }


@jax.jit
def _all_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(x).all() for x in arrays]).all()
