"""Collects experience: from environments on the device, or from the trajectories of those on the host."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.policy import Policy, reset_carries
from jaxrl_sentinel.algorithms.state import Local, Tally
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.base import is_per_step
from jaxrl_sentinel.envs.batch import EnvBatch, Outcome
from jaxrl_sentinel.envs.host.trajectories import Trajectories
from jaxrl_sentinel.envs.rows import finite_rows
from jaxrl_sentinel.sentinel.audit import nonfinite_sum


class Batch(NamedTuple):
    """One device's experience for an update. Arrays start with `[T, B]`: steps, then environments.

    Args:
        obs: the observation that the policy acted on.
        sample: what the policy chose. It is the action, unless `Policy.act_with_log_prob` gives another form.
        log_prob: the log-probability of `sample`, if the policy gives one.
        reward: the reward for the step. For a step that blew the simulator up, it is a cost.
        next_obs_tail: the last rows of `next_obs`, where they may differ from the `obs` of the step after.
        terminated: the episode ended by itself with this step.
        truncated: a time limit or a blow-up cut the episode here, so its value should be bootstrapped.
        valid: false for a step that must be left out of the loss, such as a wild one after a blow-up.
            Whatever was not finite in it is zero.
        carry: the policy's carry before the step.
        buffer: what `Algorithm.store` returned for this batch. Its leaves start with `[B]`.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> def td_errors(value, batch: js.Batch):
        ...     target = batch.reward + 0.99 * jnp.where(batch.terminated, 0, value(batch.next_obs))
        ...     return jnp.where(batch.valid, target - value(batch.obs), 0)
    """

    obs: Float[Array, "T B *observation"]
    sample: Array
    log_prob: Float[Array, "T B"]
    reward: Float[Array, "T B"]
    next_obs_tail: Float[Array, "last B *observation"]
    terminated: Bool[Array, "T B"]
    truncated: Bool[Array, "T B"]
    valid: Bool[Array, "T B"]
    carry: PyTree = ()
    buffer: PyTree = ()

    @property
    def next_obs(self) -> Float[Array, "T B *observation"]:
        """The observation that each step led to, before any reset."""
        return shifted(self.obs, self.next_obs_tail)

    @property
    def ended(self) -> Bool[Array, "T B"]:
        """Whether the step after this one is not its continuation, so that a return must stop here."""
        return self.terminated | self.truncated | ~self.valid


def shifted(before: Array, tail: Array) -> Array:
    """What holds after each step, from what held before each step and after the last few."""
    return jnp.concatenate([before[1 : 1 + len(before) - len(tail)], tail])


class Experience(NamedTuple):
    """A batch as the environments gave it, before quarantine."""

    batch: Batch
    broken: Bool[Array, "T B"]
    """The steps whose observation or reward was not finite."""
    tally: Tally
    nonfinite: PyTree
    """The `nonfinite_sum` of what the environments gave."""


class Steps(NamedTuple):
    """What a rollout records of each step. All but the last are as in `Batch`."""

    obs: Array
    sample: PyTree
    log_prob: PyTree
    carry: PyTree
    outcome: Outcome


def split_each(keys: PRNGKeyArray, count: int) -> PRNGKeyArray:
    """`[B]` keys to `[count, B]`. With a key for each environment, results do not depend on the devices."""
    return jax.vmap(lambda key: jax.random.split(key, count), out_axes=1)(keys)


def collect(envs: EnvBatch, policy: Policy, local: Local, length: int) -> tuple[Local, Experience]:
    """Takes `length` steps in each environment. It uses `local.keys` up, so the caller replaces them."""

    def advance(local: Local, keys: PRNGKeyArray) -> tuple[Local, Steps]:
        (action_keys, reset_keys), obs = keys, local.episodes.obs
        carry, action, sample, log_prob = jax.vmap(policy.act_with_log_prob)(local.carry, obs, action_keys)
        episodes, outcome = envs.step(envs.restored(local.episodes), action, reset_keys)
        after = local._replace(
            episodes=envs.carried(episodes), carry=reset_carries(policy, carry, outcome.ended)
        )
        return after, Steps(obs, sample, log_prob, local.carry, outcome)

    local = local._replace(episodes=envs.carried(envs.prepare(local.episodes, length)))
    keys = jax.vmap(split_each, (0, None))(split_each(local.keys, length), 2)
    local, steps = lax.scan(advance, local, keys)
    local = local._replace(episodes=envs.restored(local.episodes))
    experience, spec = as_experience(steps, envs.env.metric_names), envs.env.spec
    if spec.masked:
        is_sound = jax.vmap(finite_rows)(steps.obs)  # a NaN may empty a mask, and is quarantined
        no_choice = _first(spec.has_no_choice(steps.obs) & is_sound, steps.outcome.length - 1)
        experience = experience._replace(tally=experience.tally._replace(no_choice=no_choice))
    return local, experience


def _first(flags: Bool[Array, "T B"], steps: Int[Array, "T B"]) -> Int[Array, "2"]:
    """Over all devices, the lowest environment with a flag set, and the step of its first; or else -1."""
    row = flags.any(0).argmax()
    own = jnp.stack([lax.axis_index(AXIS) * flags.shape[1] + row, steps[flags[:, row].argmax(), row]])
    nobody = jnp.iinfo(own.dtype).max
    first = lax.pmin(jnp.where(flags.any(), own[0], nobody), AXIS)
    return lax.pmax(jnp.where(flags.any() & (own[0] == first), own, -1), AXIS)


def as_experience(steps: Steps, metric_names: Sequence[str]) -> Experience:
    obs, sample, log_prob, carry, outcome = steps
    ends, valid = (outcome.terminated, outcome.truncated), jnp.ones_like(outcome.broken)
    batch = Batch(obs, sample, log_prob, outcome.reward, outcome.obs, *ends, valid, carry)
    given = OrderedDict(
        obs=obs, next_obs=outcome.obs, reward=outcome.reward, total_reward=outcome.total_reward
    )
    return Experience(batch, outcome.broken, _tally(outcome, metric_names), nonfinite_sum(given))


def _tally(outcome: Outcome, metric_names: Sequence[str]) -> Tally:
    finished = outcome.finished
    earned = jnp.where(jnp.isfinite(outcome.total_reward), outcome.total_reward, outcome.earlier_reward)
    tally = Tally(
        ended=outcome.ended.sum(dtype=jnp.uint32),
        finished=finished.sum(dtype=jnp.uint32),
        quarantined=outcome.broken.sum(dtype=jnp.uint32),
        total_reward=jnp.where(finished, earned, 0).sum(),
        total_length=jnp.where(finished, outcome.length, 0).sum(dtype=jnp.float32),
    )
    sums = outcome.metric_sums
    if sums is not None:
        counted, per_step = finished[..., None] & sums.known, jnp.array(list(map(is_per_step, metric_names)))
        values = jnp.where(counted, sums.total / jnp.where(per_step, outcome.length[..., None], 1), 0)
        tally = tally._replace(metrics=jnp.stack([values, counted.astype(values.dtype)]).sum((1, 2)))
    return lax.psum(tally, AXIS)


def from_host(given: Trajectories) -> Experience:
    broken = ~(jnp.isfinite(given.reward) & jnp.isfinite(given.obs_nonfinite))
    ended = given.terminated | given.truncated | broken
    ends = given.terminated, given.truncated
    obs, last = given.obs[:-1], given.obs[-1:]
    batch = Batch(obs, given.sample, given.log_prob, given.reward, last, *ends, given.usable, given.carry)
    tally = Tally(
        ended=ended.sum(dtype=jnp.uint32),
        quarantined=broken.sum(dtype=jnp.uint32),
        finished=(given.length > 0).sum(dtype=jnp.uint32),
        total_reward=given.score.sum(),
        total_length=given.length.sum(dtype=jnp.float32),
    )
    return Experience(
        batch,
        broken,
        lax.psum(tally, AXIS),
        nonfinite_sum(OrderedDict(obs=given.obs_nonfinite, reward=given.reward)),
    )


def policy_lag(given: Trajectories) -> dict[str, Float[Array, ""]]:
    """Over the steps that are learned from."""
    lags = jnp.float32(jnp.where(given.usable, given.lag, 0))
    total, count = lax.psum(jnp.stack([lags.sum(), given.usable.sum(dtype=jnp.float32)]), AXIS)
    return {
        "policy_lag": total / jnp.maximum(count, 1),
        "policy_lag_max": lax.pmax(lags.max(), AXIS),
        "usable_share": count / (lags.size * lax.axis_size(AXIS)),
    }
