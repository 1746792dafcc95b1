"""What goes into a training step and what comes out, for every algorithm."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxrl_sentinel.algorithms.axis import AXIS as AXIS
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.rl.statistics import Counter
from jaxrl_sentinel.sentinel.audit import Check


class Counters(NamedTuple):
    updates: Counter
    """Attempted, so skipped ones count too."""
    env_steps: Counter
    skipped: Counter
    skipped_in_a_row: UInt32[Array, ""]
    quarantined: Counter
    quarantine_rate: Float[Array, ""]
    """The share of recent episodes that ended in quarantine."""
    left_out: dict[str, Counter]
    """For each kind in `Algorithm.tolerates`."""

    @classmethod
    def zero(cls, kinds: Iterable[str] = ()) -> Self:
        none = Counter.of()
        return cls(none, none, none, jnp.uint32(0), none, jnp.float32(0), dict.fromkeys(kinds, none))


class Tolerance(NamedTuple):
    """A kind of non-finite value that an algorithm leaves out of its update, so that it can go on."""

    subject: Callable[[int], str]
    """For a count, the start of a sentence that ends in "not finite"."""
    handling: str
    """A sentence that says what is done with them."""
    limit: str
    """The setting that says how many are too many."""
    stage: str
    """The stage at which an update with too many is rejected."""


class Local(NamedTuple):
    """The usual form of `State.local`. Every leaf has a row for each environment."""

    episodes: PyTree
    """`Episodes`, or None if the environments run on the host."""
    keys: PRNGKeyArray
    carry: PyTree = ()
    """The policy's. On the host, the actor keeps it."""
    buffer: PyTree = ()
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

    learner: PyTree
    counters: Counters
    local: PyTree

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
    left_out: dict[str, UInt32[Array, ""]] = {}  # noqa: RUF012
    metrics: Float[Array, "2 M"] | None = None
    """For each of the environment's own metrics: its sum over those episodes, and how many had a value."""
    no_choice: Int[Array, "2"] | None = None
    """With masks: the first environment that had to act with no legal action, and its step; or else -1."""


class Diagnostics(NamedTuple):
    """What `learn` may return in place of plain metrics, so that a fault is traced to one of its stages."""

    metrics: dict[str, Float[Array, ""]]
    """Already averaged over the devices."""
    stages: OrderedDict[str, PyTree]
    """The `nonfinite_sum` of each stage's result on this device, in order. All must be zero."""
    fingerprints: OrderedDict[str, UInt32[Array, "*repeats"]]
    """The `fingerprint` of each stage that all devices must agree on, in order. Only a replay computes it."""
    signs: dict[str, PyTree] = {}  # noqa: RUF012
    """From `algorithms.signs`, for the warnings about a sick run. They are the same on every device."""


class Proposal(NamedTuple):
    """An update that has not been checked yet, with what is needed to check it."""

    learner: PyTree
    local: PyTree
    tally: Tally
    diagnostics: Diagnostics
    environment: PyTree
    """The `nonfinite_sum` of what the environments gave, before quarantine hid it."""
    left_out: dict[str, PyTree] = {}  # noqa: RUF012
    """For each kind in `Algorithm.tolerates`, the `nonfinite_sum` of the values that were left out."""


class Update(NamedTuple):
    """The record of one step. Every device holds the same, unless `learner` has diverged."""

    before: Check
    """Of the state that the step was given."""
    after: Check
    """Of the stages, and of the proposed learner."""
    environment: Check
    left_out: dict[str, Check]
    learner: PyTree
    """As proposed, whether or not it was applied."""
    metrics: dict[str, Float[Array, ""]]
    tally: Tally
    nonfinite_sum: Float[Array, ""]
    """Non-finite if anything was, even a value that was quarantined. It trips `jax.debug_nans`."""
    signs: dict[str, PyTree] = {}  # noqa: RUF012

    @property
    def applied(self) -> Array:
        return self.before.ok & self.after.ok
