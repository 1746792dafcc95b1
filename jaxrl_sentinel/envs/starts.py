"""Where the start of each new episode comes from. A reset can cost as much as hundreds of steps.

fresh    `reset` runs when an episode ends. An accelerator runs it at every step, so that it need not branch.
ahead    Like fresh if a reset is cheap. Otherwise a device holds as many spare starts as it has environments,
         and any of those may take one. They are replaced between rollouts.
cached   Each environment goes back to the same start, as in Brax's and Playground's wrappers.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.rarely import can_branch_in_a_rollout
from jaxrl_sentinel.envs.rows import select_rows

Resets = Literal["fresh", "ahead", "cached"]

Start = tuple[PyTree, Array]
"""A state and its observation, for each of several environments."""

_FEW_ENVIRONMENTS = 16

Reset = Callable[[PRNGKeyArray], Start]


class Spare(NamedTuple):
    """The starts that are held for later episodes."""

    start: Start
    stale: Bool[Array, "B"]
    """Whether the start is used up, and waits to be replaced."""
    keys: PRNGKeyArray
    """What the start was made from."""
    age: Int[Array, "B"]
    """Steps since all the environments were last reset together."""

    def unused_rows(self, needed: Bool[Array, "B"], keys: PRNGKeyArray) -> tuple["Spare", Int[Array, "B"]]:
        """For each environment that `needed` marks, a start that nobody has had, for as long as they last."""
        (unused,), rank = jnp.nonzero(~self.stale, size=len(needed)), jnp.cumsum(needed) - 1
        rows = jnp.where(rank < (~self.stale).sum(), unused[rank], _any_rows(keys))
        return self._replace(stale=self.stale | (jnp.cumsum(~self.stale) <= needed.sum())), rows

    def own_rows(self, spoiled: Bool[Array, "B"], keys: PRNGKeyArray) -> tuple["Spare", Int[Array, "B"]]:
        """Each environment's own start. One whose start is `spoiled` borrows others until it is replaced."""
        stale = self.stale | spoiled
        return self._replace(stale=stale), jnp.where(stale, _any_rows(keys), jnp.arange(len(keys)))

    def renewed(self, reset: Reset) -> "Spare":
        """With new starts in place of the stale ones."""
        keys = jax.vmap(lambda key: jax.random.fold_in(key, 2**31))(self.keys)
        start, keys = select_rows(self.stale, (reset(keys), keys), (self.start, self.keys))
        return Spare(start, jnp.zeros_like(self.stale), keys, self.age)


def _any_rows(keys: PRNGKeyArray) -> Int[Array, "B"]:
    return jax.vmap(lambda key: jax.random.bits(key, dtype="uint32") % len(keys))(keys).astype(jnp.int32)


def reset_rows(reset: Reset, mask: Bool[Array, "B"], keys: PRNGKeyArray, others: Start) -> Start:
    """`reset(keys)` where `mask` is true, and `others` elsewhere. On a CPU, the rest are not computed."""
    if not can_branch_in_a_rollout() or len(mask) <= _FEW_ENVIRONMENTS:
        return select_rows(mask, reset(keys), others)
    (rows,) = jnp.nonzero(mask, size=len(mask))

    def reset_one(i: Array, starts: Start) -> Start:
        drawn = reset(keys[rows[i]][None])
        return jax.tree.map(lambda x, one: x.at[rows[i]].set(one[0]), starts, drawn)

    return lax.fori_loop(0, mask.sum(), reset_one, others)
