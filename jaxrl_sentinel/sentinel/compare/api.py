"""The public entry point: `compare`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxrl_sentinel.sentinel.compare import advice, origin
from jaxrl_sentinel.sentinel.compare.judging import Difference, Judge
from jaxrl_sentinel.sentinel.compare.report import Comparison
from jaxrl_sentinel.sentinel.compare.sides import Against, Sides
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import replaying
from jaxrl_sentinel.sentinel.report import Place


def compare(fn: Callable[..., Any], /, *args: Any, against: Against = "float64", **kwargs: Any) -> Comparison:
    """Runs `fn` in a second way, and names the operation that makes the two results differ.

    Both sides get the same arguments, constants and random draws.

    Args:
        fn: Any function that `jax.jit` could trace. It may already be transformed, as `jax.grad(loss)` is.
        *args: Positional arguments for `fn`. At least one must hold floats.
        against: `"float64"` compares `fn` with itself in double precision. `"eager"` compares it under
            `jax.jit` and under `jax.disable_jit`. `"highest"` compares it with the highest matmul precision.
            A `jax.Device` compares the default device with that one.
        **kwargs: Keyword arguments for `fn`.

    Returns:
        A report to print, or to read with `to_dict()`. Its `verdict` is `"differs"` if an output is further
        off than its own precision explains, and otherwise `"agrees"`. `origin` names the operation that lost
        the digits or magnified the loss, and `digits_lost` says how many.

    Raises:
        TypeError: `fn` cannot be traced, is given no floats, or returns no arrays.
        ValueError: `against` is none of these.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> def drop(angle):
        ...     return 1 - jnp.cos(angle)
        >>> report = js.compare(drop, jnp.float32(1e-4))
        >>> report.verdict, report.origin.primitive, report.cause, report.value
        ('differs', 'sub', 'cancellation', 0.0)
        >>> js.compare(lambda angle: 2 * jnp.sin(angle / 2) ** 2, jnp.float32(1e-4)).verdict
        'agrees'
    """
    with replaying("compare"):
        sides = Sides(Call.of(fn, args, kwargs), against)
        difference = Judge(sides).worst()
        if difference is None:
            return Comparison("agrees", str(against))
        return _explained(sides, difference)


def _explained(sides: Sides, difference: Difference) -> Comparison:
    output = Place(sides.paths[difference.output], difference.index)
    numbers = difference.value.item(), difference.reference.item(), *(difference.digits or ())
    report = Comparison("differs", str(sides.against), output, *numbers)
    found = origin.find(sides, difference)
    if found is None:
        return dataclasses.replace(report, note=advice.NO_ORIGIN)
    spot, cause = found.spot, advice.cause(found, difference, sides.against)
    return dataclasses.replace(
        report,
        origin=spot.operation,
        exact=spot.exact,
        runs=spot.runs,
        cause=cause,
        remedy=advice.REMEDIES[cause].format(dtype=spot.operation.result.dtype),
        note=advice.other_end(found),
    )
