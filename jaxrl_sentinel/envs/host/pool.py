"""The protocol for pools of environments, and the checks that stand between a policy and native code."""

from typing import NamedTuple, Protocol

import numpy as np

from jaxrl_sentinel.envs.base import Spec


class Arrival(NamedTuple):
    """The latest step of some environments. Every field has a row for each."""

    env_id: np.ndarray
    obs: np.ndarray
    """With the spec's shape. A dictionary, a tuple or a discrete observation has been packed."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    score: np.ndarray
    """The reward that is reported, which Atari's `reward_clip` leaves as it is."""
    over: np.ndarray
    """The episode that is reported has ended. For the learner, Atari ends one with each life."""


class Pool(Protocol):
    """An environment's first arrival holds its first observation, and is not a transition.

    Neither is the arrival after an episode's end or a restart: its action was ignored.
    """

    def receive(self) -> Arrival: ...

    def send(self, env_id: np.ndarray, actions: np.ndarray, restart: np.ndarray) -> None:
        """Answers an arrival. Where `restart` is set, the episode is abandoned."""

    def frame(self) -> np.ndarray:
        """A picture of the first environment, in a pool from `open_for_rendering`."""

    def close(self) -> None:
        """Releases what the pool holds. Only the thread that steps it may call this."""

    def kill(self) -> None:
        """Ends any processes. Another thread may call this while a step is stuck."""


class Task(Protocol):
    """What pools are made from."""

    spec: Spec
    batch_size: int | None
    """How many environments a training pool returns at a time. With None, all of them."""

    def open(self, size: int, seed: int, training: bool) -> Pool:
        """Environment `i` gets `seed + i`. A pool for evaluation is synchronous, and plays whole games."""

    def open_for_rendering(self, seed: int) -> Pool:
        """One environment, as for evaluation, that can be drawn."""


def pool_seed(seed: int, updates: int, training: bool) -> int:
    """Far apart for any two runs or resumptions. Training and evaluation draw from separate ranges."""
    drawn = int(np.random.SeedSequence([seed, updates]).generate_state(1)[0])
    return drawn % 2**29 + (0 if training else 2**30)


class ActionCheck:
    """EnvPool validates nothing: a wrong action, count or id ends the process with a segmentation fault."""

    def __init__(self, spec: Spec, size: int) -> None:
        self._low, self._high = (np.asarray(bound, np.float32) for bound in (spec.low, spec.high))
        self._kinds, self._size = spec.actions.dtype_kinds, size

    def __call__(self, env_id: np.ndarray, actions: np.ndarray) -> None:
        shape = (len(env_id), *self._low.shape)
        if actions.shape != shape:
            raise ValueError(f"Actions must have the shape {shape}, not {actions.shape}.")
        if actions.dtype.kind not in self._kinds:
            raise ValueError(f"Actions cannot have the type {actions.dtype}.")
        within = (self._low <= actions) & (actions <= self._high)
        if not within.all():  # false for a NaN
            raise ValueError(f"The action {actions[~within][0]} is not from {self._low} to {self._high}.")
        if env_id.min() < 0 or env_id.max() >= self._size:
            raise ValueError(f"The pool has {self._size} environments, so {env_id} cannot be their ids.")
