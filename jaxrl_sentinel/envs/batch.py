"""Many environments side by side, with a time limit, automatic resets and quarantine."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs import lanes
from jaxrl_sentinel.envs.base import Env
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.envs.kept_steps import Keeper, KeptSteps
from jaxrl_sentinel.envs.rarely import can_branch_in_a_rollout, rarely
from jaxrl_sentinel.envs.rows import finite_rows, keep_rows, select_rows
from jaxrl_sentinel.envs.starts import Spare, Start, reset_rows
from jaxrl_sentinel.sentinel.endless import allowance
from jaxrl_sentinel.sentinel.probe import probe

_BESIDE_THE_STEP = 0.005
"""The `allowance` of the policy and the bookkeeping in one step of a rollout: some 500 operations."""


class MetricSums(NamedTuple):
    """The environment's own `M` metrics, each summed over an episode."""

    total: Float[Array, "*B M"]
    known: Bool[Array, "*B M"]
    """False once a term was not finite. The total is then zero, so that the state stays finite."""

    def add(self, terms: Float[Array, "*B M"]) -> "MetricSums":
        total = self.total + terms
        known = self.known & jnp.isfinite(total)
        return MetricSums(jnp.where(known, total, 0), known)


class Episodes(NamedTuple):
    """The episodes under way. Lengths count the simulator's steps, so a repeated action counts each time."""

    state: PyTree
    obs: Float[Array, "B *observation"]
    length: Int[Array, "B"]
    total_reward: Float[Array, "B"]
    limit: Int[Array, "B"]
    """The length at which the episode is truncated."""
    metric_sums: MetricSums | None = None
    spare: Spare | None = None
    start_key: UInt32[Array, "B *key"] | None = None
    """The raw key of the episode's reset. It is there only with `kept_steps` or cached starts."""
    kept_steps: KeptSteps | None = None


class Outcome(NamedTuple):
    """What a step led to, before any reset."""

    obs: Float[Array, "B *observation"]
    reward: Float[Array, "B"]
    terminated: Bool[Array, "B"]
    truncated: Bool[Array, "B"]
    broken: Bool[Array, "B"]
    """An observation or the reward was not finite."""
    finished: Bool[Array, "B"]
    """The episode ran its full course, or broke. One that was cut short says nothing of the return."""
    length: Int[Array, "B"]
    total_reward: Float[Array, "B"]
    earlier_reward: Float[Array, "B"]
    """The total before this step, which is what the episode earned if this step's reward is not finite."""
    metric_sums: MetricSums | None

    @property
    def ended(self) -> Bool[Array, "B"]:
        return self.terminated | self.truncated | self.broken


class EnvBatch:
    def __init__(self, env: Env, episode_length: int) -> None:
        self.env, self.episode_length = CheckedEnv.of(env), episode_length
        self.keeper = Keeper(self.env) if self.env.rules.keeps_steps else None

    def mapped(self, fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """`fn`, which is the environment's `reset` or `step`, for many at once."""
        return self.env.vmap(fn)

    def reset(self, keys: PRNGKeyArray) -> Episodes:
        start, resets = self._draw(keys), self.env.rules.resets
        spare = Spare(start, jnp.full(len(keys), resets == "ahead"), keys, jnp.zeros(len(keys), jnp.int32))
        kept = self.keeper.nothing(jax.random.key_data(keys)) if self.keeper else None
        return self._begin(start, keys)._replace(spare=None if resets == "fresh" else spare, kept_steps=kept)

    def stagger(self, episodes: Episodes) -> Episodes:
        """Cuts these episodes short at evenly spread times, so that later ones do not run in lockstep.

        Otherwise every batch would show one stretch of an episode, and the policy would forget the rest.
        """
        count = len(episodes.limit)
        even = jnp.arange(1, count + 1) / count * self.episode_length
        limits = jnp.ceil(even * (1 - 1e-6))  # not 7.0000001
        return episodes._replace(limit=limits.astype(jnp.int32))

    def prepare(self, episodes: Episodes, length: int) -> Episodes:
        """Draws the starts for a rollout of this `length`, which then needs no branch for a costly reset."""
        spare, steps = episodes.spare, length * self.env.rules.action_repeat
        if spare is None or self._resets_in_the_step:
            return episodes
        if self.env.rules.resets == "cached":
            spare = spare._replace(stale=spare.stale | self._is_due(episodes, within=steps))
            wanted = spare.stale.any()
        else:
            time_outs = (episodes.length + steps >= episodes.limit).sum()
            wanted = spare.stale.any() & (2 * (spare.stale.sum() + time_outs) > len(spare.stale))
        return episodes._replace(spare=rarely(wanted, functools.partial(spare.renewed, self._draw), spare))

    def carried(self, episodes: Episodes) -> Episodes:
        """For a loop to carry. In lanes, a state with the environments first is transposed at every step."""
        return episodes._replace(state=lanes.to_last(episodes.state)) if self.env.in_lanes else episodes

    def restored(self, carried: Episodes) -> Episodes:
        return carried._replace(state=lanes.to_first(carried.state)) if self.env.in_lanes else carried

    def step(self, episodes: Episodes, actions: Array, keys: PRNGKeyArray) -> tuple[Episodes, Outcome]:
        """Steps every environment. Those whose episode ends begin another, with `keys` for any reset."""
        state, step = self.mapped(self.env.step)(episodes.state, actions)
        obs, reward = probe((step.obs, step.reward), "simulator")
        after = self._advanced(episodes._replace(state=state, obs=obs, kept_steps=None), reward, step.metrics)
        timed_out = step.terminated & jax.vmap(self.env.timed_out, axis_size=len(obs))(state)
        terminated = step.terminated & ~timed_out
        broken = ~(finite_rows(episodes.obs) & finite_rows(obs) & finite_rows(after.total_reward))
        outcome = Outcome(
            obs=obs,
            reward=reward,
            terminated=terminated,
            truncated=((after.length >= after.limit) | timed_out | self._is_due(after)) & ~terminated,
            broken=broken,
            finished=step.terminated | (after.length >= self.episode_length) | broken,
            length=after.length,
            total_reward=after.total_reward,
            earlier_reward=episodes.total_reward,
            metric_sums=after.metric_sums,
        )
        after = self._restart_if_ended(after, outcome, keys)
        if self.keeper and episodes.kept_steps:
            kept = self.keeper.updated(episodes.kept_steps, episodes, actions, state, broken)
            after = after._replace(kept_steps=kept)
        return after, outcome

    @functools.cached_property
    def _resets_in_the_step(self) -> bool:
        """With `ahead`, that holds for a reset which is cheap enough to run at every step."""
        if self.env.rules.resets != "ahead":
            return self.env.rules.resets == "fresh"
        reset, step = (allowance(traced.jaxpr) for traced in (self.env.traced_reset, self.env.traced_step))
        return reset <= step * self.env.rules.action_repeat / 2 + _BESIDE_THE_STEP

    def _draw(self, keys: PRNGKeyArray) -> Start:
        state, first = self.mapped(self.env.reset)(keys)
        return state, first.obs

    def _begin(self, start: Start, keys: PRNGKeyArray) -> Episodes:
        count, dtype, names = len(start[1]), self.env.dtype, self.env.metric_names
        zeros, shape = jnp.zeros(count, jnp.int32), (count, len(names))
        sums = MetricSums(jnp.zeros(shape, dtype), jnp.ones(shape, bool)) if names else None
        episodes = Episodes(*start, zeros, jnp.zeros(count, dtype), zeros + self.episode_length, sums)
        remembers = self.keeper or self.env.rules.resets == "cached"
        return episodes._replace(start_key=jax.random.key_data(keys) if remembers else None)

    def _advanced(self, episodes: Episodes, reward: Array, metrics: dict[str, Array]) -> Episodes:
        sums, spare, steps = episodes.metric_sums, episodes.spare, self.env.rules.action_repeat
        terms = [lax.stop_gradient(metrics[name]) for name in self.env.metric_names]
        return episodes._replace(
            length=episodes.length + steps,
            total_reward=episodes.total_reward + reward,
            metric_sums=sums and sums.add(jnp.stack(terms, axis=-1)),
            spare=spare and spare._replace(age=spare.age + steps),
        )

    def _is_due(self, episodes: Episodes, within: int = 0) -> Bool[Array, "B"]:
        """Whether it is time for every environment to begin from a new cached start."""
        if episodes.spare is None or self.env.rules.reset_every is None:
            return jnp.zeros(len(episodes.length), bool)
        return episodes.spare.age + within >= self.env.rules.reset_every

    def _restart_if_ended(self, after: Episodes, outcome: Outcome, keys: PRNGKeyArray) -> Episodes:
        if not can_branch_in_a_rollout():
            return self._restart(after, outcome, keys)
        held = self.carried(after)

        def restart() -> Episodes:
            return self.carried(self._restart(self.restored(held), outcome, keys))

        return self.restored(rarely(outcome.ended.any(), restart, held))

    def _restart(self, after: Episodes, outcome: Outcome, keys: PRNGKeyArray) -> Episodes:
        ended, due, spare = outcome.ended, self._is_due(after), after.spare
        cached = self.env.rules.resets == "cached"
        if spare is None or self._resets_in_the_step:
            nothing = jax.tree.map(jnp.zeros_like, (after.state, after.obs))
            start = reset_rows(self._draw, ended, keys, nothing)
        else:
            spare, rows = spare.own_rows(outcome.broken, keys) if cached else spare.unused_rows(ended, keys)
            start, keys = jax.tree.map(lambda x: x[rows], (spare.start, spare.keys))
            spare = spare._replace(age=keep_rows(~due, spare.age))
        as_before = cached & ~(outcome.broken | due)
        if after.start_key is not None:  # zeros are from a checkpoint that did not hold it
            as_before &= (after.start_key == jax.random.key_data(keys)).all(1) | ~after.start_key.any(1)
        # No gradient passes from one episode to the next.
        state = jax.vmap(self.env.restart)(
            lax.stop_gradient(after.state), start[0], as_before, outcome.broken
        )
        begun, left = self._begin((state, start[1]), keys), after.limit - after.length
        # An episode that was cut short by `reset_every` hands on its time limit, so they stay staggered.
        begun = begun._replace(limit=jnp.where(due & (left > 0), left, begun.limit))
        return select_rows(ended, begun, after._replace(spare=None))._replace(spare=spare)
