"""A replay buffer with a ring for each environment, so that what is drawn does not depend on the devices."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.rows import keep_rows


class Transitions(NamedTuple):
    obs: Float[Array, "*N observation"]
    action: Float[Array, "*N A"]
    """In [-1, 1]."""
    reward: Float[Array, "*N"]
    next_obs: Float[Array, "*N observation"]
    terminated: Bool[Array, "*N"]
    valid: Bool[Array, "*N"]


class Replay(NamedTuple):
    """Every leaf has a row for each of `B` environments."""

    ring: Transitions
    position: Int[Array, "B"]
    """Where the next trajectory goes."""
    filled: Int[Array, "B"]

    @classmethod
    def empty(cls, spec: Spec, length: int) -> Self:
        """One environment's."""
        obs, flags = (
            jnp.zeros((length, *spec.observation_shape), spec.observation_dtype),
            jnp.zeros(length, bool),
        )
        action, reward = jnp.zeros((length, spec.action_size), jnp.float32), jnp.zeros(length, jnp.float32)
        return cls(Transitions(obs, action, reward, obs, flags, flags), *jnp.zeros(2, jnp.int32))

    def add(self, batch: Batch) -> "Replay":
        """The ring's length must be a multiple of the batch's."""
        new = Transitions(
            batch.obs, jnp.tanh(batch.sample), batch.reward, batch.next_obs, batch.terminated, batch.valid
        )
        # What is not finite would stay long after the update that it spoiled.
        new = keep_rows(batch.valid & jnp.isfinite(new.action).all(-1), new)
        return jax.vmap(Replay._add_one, in_axes=(0, 1))(self, new)

    def draw(self, keys: PRNGKeyArray, count: int) -> Transitions:
        """`count` transitions from each environment, as `[B × count]`."""

        def from_one(replay: Replay, key: PRNGKeyArray) -> Transitions:
            rows = jax.random.randint(key, (count,), 0, replay.filled)
            return jax.tree.map(lambda x: x[rows], replay.ring)

        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), jax.vmap(from_one)(self, keys))

    def _add_one(self, new: Transitions) -> "Replay":
        length, steps = len(self.ring.valid), len(new.valid)

        def written(old: Array, rows: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(old, rows.astype(old.dtype), self.position, 0)

        return Replay(
            ring=jax.tree.map(written, self.ring, new),
            position=(self.position + steps) % length,
            filled=jnp.minimum(self.filled + steps, length),
        )
