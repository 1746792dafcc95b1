"""Many environments side by side, with a time limit, automatic resets and quarantine."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_sentinel.envs.base import Env
from jaxrl_sentinel.sentinel.probe import probe


class Episodes(NamedTuple):
    """The episodes under way."""

    state: Any
    obs: Float[Array, "B *observation"]
    length: Int[Array, "B"]
    total_reward: Float[Array, "B"]
    limit: Int[Array, "B"]
    """The length at which the episode is truncated."""


class Outcome(NamedTuple):
    """What a step led to, before any reset."""

    obs: Float[Array, "B *observation"]
    reward: Float[Array, "B"]
    terminated: Bool[Array, "B"]
    truncated: Bool[Array, "B"]
    broken: Bool[Array, "B"]
    """An observation or the reward was not finite."""
    length: Int[Array, "B"]
    total_reward: Float[Array, "B"]

    @property
    def ended(self) -> Bool[Array, "B"]:
        return self.terminated | self.truncated | self.broken


@dataclasses.dataclass(frozen=True)
class EnvBatch:
    env: Env
    episode_length: int

    def mapped(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, which is the environment's `reset` or `step`, for many at once."""
        return getattr(self.env, "vmap", jax.vmap)(fn)

    def reset(self, keys: PRNGKeyArray) -> Episodes:
        state, first = self.mapped(self.env.reset)(keys)
        zeros = jnp.zeros(len(keys), jnp.int32)
        return Episodes(state, first.obs, zeros, jnp.zeros_like(first.reward), zeros + self.episode_length)

    def stagger(self, episodes: Episodes) -> Episodes:
        """Cuts these episodes short at evenly spread times, so that later ones do not run in lockstep.

        Otherwise every batch would show one stretch of an episode, and the policy would forget the rest.
        """
        count = len(episodes.limit)
        limits = jnp.ceil(
            jnp.arange(1, count + 1) / count * self.episode_length * (1 - 1e-6)
        )  # not 7.0000001
        return episodes._replace(limit=limits.astype(jnp.int32))

    def step(self, episodes: Episodes, actions: Array, keys: PRNGKeyArray) -> tuple[Episodes, Outcome]:
        """Steps every environment. Those whose episode ends start afresh, in all their state, from `keys`."""
        state, step = self.mapped(self.env.step)(episodes.state, actions)
        obs, reward = probe((step.obs, step.reward), "simulator")
        after = Episodes(state, obs, episodes.length + 1, episodes.total_reward + reward, episodes.limit)
        outcome = Outcome(
            obs=obs,
            reward=reward,
            terminated=step.terminated,
            truncated=(after.length >= after.limit) & ~step.terminated,
            broken=~(finite_rows(episodes.obs) & finite_rows(obs) & finite_rows(after.total_reward)),
            length=after.length,
            total_reward=after.total_reward,
        )
        # A reset can cost as much as a step, so it is skipped unless some episode has ended.
        ended = outcome.ended
        return lax.cond(
            ended.any(), lambda: select_rows(ended, self.reset(keys), after), lambda: after
        ), outcome


def finite_rows(x: Array) -> Bool[Array, "B"]:
    return jnp.isfinite(x).all(range(1, x.ndim))


def select_rows(mask: Bool[Array, "*B"], chosen: Any, others: Any) -> Any:
    """`where` over the leading axes of two pytrees. Multiplying by the mask instead would keep a NaN."""

    def select(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(mask, range(mask.ndim, a.ndim)), a, b)

    return jax.tree.map(select, chosen, others)


def keep_rows(mask: Bool[Array, "*B"], tree: Any) -> Any:
    """`tree` with zeros in the rows where `mask` is false."""
    return select_rows(mask, tree, jax.tree.map(jnp.zeros_like, tree))
