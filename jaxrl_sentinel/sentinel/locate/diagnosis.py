"""What `locate` returns."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from jaxrl_sentinel.sentinel.locate import text
from jaxrl_sentinel.sentinel.replay.arrays import first_index
from jaxrl_sentinel.sentinel.replay.operations import Number
from jaxrl_sentinel.sentinel.replay.operations import Operand as Operand
from jaxrl_sentinel.sentinel.replay.operations import Operation as Operation
from jaxrl_sentinel.sentinel.replay.source import Frame
from jaxrl_sentinel.sentinel.report import Report


@dataclasses.dataclass(frozen=True)
class Element:
    """The first offending element of an argument or an output, and how many there are."""

    path: str
    index: tuple[int, ...]
    value: Number
    count: int

    @classmethod
    def of(cls, path: str, x: np.ndarray, where: np.ndarray) -> "Element":
        return cls(path, first_index(where), x[first_index(where)].item(), int(where.sum()))


@dataclasses.dataclass(frozen=True)
class Reading:
    """The values that passed one probe."""

    name: str
    role: Literal["value", "tangent", "cotangent"]
    steps: tuple[int, ...]
    magnitude: float  # the largest finite absolute value
    nonfinite: int


@dataclasses.dataclass(frozen=True)
class Probes:
    """The last probe upstream of the fault, and the first that the bad value passed."""

    before: Reading | None
    after: Reading | None


@dataclasses.dataclass(frozen=True)
class Growth:
    """A loop's carry grew until it overflowed."""

    of: Literal["value", "gradient"]
    per_step: float  # the geometric mean
    horizon: int  # this many steps stayed finite
    safe_horizon: int  # the square of the carry stayed finite for this many steps
    substeps: int | None = None  # if the steps counted here are substeps, how many make one step of the loop


@dataclasses.dataclass(frozen=True)
class Piece:
    """Operations that fail when they are compiled together, but not one at a time.

    If none are listed, no part failed when it was compiled again.
    """

    primitives: tuple[str, ...]
    lines: tuple[Frame, ...]
    steps: tuple[int, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(Report):
    """Why a function's output is not finite, or why it raised. Print it, or call `to_dict()`."""

    verdict: Literal["clean", "located", "input", "unreproduced"]
    origin: Operation | None = None
    input: Element | None = None
    output: Element | None = None
    chain: tuple[
        Operation, ...
    ] = ()  # where an infinity became a NaN, spread to other devices or caused more
    probes: Probes | None = None
    growth: Growth | None = None
    piece: Piece | None = None
    cause: str | None = None
    remedy: str | None = None
    note: str | None = None
    origins: tuple[
        Operation, ...
    ] = ()  # `origin`, and every other line that would spoil the output by itself
    cured: bool | None = None  # whether the remedies removed the fault, if they were tried in the replay
    error: str | None = None  # what the function raised

    def __str__(self) -> str:
        return text.describe(self)

    def amended(self, **changes: Any) -> "Diagnosis":
        """A copy with other values for some fields, which can still `try_precision`."""
        copy = dataclasses.replace(self, **changes)
        vars(copy)["_experiment"] = vars(self).get("_experiment")
        return copy

    def try_precision(self) -> dict[str, bool]:
        """Reruns the function with more precision, and says whether that removes the fault.

        Returns:
            Whether the fault is gone with every float widened (`"float64"`), and with the highest matmul
            precision (`"highest_matmul"`). Random numbers stay the same.

        Raises:
            ValueError: The diagnosis is clean or was unpickled, or the fault does not recur.

        Example:
            >>> import jax.numpy as jnp
            >>> import jaxrl_sentinel as js
            >>> js.locate(jnp.exp, jnp.float32(100)).try_precision()
            {'float64': True, 'highest_matmul': False}
        """
        experiment: Callable[[], dict[str, bool]] | None = vars(self).get("_experiment")
        if experiment is None:
            raise ValueError(
                "There is nothing to rerun: this diagnosis is clean, or was copied without its function. "
                "Call try_precision() on what locate returned for the failing call."
            )
        return experiment()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_experiment"}
