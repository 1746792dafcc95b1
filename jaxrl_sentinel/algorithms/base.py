"""The audited step, which every algorithm gets by saying how it proposes an update."""

import abc
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.algorithms.agent import Policy
from jaxrl_sentinel.algorithms.config import AlgorithmConfig
from jaxrl_sentinel.algorithms.state import AXIS, Counters, Proposal, State, Tally, Update
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.sentinel.audit.check import checks

_RECENT_EPISODES = 100


class Algorithm(abc.ABC):
    """Its learner has `params` and a `normalizer`, which are all that a policy needs."""

    def __init__(self, config: AlgorithmConfig, spec: Spec) -> None:
        self.config, self.agent = config, config.agent(spec)

    @property
    def steps_per_update(self) -> int:
        """Environment steps, over all devices."""
        return self.config.steps_per_update

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray) -> State:
        """The state for all devices together. It does not depend on how many there are."""

    @abc.abstractmethod
    def propose(self, state: State, batch: Any = None) -> Proposal:
        """One device's part of an update. `batch` is None unless the environments run on the host."""

    def policy(self, learner: Any) -> Policy:
        return self.agent.policy(learner.params, learner.normalizer)

    def warnings(self, metrics: Mapping[str, Any]) -> dict[str, str]:
        """What an update's metrics say is going wrong, by topic. The user hears of each topic once."""
        return {}

    def step(self, state: State, batch: Any = None) -> tuple[State, Update]:
        """One update, applied on every device or on none. Pure; map it over an axis named `AXIS`.

        The environments move on even when the update is dropped, so that the next one sees new data.
        """
        proposal = self.propose(state, batch)
        residues = jax.tree.leaves((proposal.stages, proposal.environment, proposal.dropped))
        before, after, environment, dropped = checks(
            AXIS,
            (state.replicated, None),
            (State(proposal.learner, None, None), proposal.stages),  # type: ignore[arg-type]
            (None, proposal.environment),
            (None, proposal.dropped),
        )
        update = Update(
            before=before,
            after=after,
            environment=environment,
            dropped=proposal.dropped and dropped,
            learner=proposal.learner,
            metrics=proposal.metrics,
            tally=proposal.tally,
            residue=lax.psum(jnp.array(residues).sum(), AXIS),
        )
        applied = update.applied
        learner = jax.tree.map(lambda new, old: jnp.where(applied, new, old), proposal.learner, state.learner)
        counters = _count(state.counters, self.steps_per_update, applied, proposal.tally)
        return State(learner, counters, proposal.local), update


def _count(counters: Counters, steps: int, applied: Array, tally: Tally) -> Counters:
    # A moving average over episodes, advanced by all of this update's episodes at once.
    kept = (1 - 1 / _RECENT_EPISODES) ** tally.ended.astype(jnp.float32)
    rate = kept * counters.quarantine_rate + (1 - kept) * tally.quarantined / jnp.maximum(tally.ended, 1)
    return Counters(
        updates=counters.updates.add(1),
        env_steps=counters.env_steps.add(steps),
        skipped=counters.skipped.add(~applied),
        skipped_in_a_row=jnp.where(applied, 0, counters.skipped_in_a_row + 1),
        quarantined=counters.quarantined.add(tally.quarantined),
        quarantine_rate=rate,
        dropped=None if counters.dropped is None else counters.dropped.add(tally.dropped),  # type: ignore[arg-type]
    )
