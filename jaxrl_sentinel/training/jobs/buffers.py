"""Keeps one copy of a replay buffer on the devices, though the loop holds the states of several updates.

Each update is given the buffer to overwrite. The state that had it keeps only the rows that were overwritten,
so its own buffer can be put together again, on the host, for a checkpoint or an incident.
"""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxrl_sentinel.algorithms.state import State, Update
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.training import devices


class Lost(RuntimeError):
    """The update that had the buffer failed."""


class Undo(NamedTuple):
    rows: Int[Array, "B T"]
    values: PyTree
    """Each leaf's values in those rows. A leaf with one number for each environment is kept whole."""

    @classmethod
    def of(cls, buffer: PyTree, rows: Int[Array, "B T"]) -> "Undo":
        take = jax.vmap(lambda own, rows: own[rows] if own.ndim else own)
        return cls(rows, jax.tree.map(lambda x: take(x, rows), buffer))

    def apply(self, buffer: PyTree) -> None:
        """To NumPy arrays, in place."""
        environments = np.indices(self.rows.shape, sparse=True)[:-1]  # and seeds, if they are stacked
        for leaf, values in zip(jax.tree.leaves(buffer), jax.tree.leaves(self.values), strict=True):
            leaf[(*environments, self.rows) if leaf.ndim >= self.rows.ndim else ...] = values


class _Version:
    """Stands for the buffer in a state. The newest holds it, and each older one holds an `Undo`."""

    def __init__(self, buffer: PyTree, lock: "threading.Lock") -> None:
        self.held = buffer
        self.next: _Version | None = None
        self.lock = lock  # a watchdog makes the update on another thread, and may give up waiting for it

    def onwards(self) -> list["_Version"]:
        return [self, *self.next.onwards()] if self.next else [self]


def of(state: State) -> PyTree:
    return getattr(state.local, "buffer", None)


def with_buffer(state: State, buffer: PyTree) -> State:
    return state._replace(local=state.local._replace(buffer=buffer))


def lent(state: State) -> State:
    """A state whose buffer `step` may overwrite. Read it, and those that follow from it, with `whole`."""
    return with_buffer(state, _Version(of(state), threading.Lock()))


def step(
    state: State,
    like: PyTree,
    undo_of: Callable[[PyTree], Undo],
    update: Callable[[PyTree], tuple[State, Update]],
) -> tuple[State, Update]:
    """`update` overwrites a buffer that is placed `like` so. Unless the state was `lent`, it gets a copy."""
    version = of(state)
    if not isinstance(version, _Version):
        return update(jax.tree.map(lambda x, like: _placed(x.copy(), like), version, like))
    with version.lock:
        assert version.next is None, "Only the newest state has a buffer to overwrite."
        buffer = jax.tree.map(_placed, version.held, like)
        undo = undo_of(buffer)
        result, record = update(buffer)
        version.held, version.next = undo, _Version(of(result), version.lock)
        return with_buffer(result, version.next), record


def whole(state: State) -> State:
    """`state` with its own buffer, on the host if it was lent. Every process must call this."""
    version = of(state)
    if not isinstance(version, _Version):
        return state
    try:
        with version.lock:
            *undos, buffer = jax.device_get(devices.gathered([each.held for each in version.onwards()]))
    except RuntimeError as error:
        raise Lost(str(error)) from error
    buffer = jax.tree.map(np.array, buffer) if undos else buffer
    for undo in reversed(undos):
        undo.apply(buffer)
    return with_buffer(state, buffer)


def given_back(state: State, like: PyTree) -> State:
    """The newest state, with its buffer on the devices."""
    version = of(state)
    if not isinstance(version, _Version):
        return state
    return with_buffer(state, jax.tree.map(_placed, version.held, like))


def move_to_host(state: State) -> None:
    """Makes room on the devices for an earlier state's buffer. Every process must call this."""
    if isinstance(of(state), _Version):
        newest = of(state).onwards()[-1]
        newest.held = of(whole(with_buffer(state, newest)))


def wait_for(state: State) -> None:
    while is_in_use(state):
        time.sleep(0.01)


def is_in_use(state: State) -> bool:
    """Whether `whole` would have to wait for an update."""
    version = of(state)
    if not isinstance(version, _Version):
        return False
    arrays = (x for x in jax.tree.leaves(version.onwards()[-1].held) if not isinstance(x, np.ndarray))
    return version.lock.locked() or not all(x.is_deleted() or x.is_ready() for x in arrays)


def _placed(leaf: jax.Array | np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    return devices.place(leaf, like.sharding) if isinstance(leaf, np.ndarray) else leaf
