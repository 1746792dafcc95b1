"""Sorts arrivals, which come in any order, into trajectories by `env_id`, and those into batches."""

import collections
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped
from numpy.typing import DTypeLike

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.host.pool import Arrival
from jaxrl_sentinel.errors import NoLegalAction


class Trajectories(NamedTuple):
    """Step `t` leads from `obs[t]` to `obs[t + 1]`, which is the true final one at an end.

    The arrays are NumPy's until the batch goes to the learner.
    """

    obs: Shaped[Array, "T+1 B *observation"]
    """One that was not finite has been zeroed."""
    obs_nonfinite: Float[Array, "T B"]
    """Zero, or a non-finite element of the observation that the step led to."""
    sample: Shaped[Array, "T B *action"]
    log_prob: Float[Array, "T B"]
    reward: Float[Array, "T B"]
    terminated: Bool[Array, "T B"]
    truncated: Bool[Array, "T B"]
    usable: Bool[Array, "T B"]
    """False for the step after an episode's end, and for one from too old a policy."""
    lag: Int[Array, "T B"]
    """The number of updates between the policy that acted and the one that learns."""
    length: Int[Array, "T B"]
    """Of the episode that is reported, at its last step. Zero at any other."""
    score: Float[Array, "T B"]
    """Likewise, its return."""
    carry: PyTree = ()
    """The policy's carry before each step."""

    @classmethod
    def blank(cls, spec: Spec, length: int, count: int, **examples: PyTree) -> "Trajectories":
        """All zeros. `examples` give the shapes and types of one step's `sample` or `carry`."""

        def steps(dtype: DTypeLike, *extra: int, rows: int = length) -> Array:
            return cast(Array, np.zeros((rows, count, *extra), dtype))

        return cls(
            obs=steps(spec.observation_dtype, *spec.packed_shape, rows=length + 1),
            sample=steps(spec.actions.dtype, *spec.actions.sample_shape),
            **{name: steps(np.float32) for name in ("obs_nonfinite", "log_prob", "reward", "score")},
            **{name: steps(bool) for name in ("terminated", "truncated", "usable")},
            **{name: steps(np.int32) for name in ("lag", "length")},
        )._replace(**jax.tree.map(lambda x: steps(x.dtype, *x.shape), examples))

    def select(self, which: np.ndarray | slice) -> "Trajectories":
        return jax.tree.map(lambda field: field[:, which], self)


def sanitized(spec: Spec, arrival: Arrival) -> tuple[Arrival, np.ndarray]:
    """The arrival in the learner's types, with non-finite observations zeroed, and its `obs_nonfinite`."""
    with np.errstate(over="ignore"):
        obs, reward = np.asarray(arrival.obs, spec.observation_dtype), np.asarray(arrival.reward, np.float32)
    nonfinite = np.zeros(len(obs), np.float32)
    if obs.dtype.kind == "f" and not np.isfinite(obs).all():
        rows = obs.reshape(len(obs), -1)
        broken = ~np.isfinite(rows).all(1)
        nonfinite[broken] = rows[broken, np.isfinite(rows[broken]).argmin(1)]
        obs = np.where(broken[:, None], 0, rows).reshape(obs.shape)
    return arrival._replace(obs=obs, reward=reward), nonfinite


class Assembler:
    """Call `arrived` and `acted` in turn. Policies and batches are both numbered from 0, by their update."""

    def __init__(
        self, spec: Spec, num_envs: int, length: int, batch_size: int, max_lag: int, **examples: PyTree
    ) -> None:
        self._spec, self._length, self._batch_size, self._max_lag = spec, length, batch_size, max_lag
        self.num_envs = num_envs
        # Until a batch is taken, `lag` holds the number of the policy.
        self._open = Trajectories.blank(spec, length, num_envs, **examples)
        self._whole: collections.deque[Trajectories] = collections.deque()
        self._waiting = self._taken = 0
        # A first observation arrives as a step that is about to be overwritten.
        self._cursor = np.full(num_envs, -1)
        self._resetting = np.ones(num_envs, bool)
        self._score, self._steps = np.zeros(num_envs), np.zeros(num_envs, np.int32)

    def arrived(self, arrival: Arrival) -> tuple[np.ndarray, np.ndarray]:
        """Returns the observations to act on, and which environments broke and must be restarted."""
        arrival, nonfinite = sanitized(self._spec, arrival)
        ids, into = arrival.env_id, self._open
        time, real = self._cursor[ids], ~self._resetting[ids]
        broken = ~(np.isfinite(arrival.reward) & np.isfinite(nonfinite))
        finished = arrival.over | broken
        earned = np.where(real & np.isfinite(arrival.reward), arrival.score, 0)
        score, steps = self._score[ids] + earned, self._steps[ids] + real

        at = time, ids
        into.obs[time + 1, ids], into.obs_nonfinite[at] = arrival.obs, nonfinite
        into.reward[at] = arrival.reward
        into.terminated[at], into.truncated[at], into.usable[at] = arrival.terminated, arrival.truncated, real
        into.score[at], into.length[at] = np.where(finished, score, 0), steps * finished

        self._score[ids], self._steps[ids] = np.where(finished, 0, score), steps * ~finished
        self._resetting[ids] = arrival.terminated | arrival.truncated | broken
        if self._spec.masked:
            for stuck in ids[self._spec.has_no_choice(arrival.obs) & ~self._resetting[ids]]:
                raise NoLegalAction(int(stuck), int(self._steps[stuck]))
        self._cursor[ids] = time + 1
        full = np.sort(ids[time + 1 == self._length])
        if len(full):
            self._whole.append(into.select(full))
            self._waiting += len(full)
            into.obs[0, full], self._cursor[full] = into.obs[-1, full], 0
        return arrival.obs, broken

    def acted(
        self, env_id: np.ndarray, sample: np.ndarray, log_prob: np.ndarray, policy: int, carry: PyTree = ()
    ) -> None:
        at, into = (self._cursor[env_id], env_id), self._open
        into.sample[at], into.log_prob[at], into.lag[at] = sample, log_prob, policy
        jax.tree.map(lambda field, rows: field.__setitem__(at, rows), into.carry, carry)

    @property
    def ready(self) -> bool:
        return self._waiting >= self._batch_size

    def take(self) -> Trajectories:
        """The trajectories that were completed first."""
        parts, needed = [], self._batch_size
        while needed:
            part = self._whole.popleft()
            if part.reward.shape[1] > needed:
                self._whole.appendleft(part.select(slice(needed, None)))
            parts.append(part.select(slice(needed)))
            needed -= min(needed, part.reward.shape[1])
        batch = jax.tree.map(lambda *fields: np.concatenate(fields, axis=1), *parts)
        lag = self._taken - batch.lag
        self._waiting, self._taken = self._waiting - self._batch_size, self._taken + 1
        return batch._replace(lag=lag, usable=batch.usable & (lag <= self._max_lag))
