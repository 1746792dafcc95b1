"""What goes into a training step and what comes out, for every algorithm."""

from collections import OrderedDict
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from jaxrl_sentinel.rl.counter import Counter
from jaxrl_sentinel.sentinel.audit.check import Check

AXIS = "devices"
"""The name of the mapped axis that steps are written against."""


class Counters(NamedTuple):
    updates: Counter
    """Attempted, so skipped ones count too."""
    env_steps: Counter
    skipped: Counter
    skipped_in_a_row: UInt32[Array, ""]
    quarantined: Counter
    quarantine_rate: Float[Array, ""]
    """The share of recent episodes that ended in quarantine."""
    dropped: Counter | None = None
    """Environments' gradients that were not finite, for an algorithm that has one for each."""

    @classmethod
    def zero(cls) -> Self:
        return cls(Counter.of(), Counter.of(), Counter.of(), jnp.uint32(0), Counter.of(), jnp.float32(0))


class State(NamedTuple):
    """Everything that training carries from one update to the next."""

    learner: Any
    """Parameters, optimiser and normaliser. Replicated."""
    counters: Counters
    """Replicated."""
    local: Any
    """Environments and their keys. Every leaf is split over the devices along its leading axis."""

    @property
    def replicated(self) -> "State":
        return self._replace(local=None)


class Tally(NamedTuple):
    """The episodes that ended during an update, on all devices."""

    ended: UInt32[Array, ""]
    quarantined: UInt32[Array, ""]
    finished: UInt32[Array, ""]
    """Those that ran their full course. The sums are over these."""
    total_reward: Float[Array, ""]
    total_length: Float[Array, ""]
    dropped: UInt32[Array, ""] | None = None


class Proposal(NamedTuple):
    """An update that has not been checked yet, with the evidence to check it by."""

    learner: Any
    local: Any
    metrics: dict[str, Float[Array, ""]]
    tally: Tally
    stages: OrderedDict[str, Any]
    """The `nonfinite_sum` of each stage's result on this device, in order. Any but zero rejects the update."""
    environment: Any
    """The `nonfinite_sum` of what the environments gave, before quarantine hid it."""
    trail: OrderedDict[str, UInt32[Array, "*repeats"]]
    """The `fingerprint` of each stage that all devices must agree on, in order. Only a replay computes it."""
    dropped: Any = None
    """The `nonfinite_sum` of the environments' own gradients, before the non-finite ones were dropped."""


class Update(NamedTuple):
    """The record of one step. Every device holds the same, unless `learner` has diverged."""

    before: Check
    """Of the state that the step was given."""
    after: Check
    """Of the stages, and of the proposed learner."""
    environment: Check
    dropped: Check | None
    learner: Any
    """As proposed, whether or not it was applied."""
    metrics: dict[str, Float[Array, ""]]
    tally: Tally
    residue: Float[Array, ""]
    """Non-finite if anything was, even a value that was quarantined. It trips `jax.debug_nans`."""

    @property
    def applied(self) -> Array:
        return self.before.ok & self.after.ok
