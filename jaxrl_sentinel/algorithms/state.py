"""What goes into a training step and what comes out, for every algorithm."""

from collections import OrderedDict
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from jaxrl_sentinel.algorithms.axis import AXIS as AXIS
from jaxrl_sentinel.rl.counter import Counter
from jaxrl_sentinel.sentinel.audit.check import Check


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


class Local(NamedTuple):
    """The usual form of `State.local`. Every leaf has a row for each environment."""

    episodes: Any
    """`Episodes`, or None if the environments run on the host."""
    keys: PRNGKeyArray
    carry: Any = ()
    """The policy's. On the host, the actor keeps it."""
    buffer: Any = ()
    """The algorithm's, from `Algorithm.init_buffer`."""


class State(NamedTuple):
    """Everything that training carries from one update to the next.

    Args:
        learner: the parameters, the optimiser's state and the like. It is the same on every device.
        counters: of updates, steps and faults. They are the same on every device.
        local: the environments, their random keys, the policy's carries and any replay buffer. Every leaf is
            split over the devices along its leading axis.

    Example:
        >>> import jax
        >>> from jaxrl_sentinel.algorithms.state import AXIS, State
        >>> specs = State(learner=jax.P(), counters=jax.P(), local=jax.P(AXIS))  # for jax.shard_map
    """

    learner: Any
    counters: Counters
    local: Any

    @property
    def replicated(self) -> "State":
        """The state without `local`, which is the part that `js.audit` should find equal on all devices."""
        return self._replace(local=None)


class Tally(NamedTuple):
    """The episodes that ended during an update, on all devices."""

    ended: UInt32[Array, ""]
    quarantined: UInt32[Array, ""]
    finished: UInt32[Array, ""]
    """Those that ran their full course, or broke. The sums are over these."""
    total_reward: Float[Array, ""]
    total_length: Float[Array, ""]
    dropped: UInt32[Array, ""] | None = None
    metrics: Float[Array, "2 M"] | None = None
    """For each of the environment's own metrics: its sum over those episodes, and how many had a value."""


class Diagnostics(NamedTuple):
    """What `learn` may return in place of plain metrics, so that a fault is traced to one of its stages."""

    metrics: dict[str, Float[Array, ""]]
    """Already averaged over the devices."""
    stages: OrderedDict[str, Any]
    """The `nonfinite_sum` of each stage's result on this device, in order. All must be zero."""
    fingerprints: OrderedDict[str, UInt32[Array, "*repeats"]]
    """The `fingerprint` of each stage that all devices must agree on, in order. Only a replay computes it."""
    signs: dict[str, Any] = {}  # noqa: RUF012
    """From `algorithms.signs`, for the warnings about a sick run. They are the same on every device."""


class Proposal(NamedTuple):
    """An update that has not been checked yet, with what is needed to check it."""

    learner: Any
    local: Any
    tally: Tally
    diagnostics: Diagnostics
    environment: Any
    """The `nonfinite_sum` of what the environments gave, before quarantine hid it."""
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
    nonfinite_sum: Float[Array, ""]
    """Non-finite if anything was, even a value that was quarantined. It trips `jax.debug_nans`."""
    signs: dict[str, Any] = {}  # noqa: RUF012

    @property
    def applied(self) -> Array:
        return self.before.ok & self.after.ok

    @property
    def residue(self) -> Array:
        """Another name for `nonfinite_sum`, which released programs may use."""
        return self.nonfinite_sum
