"""Collects experience from on-device environments, and quarantines what went non-finite."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrl_sentinel.algorithms.state import AXIS, Tally
from jaxrl_sentinel.envs.batch import EnvBatch, Episodes, Outcome, only
from jaxrl_sentinel.rl.distributions import Distribution
from jaxrl_sentinel.sentinel.audit.fingerprint import nonfinite_sum


class Batch(NamedTuple):
    """Transitions, `[T, B]` first."""

    obs: Float[Array, "T B *observation"]
    sample: Array
    log_prob: Float[Array, "T B"]
    reward: Float[Array, "T B"]
    next_obs: Float[Array, "last B *observation"]
    """Where the last steps led, before any reset. Any earlier step led to the `obs` of the one after it."""
    terminated: Bool[Array, "T B"]
    truncated: Bool[Array, "T B"]
    valid: Bool[Array, "T B"]
    """False for transitions that are to be left out. Whatever was not finite in them is zero."""


class Experience(NamedTuple):
    """A batch after quarantine, with the `nonfinite_sum` of what the environments gave before it."""

    batch: Batch
    tally: Tally
    residue: Any


class Local(NamedTuple):
    """The part of the state that is split over the devices."""

    episodes: Any
    """`Episodes`, or None if the environments run on the host."""
    keys: PRNGKeyArray

    @classmethod
    def start(cls, envs: EnvBatch, key: PRNGKeyArray, count: int) -> Self:
        keys, reset_keys = split_each(jax.random.split(key, count), 2)
        return cls(envs.stagger(envs.reset(reset_keys)), keys)


def split_each(keys: PRNGKeyArray, count: int) -> PRNGKeyArray:
    """`[B]` keys to `[count, B]`. With a key for each environment, results do not depend on the devices."""
    return jax.vmap(lambda key: jax.random.split(key, count), out_axes=1)(keys)


def collect(
    envs: EnvBatch, episodes: Episodes, act: Callable[[Array], Distribution], keys: PRNGKeyArray, length: int
) -> tuple[Episodes, Experience]:
    """Takes `length` steps in each environment."""

    def advance(
        episodes: Episodes, keys: PRNGKeyArray
    ) -> tuple[Episodes, tuple[Array, Array, Array, Outcome]]:
        action_keys, reset_keys = split_each(keys, 2)
        distribution = act(episodes.obs)
        sample = jax.vmap(lambda one, key: one.sample(key))(distribution, action_keys)
        after, outcome = envs.step(episodes, distribution.action(sample), reset_keys)
        return after, (episodes.obs, sample, distribution.log_prob(sample), outcome)

    episodes, steps = lax.scan(advance, episodes, split_each(keys, length))
    return episodes, screen(*steps, envs.episode_length)


def screen(obs: Array, sample: Any, log_prob: Any, outcome: Outcome, episode_length: int) -> Experience:
    """Blanks the episodes that broke, and counts those that ended."""
    valid = ~doomed(outcome.broken, outcome.ended)
    batch = Batch(
        obs, sample, log_prob, outcome.reward, outcome.obs, outcome.terminated, outcome.truncated, valid
    )
    given = OrderedDict(
        obs=obs, next_obs=outcome.obs, reward=outcome.reward, total_reward=outcome.total_reward
    )
    return Experience(only(valid, batch), _tally(outcome, episode_length), nonfinite_sum(given))


def doomed(broken: Bool[Array, "T B"], ended: Bool[Array, "T B"]) -> Bool[Array, "T B"]:
    """Every step of an episode that broke. A simulator gives huge values before it gives infinite ones."""

    def look_back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        broken, ended = step
        lost = broken | (later & ~ended)
        return lost, lost

    return lax.scan(look_back, jnp.zeros_like(broken[0]), (broken, ended), reverse=True)[1]


def _tally(outcome: Outcome, episode_length: int) -> Tally:
    """Episodes that staggering cut short say nothing about the return, so they have not finished."""
    finished = (outcome.terminated | (outcome.length == episode_length)) & ~outcome.broken
    tally = Tally(
        ended=outcome.ended.sum(dtype=jnp.uint32),
        finished=finished.sum(dtype=jnp.uint32),
        quarantined=outcome.broken.sum(dtype=jnp.uint32),
        total_reward=jnp.where(finished, outcome.total_reward, 0).sum(),
        total_length=jnp.where(finished, outcome.length, 0).sum(dtype=jnp.float32),
    )
    return lax.psum(tally, AXIS)
