"""`compare`, and the report that it returns."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, cast

import jax
import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.sentinel.compare import advice, origin
from jaxrl_sentinel.sentinel.compare.sides import NAMES, Against, Difference, Judge, Sides, errors
from jaxrl_sentinel.sentinel.replay import text
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, first_index
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import replaying
from jaxrl_sentinel.sentinel.replay.operations import Number, Operation
from jaxrl_sentinel.sentinel.replay.precision import widen
from jaxrl_sentinel.sentinel.replay.wraps import Wraps
from jaxrl_sentinel.sentinel.report import Place, Report, Row
from jaxrl_sentinel.sentinel.versions import Old, Recording, VersionComparison, compare_versions

_REFERENCES = {"eager": "eager execution", "highest": "the highest matmul precision"}


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Report):
    """Whether two ways to run a function give the same outputs. Print it, or call `to_dict()`."""

    verdict: Literal["agrees", "differs"]
    against: str
    output: Place | None = None  # the element that differs most
    value: Number | None = None
    reference: Number | None = None
    digits_lost: float | None = None  # decimal, out of the `digits` of the output's dtype
    digits: float | None = None
    origin: Operation | None = None
    exact: Number | None = None  # what the origin's result should have been
    runs: int = 0  # for how many steps of a loop the origin's rounding matters
    cause: str | None = None
    remedy: str | None = None
    note: str | None = None

    @property
    def headline(self) -> str:
        return f"{self.verdict}: {self._finding()}"

    @property
    def _reference(self) -> str:
        return (
            "64-bit integers" if self.cause == "integer_wrap" else _REFERENCES.get(self.against, self.against)
        )

    def _finding(self) -> str:
        reference = self._reference
        if self.verdict == "agrees":
            return f"every output matches {reference}, to within its own precision"
        who = f"{self.origin.primitive}{text.at(self.origin)}" if self.origin else "the function"
        if self.cause == "integer_wrap":
            return f"{who} wraps, and gives another result than {reference}"
        if self.digits_lost is None or self.digits is None:
            return f"{who} gives another result than {reference}"
        return f"{who} loses {self.digits_lost:.1f} of {self.digits:.1f} digits, against {reference}"

    def rows(self) -> Iterator[Row]:
        yield from text.origin_rows(self.origin)
        if self.origin is not None:
            again = f", and its rounding matters for {self.runs:,} steps" if self.runs > 1 else ""
            looks_right = text.number(self.exact) == text.number(self.origin.result.value)
            yield "should be", (str(self.exact) if looks_right else text.number(self.exact)) + again
        if self.output is not None:
            numbers = f"{text.number(self.value)}, and {text.number(self.reference)} with {self._reference}"
            yield "reaches" if self.origin else "output", f"{self.output}: {numbers}"
        yield "note", self.note
        yield "remedy", self.remedy


def compare(
    fn: Callable[..., PyTree], /, *args: PyTree, against: Against | Old = "float64", **kwargs: PyTree
) -> Comparison | VersionComparison:
    """Compares `fn` with an earlier version, or with itself run in a second way, and names the line at fault.

    Both sides get the same arguments, constants and random draws.

    Args:
        fn: Any function that `jax.jit` could trace. It may already be transformed, as `jax.grad(loss)` is.
        *args: Positional arguments for `fn`. Against a recording, the default is the recorded ones.
        against: An earlier version of `fn`, as a function, a recording from `js.record`, or its path. Or else
            a second way to run `fn`, which must then be given floats. `"float64"` is double precision.
            `"eager"` compares it under `jax.jit` and under `jax.disable_jit`. `"highest"` is the highest
            matmul precision. A `jax.Device` compares the default device with that one.
        **kwargs: Keyword arguments for `fn`.

    Returns:
        A report to print, or to read with `to_dict()`, whose `verdict` is `"agrees"` or `"differs"`.
        Two versions agree if only their rounding differs. If not, `origin` is the first operation that has no
        counterpart in the old one and reaches an output that differs.
        Two ways to run `fn` differ if an output is further off than its own precision explains. `origin` is
        then the operation that lost the digits or magnified the loss, and `digits_lost` says how many.

    Raises:
        TypeError: `fn` cannot be traced, is given no floats, or returns no arrays.
        ValueError: `against` is none of these, or the recording is damaged or has other arguments.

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
        >>> js.compare(lambda angle: 1 - jnp.cos(2 * angle), jnp.float32(0.3), against=drop).origin.primitive
        'mul'
    """
    with replaying("compare"):
        if not (isinstance(against, jax.Device) or (isinstance(against, str) and against in NAMES)):
            return compare_versions(fn, args, kwargs, _as_old(against))
        sides = Sides(Call.of(fn, args, kwargs), against)
        wrapped = _wrapped(sides) if against == "float64" else None
        if wrapped:
            return wrapped
        difference = Judge(sides).worst()
        if difference is None:
            return Comparison("agrees", str(against))
        return _explained(sides, difference)


def _as_old(against: object) -> Old:
    is_path = isinstance(against, os.PathLike) or (
        isinstance(against, str) and (not against.isidentifier() or Path(against).exists())
    )
    if not (is_path or callable(against) or isinstance(against, Recording)):
        raise ValueError(
            'against must be "float64", "eager", "highest", a jax.Device, a function, or a recording or its '
            f"path, not {against!r}."
        )
    return cast(Old, against)


def _wrapped(sides: Sides) -> Comparison | None:
    """The report for an integer that wraps and changes an output. float64 would leave that as it is."""
    wraps = Wraps(sides.program, sides.ins)
    if not wraps:
        return None
    exact = wraps.outputs(wrapping=False)

    def changes(outs: Arrays) -> list[np.ndarray]:
        """For each element, its relative error if that is more than the rounding of another order of sums."""
        pairs = [
            (errors(x, right), np.nan_to_num(np.abs(widen(right))))
            for x, right in zip(outs, exact, strict=True)
        ]
        return [np.where(error > 1e-4 * size, error / size, 0) for error, size in pairs]

    wrap = wraps.first(lambda outs: any(map(np.any, changes(outs))))
    if wrap is None:
        return None
    outs = wraps.outputs(wrapping=True)
    sizes = changes(outs)
    output = int(np.argmax([size.max(initial=0) for size in sizes]))
    index = first_index(sizes[output] == sizes[output].max())
    return Comparison(
        "differs",
        str(sides.against),
        Place(sides.paths[output], index),
        outs[output][index].item(),
        exact[output][index].item(),
        origin=wrap.operation,
        exact=wrap.exact,
        cause="integer_wrap",
        remedy=wrap.remedy,
    )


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
