"""What an algorithm learns from an episode that blew up: its sound steps, and that a blow-up does not pay.

A simulator gives huge values before it gives infinite ones. So the steps that lead up to the break are *wild*
for as long as their observation or reward lies far outside the range of the other episodes, or is growing out
of it. The first of them began in a sound state, and is charged for the blow-up. The rest are left out.

The charged step leads back to its own observation, as a truncation, and its reward is minus what a horizon of
steps usually earns or costs. So it is worth less than carrying on, whatever the sign of the rewards and
whatever the algorithm. It costs about as much as an ordinary termination, so a rare one adds little noise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.rollout import Batch, Experience
from jaxrl_sentinel.envs.rarely import rarely
from jaxrl_sentinel.envs.rows import keep_rows, select_rows
from jaxrl_sentinel.rl.spikes import ABSURD, Range, usual_range

_RECENT = 0.01
"""The share of episodes in quarantine above which a wild end of a rollout is taken for a blow-up to come."""
_GROWING = 1.5
"""The factor by which a runaway grows in a step, at least."""


class _Verdict(NamedTuple):
    lost: Bool[Array, "T B"]
    charged: Bool[Array, "T B"]
    cost: Float[Array, ""]


def apply(experience: Experience, horizon: Array | float, recent_rate: Float[Array, ""]) -> Batch:
    """The batch to learn from. In a run with no blow-up, its valid steps are exactly as they were given."""
    batch, broken = experience.batch, experience.broken
    blows_up = (experience.tally.quarantined > 0) | (recent_rate > _RECENT)
    never = jnp.zeros_like(broken)
    unharmed = _Verdict(never, never, jnp.zeros((), batch.reward.dtype))
    lost, charged, cost = rarely(blows_up, lambda: _judge(batch, broken, horizon), unharmed)
    valid = batch.valid & (charged | ~lost)
    if len(batch.next_obs_tail) == len(valid):
        obs, tail = keep_rows(valid, (batch.obs, select_rows(charged, batch.obs, batch.next_obs_tail)))
    else:  # as on the host, the step after an episode's end holds the observation that it ended in
        whole = jnp.concatenate([batch.obs, batch.next_obs_tail])
        whole = select_rows(jnp.pad(charged, ((1, 0), (0, 0))), jnp.roll(whole, 1, axis=0), whole)
        whole = keep_rows(jnp.pad(valid, ((0, 1), (0, 0))) | jnp.pad(valid, ((1, 0), (0, 0))), whole)
        obs, tail = whole[:-1], whole[-1:]
    reward = jnp.where(charged, -cost, batch.reward)
    sample, log_prob, reward, carry = keep_rows(valid, (batch.sample, batch.log_prob, reward, batch.carry))
    terminated, truncated = batch.terminated & ~lost, (batch.truncated & ~lost) | charged
    return Batch(obs, sample, log_prob, reward, tail, terminated, truncated, valid, carry)


def _judge(batch: Batch, broken: Bool[Array, "T B"], horizon: Array | float) -> _Verdict:
    ended = batch.ended | broken
    obs, next_obs = (x.astype(batch.reward.dtype) for x in (batch.obs, batch.next_obs))
    # A time limit or the rollout's end may come before the NaN.
    unseen = batch.truncated.at[-1].set(True) & ~batch.terminated & batch.valid

    # Where most episodes blow up, most steps are wild. So the range is taken from the likeliest to be sound.
    size, next_size = (_excess(x, Range(0 * x, 0 * x)) for x in (obs, next_obs))
    swells = next_size > _GROWING * size
    usual = batch.valid & ~broken
    for likely_sound in (
        next_size < ABSURD,
        ~_leading_to(broken | (unseen & swells), swells & ~ended),
        ~_leading_to(broken, ~ended),
    ):
        are_enough = 10 * lax.psum((usual & likely_sound).sum(), AXIS) >= lax.psum(usual.sum(), AXIS)
        usual &= likely_sound | ~are_enough
    obs_range, reward_range = (usual_range(x, usual, AXIS)[1] for x in (obs, batch.reward))
    reward_range = reward_range.widened()
    before, after = _excess(obs, obs_range.widened()), _excess(next_obs, obs_range.widened())
    # A runaway counts from its first step. A value function that is fitted to states on the way diverges.
    leaves_the_range = swells & (_excess(next_obs, obs_range) > 0)
    wild = (after > 0) | leaves_the_range | (_excess(batch.reward, reward_range) > 0)

    # The rewards on the way to an unseen NaN must not be paid. It is charged once it has grown twice running.
    grows = after > _GROWING * before
    lost = _leading_to(broken | (unseen & grows), wild & ~ended)
    grew = lost & grows & (before > 0)
    runs_away = _leading_to(grew & jnp.pad(grew & ~ended, ((1, 0), (0, 0)))[:-1], wild & ~ended)
    is_first = lost & ~jnp.pad(lost & ~ended, ((1, 0), (0, 0)))[:-1] & (before == 0) & batch.valid
    acted = _is_finite((batch.sample, batch.log_prob, batch.carry))
    charged = is_first & acted & (_leading_to(broken, wild & ~ended) | runs_away)

    sound = batch.valid & ~lost
    count = jnp.maximum(lax.psum(sound.sum(), AXIS), 1)
    limit = jnp.maximum(reward_range.size, ABSURD)  # so that a glitch is not multiplied
    reward = jnp.clip(batch.reward, -limit, limit)
    usual_size = lax.psum((jnp.abs(reward) / count).sum(where=sound), AXIS)
    worst = lax.pmax((-reward).max(where=sound, initial=0), AXIS)
    cost = jnp.minimum(horizon * usual_size + worst, jnp.finfo(worst.dtype).max)
    return _Verdict(lost, charged, jnp.where(cost > 0, cost, 1).astype(batch.reward.dtype))


def _leading_to(ends: Bool[Array, "T B"], through: Bool[Array, "T B"]) -> Bool[Array, "T B"]:
    """The steps that are `ends`, and the unbroken stretch of steps `through` which each was reached."""

    def look_back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        now = step[0] | (later & step[1])
        return now, now

    return lax.scan(look_back, jnp.zeros_like(ends[0]), (ends, through), reverse=True)[1]


def _excess(x: Float[Array, "T B *entries"], limits: Range) -> Float[Array, "T B"]:
    """How far the furthest entry lies outside its limits. A NaN is infinitely far."""
    beyond = jnp.where(jnp.isnan(x), jnp.inf, jnp.maximum(x - limits.high, limits.low - x))
    return beyond.max(range(2, x.ndim), initial=0) if x.ndim > 2 else jnp.maximum(beyond, 0)


def _is_finite(tree: tuple[Array, ...]) -> Bool[Array, "T B"]:
    return jnp.stack([jnp.isfinite(x).all(range(2, x.ndim)) for x in jax.tree.leaves(tree)]).all(0)
