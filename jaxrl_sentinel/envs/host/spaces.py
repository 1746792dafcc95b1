"""Reads Gymnasium's spaces, which EnvPool uses too."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import TypeGuard

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.packing import WHOLE, entry_label, is_mask, joined, require_unprivileged
from jaxrl_sentinel.errors import UsageError

MOST_CHOICES = 4096
"""An integer with more values than this is read as a number, because its one-hot vector would be too long."""

_Choices = spaces.Discrete | spaces.MultiDiscrete
_Usable = spaces.Box | spaces.MultiBinary | _Choices
_SIDE_OF_AN_IMAGE = 36


def read(
    name: str, observations: spaces.Space, actions: spaces.Space, reads_masks: bool = True
) -> tuple[Spec, tuple[str, ...]]:
    """The spec, and notes for the user on entries that the networks do not get as they are."""
    entries, spec = _entries(name, observations), _for_actions(name, actions)
    masked = reads_masks and spec.discrete and any(map(is_mask, entries))
    entries = {key: space for key, space in entries.items() if not (masked and is_mask(key))}
    usable = {key: space for key, space in entries.items() if isinstance(space, _Usable)}
    _require_something_to_see(name, entries, usable)
    choices = {key: _bounds(space) for key, space in usable.items() if _is_one_hot(space)}
    parts = {key: _shape(space) for key, space in usable.items()}
    bytes_only = all(isinstance(x, spaces.Box) and x.dtype == np.uint8 for x in usable.values())
    spec = spec._replace(
        masked=masked,
        observation_shape=parts.get(WHOLE, (sum(map(math.prod, parts.values())),)),
        observation_dtype="uint8" if bytes_only else "float32",
        parts=None if WHOLE in parts else parts,
        choices=choices or None,
    )
    return spec, tuple(filter(None, (_note(key, space) for key, space in entries.items())))


def _leaves(space: spaces.Space, key: str = WHOLE) -> Iterator[tuple[str, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(inner, joined(key, name))
    else:
        yield key, space


def _entries(name: str, observations: spaces.Space) -> dict[str, spaces.Space]:
    twice = [key for key, count in Counter(key for key, _ in _leaves(observations)).items() if count > 1]
    if twice:
        raise UsageError(f"Two entries of {name}'s observation are both called {twice[0]!r}. Rename one.")
    return dict(sorted(_leaves(observations)))


def _require_something_to_see(name: str, entries: dict[str, spaces.Space], usable: Collection[str]) -> None:
    if not usable:
        kinds = " and ".join(sorted({type(space).__name__ for space in entries.values()})) or "empty"
        raise UsageError(
            f"{name} has {kinds} observations. The policy needs a Box, Discrete, MultiDiscrete or "
            "MultiBinary, alone or in a Dict or Tuple."
        )
    require_unprivileged(usable)


def _counts(space: _Choices) -> np.ndarray:
    return np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)


def _is_one_hot(space: spaces.Space) -> TypeGuard[_Choices]:
    return isinstance(space, _Choices) and _counts(space).max() <= MOST_CHOICES


def _bounds(space: _Choices) -> dict[str, ArrayLike]:
    low = np.asarray(space.start, np.int64)
    return {"low": low.tolist(), "high": (low + _counts(space) - 1).tolist()}


def _shape(space: spaces.Space) -> tuple[int, ...]:
    return (int(_counts(space).sum()),) if _is_one_hot(space) else tuple(map(int, space.shape or ()))


def _note(key: str, space: spaces.Space) -> str | None:
    label = entry_label(key)
    if not isinstance(space, _Usable):
        return f"{label} is left out, because the networks cannot read a {type(space).__name__} space."
    if isinstance(space, _Choices) and not _is_one_hot(space):
        return f"{label} has {_counts(space).max():,} values, so it is read as a number, and not as one-hot."
    if key and space.dtype == np.uint8 and sum(side >= _SIDE_OF_AN_IMAGE for side in _shape(space)) >= 2:
        return f"{label} is an image. The default network flattens it; for convolutions, pass your own."
    return None


def _for_actions(name: str, actions: spaces.Space) -> Spec:
    if isinstance(actions, spaces.Discrete):
        first, count = int(actions.start), int(actions.n)
        return Spec((), count, True, low=first, high=first + count - 1)
    if isinstance(actions, spaces.MultiBinary):
        actions = spaces.MultiDiscrete(np.full(actions.shape, 2))
    if isinstance(actions, spaces.MultiDiscrete):
        low, high = actions.start.tolist(), (actions.start + actions.nvec - 1).tolist()
        return Spec((), tuple(actions.nvec.ravel().tolist()), True, low=low, high=high)
    if not isinstance(actions, spaces.Box) or not np.issubdtype(actions.dtype, np.floating):
        raise UsageError(
            f"{name} has the actions {actions}. Only Discrete, MultiDiscrete, MultiBinary and a Box of "
            "floats are supported."
        )
    if not (np.abs([actions.low, actions.high]) < 1e30).all():
        raise UsageError(f"{name} has the actions {actions}. The policy needs finite bounds to scale to.")
    low, high = (np.float32(bound).tolist() for bound in (actions.low, actions.high))
    return Spec((), actions.low.size, False, low=low, high=high)
