"""`compare`, and the report that it returns."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Literal

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.sentinel.compare import advice, origin
from jaxrl_sentinel.sentinel.compare.sides import Against, Difference, Judge, Sides
from jaxrl_sentinel.sentinel.replay import text
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import replaying
from jaxrl_sentinel.sentinel.replay.operations import Number, Operation
from jaxrl_sentinel.sentinel.report import Place, Report, Row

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

    def _finding(self) -> str:
        reference = _REFERENCES.get(self.against, self.against)
        if self.verdict == "agrees":
            return f"every output matches {reference}, to within its own precision"
        who = f"{self.origin.primitive}{text.at(self.origin)}" if self.origin else "the function"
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
            reference = _REFERENCES.get(self.against, self.against)
            numbers = f"{text.number(self.value)}, and {text.number(self.reference)} with {reference}"
            yield "reaches" if self.origin else "output", f"{self.output}: {numbers}"
        yield "note", self.note
        yield "remedy", self.remedy


def compare(
    fn: Callable[..., PyTree], /, *args: PyTree, against: Against = "float64", **kwargs: PyTree
) -> Comparison:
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
