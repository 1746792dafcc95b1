"""How one snapshot differs from another."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.testing.snapshot import Snapshot

_RTOL_BY_BITS = {64: 1e-9, 32: 1e-4}
"""Narrower types get one unit in their last place."""
_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None
    allow_nan: bool = False

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and at least 0, not {value}.")

    def for_leaf(self, actual: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
        """The default `atol` is for elements that cancel to nearly zero. It is less in a leaf of tiny values.

        A mask can raise it only so far: a repeated value counts once, and a size above 1 counts as 1.
        """
        if not is_float(expected.dtype):
            return 0, 0
        info = jnp.finfo(np.float32 if _came_from_float32(actual, expected) else expected.dtype)
        rtol = _RTOL_BY_BITS.get(info.bits, float(info.eps)) if self.rtol is None else self.rtol
        sizes = np.unique(np.abs(_wide(expected[np.isfinite(expected) & (expected != 0)])))
        typical = min(float(sizes[(sizes.size - 1) // 2]), 1) if sizes.size else 0
        return rtol, rtol / 10 * typical if self.atol is None else self.atol


def _came_from_float32(*leaves: np.ndarray) -> bool:
    """As `float(loss)` does. Whole numbers fit float32 without coming from it."""
    if leaves[0].dtype != np.float64:
        return False
    values = np.concatenate([leaf[np.isfinite(leaf)] for leaf in leaves])
    with np.errstate(over="ignore"):
        return bool((values.astype(np.float32) == values).all() and (values % 1).any())


class Change(NamedTuple):
    size: float
    """Relative to the leaf. The largest is listed first."""
    text: str


def differences(actual: Snapshot, expected: Snapshot, tolerance: Tolerance) -> str:
    """Empty if there are none."""
    changes = []
    for path in expected.leaves | actual.leaves:
        change = _change(actual.leaves.get(path), expected.leaves.get(path), tolerance)
        if change:
            changes.append(change._replace(text=f"{path or 'the array'}: {change.text}"))
    if actual.structure != expected.structure and actual.leaves.keys() == expected.leaves.keys():
        changes.append(Change(math.inf, _restructured(actual.structure, expected.structure)))
    lines = [change.text for change in sorted(changes, key=lambda change: -change.size)]
    if len(lines) > _SHOWN:
        lines[_SHOWN:] = [f"and {len(lines) - _SHOWN} more"]
    return "\n".join(lines)


def _change(actual: np.ndarray | None, expected: np.ndarray | None, tolerance: Tolerance) -> Change | None:
    if actual is None or expected is None:
        return Change(math.inf, "is missing" if actual is None else "is new")
    if "U" in (actual.dtype.kind, expected.dtype.kind):
        same = actual.tolist() == expected.tolist()
        return None if same else Change(math.inf, f"is {actual.tolist()!r}, and was {expected.tolist()!r}")
    if actual.shape != expected.shape:
        return Change(math.inf, f"has the shape {actual.shape}, and had {expected.shape}")
    if actual.dtype != expected.dtype:
        return Change(math.inf, f"has the dtype {actual.dtype}, and had {expected.dtype}")
    return _move(actual, expected, tolerance)


def _move(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> Change | None:
    (rtol, atol), new, old = (
        tolerance.for_leaf(actual, expected),
        _wide(actual.ravel()),
        _wide(expected.ravel()),
    )
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(new - old).astype(float)
        moved = ~((new == old) | (np.isfinite(gaps) & (gaps <= atol + rtol * np.abs(old))))
    nans = new != new
    if tolerance.allow_nan:
        moved &= ~(nans & (old != old))
    if not moved.any():
        return None
    first = int(moved.argmax())
    index = [int(i) for i in np.unravel_index(first, actual.shape)]
    where = f"{moved.sum():,} of {moved.size:,} elements, first at {index}"
    where += f": {actual.flat[first]!s} against {expected.flat[first]!s}"
    if (nans & moved).any():
        return Change(math.inf, f"holds NaN; wrong in {where}")
    sizes, largest = np.abs(old).astype(float), gaps[moved].max()
    if not np.isfinite(largest):
        return Change(math.inf, f"differs in what is finite; wrong in {where}")
    scale = sizes[np.isfinite(sizes)].max()
    share = f" ({100 * largest / scale:.2g}% of its largest value)" if scale else ""
    text = f"moved by up to {largest:.3g}{share} in {where}; allowed rtol {rtol:.2g}, atol {atol:.2g}"
    return Change(largest / scale if scale else math.inf, text)


def _wide(values: np.ndarray) -> np.ndarray:
    """In a type in which differences neither wrap nor round."""
    if not is_float(values.dtype):
        return values.astype(np.int64 if values.itemsize < 8 else object)
    return values.astype(np.complex128 if np.iscomplexobj(values) else np.float64)


def _restructured(actual: str, expected: str) -> str:
    start = next(i for i, (a, b) in enumerate(itertools.zip_longest(actual, expected)) if a != b)
    new, old = (text[max(start - 30, 0) : start + 40] for text in (actual, expected))
    return f"the structure has {new}, where it had {old}"
