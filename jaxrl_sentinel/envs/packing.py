"""Joins a structured observation into one vector. Subprocesses import this, so it does not import JAX."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.errors import UsageError

if TYPE_CHECKING:
    import jax

Choices = Mapping[str, Mapping[str, ArrayLike]]
"""For each discrete entry of an observation, its "low" and "high" values."""

Vector = TypeVar("Vector", np.ndarray, "jax.Array")

WHOLE = ""
"""The key of an observation that is neither a dictionary nor a tuple."""


MASK = "action_mask"
"""The key of the legal actions, in a dictionary observation or in Gymnasium's `info`."""


def is_mask(key: str) -> bool:
    """Whether this entry of an observation is the mask, or one part of it."""
    return key.partition(".")[0] == MASK


def is_privileged(key: str) -> bool:
    """Whether only the value function may see this entry of an observation."""
    return any(name.startswith("privileged") for name in key.split("."))


def require_unprivileged(keys: Collection[str]) -> None:
    if all(map(is_privileged, keys)):
        raise UsageError(f"The policy would see nothing: all of {list(keys)} are privileged.")


def entry_label(key: str) -> str:
    """What to call an entry in a message."""
    return f"The observation's {key!r}" if key else "The observation"


def joined(parent: str, name: object) -> str:
    """The key of an entry of a dictionary or a tuple, as in "arm.joints.0"."""
    return f"{parent}.{name}" if parent else str(name)


def members(obs: PyTree) -> Mapping[str, PyTree] | None:
    """The entries of a dictionary, or the fields of a named tuple or a dataclass. None for anything else."""
    if isinstance(obs, Mapping):
        return obs
    if isinstance(obs, tuple) and hasattr(obs, "_fields"):
        return dict(zip(obs._fields, obs, strict=True))
    if dataclasses.is_dataclass(obs):
        return {field.name: getattr(obs, field.name) for field in dataclasses.fields(obs)}
    return None


def entries(obs: PyTree, key: str = WHOLE, known: Collection[str] = ()) -> Iterator[tuple[str, PyTree]]:
    """The arrays of a nested observation, by key. An entry whose key is `known` counts as one array."""
    named = members(obs)
    if key in known or (named is None and not isinstance(obs, tuple | list)):
        if obs is not None:
            yield key, obs
        return
    if named is None or (isinstance(obs, tuple) and joined(key, 0) in known):
        named = {str(index): entry for index, entry in enumerate(obs)}
    for name, entry in named.items():
        yield from entries(entry, joined(key, name), known)


class OneHot:
    """Encodes an integer, or an array of them, as a one-hot vector for each, end to end."""

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        self._low, self._high = np.asarray(low), np.asarray(high)
        ranges = [np.arange(a, b + 1) for a, b in zip(self._low.flat, self._high.flat, strict=True)]
        self._values = np.concatenate(ranges)
        self._owners = np.repeat(np.arange(len(ranges)), list(map(len, ranges)))
        self.shape, self.size = self._low.shape, len(self._values)

    def __call__(self, flat: Vector) -> Vector:
        return (flat[..., self._owners] == self._values).astype(np.float32)

    def require_known(self, label: str, given: float | np.generic | np.ndarray) -> None:
        if not np.all((self._low <= given) & (given <= self._high) & (np.floor(given) == given)):
            raise ValueError(f"{label} must be a whole number from {self._low} to {self._high}, not {given}.")


class Packer:
    """Takes one observation or a batch. `parts` and `choices` are a `Spec`'s."""

    def __init__(self, parts: Mapping[str, tuple[int, ...]] | None, choices: Choices | None) -> None:
        self._one_hots = {key: OneHot(**bounds) for key, bounds in (choices or {}).items()}
        self._shapes = {key: tuple(shape) for key, shape in (parts or {}).items()}
        self._sizes = {key: math.prod(shape) for key, shape in self._shapes.items()}
        for key, one_hot in self._one_hots.items():
            self._shapes[key], self._sizes[key] = one_hot.shape, one_hot.size

    def __call__(self, obs: PyTree, xp: ModuleType = np, *, strict: bool = True) -> PyTree:
        """`xp` is NumPy or `jax.numpy`. Privileged entries may be missing, and count as zero.

        Unless it is `strict`, so does an integer out of range, as a step count may be at an episode's end.
        """
        raw = {key: x for key, x in entries(obs, known=self._shapes) if key in self._shapes}
        missing = [key for key in self._shapes if key not in raw and not is_privileged(key)]
        if missing:
            raise ValueError(f"The observation lacks {missing}.")
        given = {key: xp.asarray(raw[key]) for key in self._shapes if key in raw}
        batch = next(x.shape[: max(x.ndim - len(self._shapes[key]), 0)] for key, x in given.items())
        pieces = [
            self._flat(key, raw[key] if strict else None, given[key], batch)
            if key in raw
            else xp.zeros((*batch, size))
            for key, size in self._sizes.items()
        ]
        # JAX would join int32 and float16 as float16, in which 70,000 is infinite.
        if xp is not np and any(piece.dtype != np.uint8 for piece in pieces):
            pieces = [piece.astype(float) for piece in pieces]
        return xp.concatenate(pieces, -1)

    def _flat(self, key: str, raw: object, array: Vector, batch: tuple[int, ...]) -> Vector:
        label, shape = entry_label(key), self._shapes[key]
        if array.shape != batch + shape:
            raise ValueError(f"{label} must have the shape {batch + shape}, not {array.shape}.")
        flat = array.reshape(*batch, math.prod(shape))
        one_hot = self._one_hots.get(key)
        if one_hot is None:
            return flat
        if isinstance(raw, int | float | np.generic | np.ndarray):  # JAX's arrays may have no values yet
            one_hot.require_known(label, raw)
        return one_hot(flat)


class MaskPacker:
    """Flattens an observation, once `pack` has joined it, and puts its mask after it.

    `counts` has the number of choices in each part of the action.
    """

    def __init__(self, pack: Packer | None, shape: tuple[int, ...], counts: tuple[int, ...]) -> None:
        self._pack, self._shape, self._counts = pack, shape, counts
        self.all_legal = np.ones(sum(counts), bool)

    def __call__(
        self, obs: PyTree, xp: ModuleType = np, mask: PyTree = None, *, strict: bool = True
    ) -> PyTree:
        if mask is None:
            mask = (members(obs) or {}).get(MASK)
        if mask is None:
            raise ValueError(f"The {MASK} is missing. In this environment, every observation comes with one.")
        x = self._pack(obs, xp, strict=strict) if self._pack else xp.asarray(obs)
        batch = x.shape[: max(x.ndim - len(self._shape), 0)]
        if x.shape != batch + self._shape:
            raise ValueError(f"The observation must have the shape {self._shape}, not {x.shape}.")
        parts = list(_arrays_in(mask, xp))
        counts = self._counts if len(parts) > 1 else [sum(self._counts)]
        found = [(part.shape[: len(batch)], math.prod(part.shape[len(batch) :])) for part in parts]
        if found != [(batch, count) for count in counts]:
            each = f", for each of the {batch} observations" if batch else ""
            raise ValueError(
                f"The {MASK} must have an entry for each of the {' + '.join(map(str, self._counts))} "
                f"choices{each}, not the shape {' and '.join(str(part.shape) for part in parts)}."
            )
        flat = [(part != 0).astype(x.dtype) for part in parts]
        return xp.concatenate([each.reshape(*batch, -1) for each in (x, *flat)], -1)


def _arrays_in(mask: PyTree, xp: ModuleType) -> Iterator[PyTree]:
    """A mask's parts, which may be in nested tuples or lists. A list of plain values is one part."""
    if isinstance(mask, Mapping):
        raise ValueError(f"The {MASK} must be an array or a tuple of them, and not a dictionary.")
    if isinstance(mask, tuple | list) and any(
        isinstance(x, tuple) or (hasattr(x, "shape") and x.shape) for x in mask
    ):
        for part in mask:
            yield from _arrays_in(part, xp)
    else:
        yield xp.asarray(mask)
