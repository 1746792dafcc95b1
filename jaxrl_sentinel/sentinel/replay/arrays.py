"""Small helpers for the NumPy arrays that a replay works on."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import jax
import numpy as np

Arrays = Sequence[np.ndarray]
Array: TypeAlias = np.ndarray | jax.Array
"""For code that runs both on the host and while a program is staged."""
SameArray = TypeVar("SameArray", bound=Any)
"""Likewise, for a function that returns the kind of array that it is given."""


class ArrayFunction(Protocol):
    """It works on NumPy and JAX arrays alike."""

    def __call__(self, x: SameArray, /) -> SameArray: ...


def magnitude(x: np.ndarray, axis: tuple[int, ...] | None = None) -> Any:
    """The largest finite absolute value in `x`, or 0."""
    return np.where(np.isfinite(x), np.abs(x), 0).astype(np.float64).max(axis=axis, initial=0.0)


def first_index(mask: np.ndarray) -> tuple[int, ...]:
    """The index of the first true element."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def align(x: SameArray, ndim: int) -> SameArray:
    """`x` with trailing axes of size one, so that its leading axes line up with those of a larger array."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


def any_per_step(mask: np.ndarray) -> np.ndarray:
    """For each slice along the leading axis, whether any element is true."""
    return np.asarray(mask.any(axis=tuple(range(1, mask.ndim))))


def take_step(stacks: Iterable[np.ndarray], i: int) -> list[np.ndarray]:
    """Slice `i` of each array, along the leading axis."""
    return [stack[i, ...] for stack in stacks]
