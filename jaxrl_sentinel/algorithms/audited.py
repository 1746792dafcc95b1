"""Checks a proposed update on the devices, and applies it only if it is finite and all of them agree."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrl_sentinel.algorithms.axis import AXIS, average
from jaxrl_sentinel.algorithms.state import Counters, Diagnostics, Proposal, State, Tally, Update
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.sentinel.audit import checks, nonfinite_sum

_RECENT_EPISODES = 100


def learned(result: Any) -> tuple[PyTree, Diagnostics]:
    """What `Algorithm.learn` returned, with plain metrics turned into `Diagnostics`."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Diagnostics):
        return result
    learner, own = with_metrics(result, "learn", "the learner")
    losses = OrderedDict((name, value) for name, value in own.items() if name.endswith("loss"))
    return learner, Diagnostics(average(own), nonfinite_sum(losses), OrderedDict())


def with_metrics(result: Any, method: str, first: str) -> tuple[PyTree, dict[str, Array]]:
    """The pair that a user's method returned, with each metric as one float: its mean."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise UsageError(f"{method} must return a pair: {first}, and a dictionary of metrics.")
    return result[0], {str(name): jnp.mean(jnp.asarray(value)) for name, value in result[1].items()}


def apply_if_sound(state: State, proposal: Proposal, steps: int) -> tuple[State, Update]:
    require_same_layout("learner", state.learner, proposal.learner)
    stages = proposal.diagnostics.stages
    before, after, environment, *left_out = checks(
        AXIS,
        (state.replicated, None),
        (State(proposal.learner, None, None), stages),  # type: ignore[arg-type]
        (None, proposal.environment),
        *((None, sums) for sums in proposal.left_out.values()),
    )
    sums = jax.tree.leaves((stages, proposal.environment, proposal.left_out))
    update = Update(
        before=before,
        after=after,
        environment=environment,
        left_out=dict(zip(proposal.left_out, left_out, strict=True)),
        learner=proposal.learner,
        metrics=proposal.diagnostics.metrics,
        tally=proposal.tally,
        nonfinite_sum=lax.psum(jnp.array(sums).sum(), AXIS),
        signs=proposal.diagnostics.signs,
    )
    applied = update.applied
    learner = jax.tree.map(lambda new, old: jnp.where(applied, new, old), proposal.learner, state.learner)
    return State(learner, count(state.counters, steps, applied, proposal.tally), proposal.local), update


def count(counters: Counters, steps: int, applied: Array, tally: Tally) -> Counters:
    # A moving average over episodes, advanced by all of this update's episodes at once.
    kept = (1 - 1 / _RECENT_EPISODES) ** tally.ended.astype(jnp.float32)
    rate = kept * counters.quarantine_rate + (1 - kept) * tally.quarantined / jnp.maximum(tally.ended, 1)
    return Counters(
        updates=counters.updates.add(1),
        env_steps=counters.env_steps.add(steps),
        skipped=counters.skipped.add(~applied),
        skipped_in_a_row=jnp.where(applied, 0, counters.skipped_in_a_row + 1),
        quarantined=counters.quarantined.add(tally.quarantined),
        quarantine_rate=jnp.minimum(rate, 1),  # or rounding would pass a limit of 1
        left_out={kind: so_far.add(tally.left_out[kind]) for kind, so_far in counters.left_out.items()},
    )


def require_same_layout(name: str, before: PyTree, after: PyTree) -> None:
    def layout(tree: PyTree) -> set[str]:
        return {
            f"{name}{jax.tree_util.keystr(keys)} {jnp.result_type(x)}{list(jnp.shape(x))}"
            for keys, x in jax.tree.leaves_with_path(tree)
        }

    old, new = layout(before), layout(after)
    if old != new:
        raise UsageError(
            f"An update must keep the {name}'s structure, shapes and types. It was given "
            f"{min(old - new, default='no more')}, and returned {min(new - old, default='no more')}."
        )
