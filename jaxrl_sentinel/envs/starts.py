"""Where the start of each new episode comes from. A reset can cost as much as hundreds of steps.

fresh    `reset` runs when an episode ends, for the environments whose episode it was.
ahead    A device holds as many spare starts as it has environments, and any of those may take one. When they
         run out, all are replaced. That suits an accelerator, where a few resets take as long as thousands.
cached   Each environment goes back to the same start, as in Brax's and Playground's wrappers.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.rarely import rarely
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
    """Whether the start has to be replaced before it is taken."""
    keys: PRNGKeyArray
    """What the start was made from or, if it is stale, what it will be replaced from."""
    age: Int[Array, "B"]
    """Steps since all the environments were last reset together."""

    def take_unused(
        self, needed: Bool[Array, "B"], keys: PRNGKeyArray, reset: Reset
    ) -> tuple["Spare", Start, PRNGKeyArray]:
        """Gives each row that `needed` marks a start that nobody has had, with the key that it came from."""
        spare = self._replaced_if(needed.sum() > (~self.stale).sum(), lambda: reset(self.keys))
        (unused,) = jnp.nonzero(~spare.stale, size=len(needed))
        rows = unused[jnp.cumsum(needed) - 1]
        taken = ~spare.stale & (jnp.cumsum(~spare.stale) <= needed.sum())
        return spare._expired(taken, keys), jax.tree.map(lambda x: x[rows], spare.start), spare.keys[rows]

    def take_own(
        self, anew: Bool[Array, "B"], keys: PRNGKeyArray, reset: Reset
    ) -> tuple["Spare", Start, PRNGKeyArray]:
        """Gives each row its own start again, after replacing those that `anew` marks."""
        old = self._expired(anew, keys)
        spare = old._replaced_if(anew.any(), lambda: reset_rows(reset, anew, old.keys, old.start))
        return spare, spare.start, spare.keys

    def _expired(self, mask: Bool[Array, "B"], keys: PRNGKeyArray) -> "Spare":
        return self._replace(stale=self.stale | mask, keys=select_rows(mask, keys, self.keys))

    def _replaced_if(self, condition: Bool[Array, ""], draw: Callable[[], Start]) -> "Spare":
        return rarely(condition, lambda: self._replace(start=draw(), stale=self.stale & False), self)


def reset_rows(reset: Reset, mask: Bool[Array, "B"], keys: PRNGKeyArray, others: Start) -> Start:
    """`reset(keys)` where `mask` is true, and `others` elsewhere. On a CPU, the rest are not computed."""
    if jax.default_backend() != "cpu" or len(mask) <= _FEW_ENVIRONMENTS:
        return select_rows(mask, reset(keys), others)
    (rows,) = jnp.nonzero(mask, size=len(mask))

    def reset_one(i: Array, starts: Start) -> Start:
        drawn = reset(keys[rows[i]][None])
        return jax.tree.map(lambda x, one: x.at[rows[i]].set(one[0]), starts, drawn)

    return lax.fori_loop(0, mask.sum(), reset_one, others)
