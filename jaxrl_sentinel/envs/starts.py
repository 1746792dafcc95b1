"""Where the start of each new episode comes from. A reset can cost as much as hundreds of steps.

fresh    `reset` runs when an episode ends, for the environments whose episode it was.
ahead    Each environment holds its next start. Once one needs a start that it has used, all the used ones
         are replaced together. That suits an accelerator, where a few resets take as long as thousands.
cached   Each environment goes back to the same start, as in Brax's and Playground's wrappers.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxrl_sentinel.envs.rows import select_rows

Resets = Literal["fresh", "ahead", "cached"]

Start = tuple[Any, Array]
"""A state and its observation, for each of several environments."""

_FEW_ENVIRONMENTS = 16


class Spare(NamedTuple):
    """The start that each environment holds for its next episode."""

    start: Start
    stale: Bool[Array, "B"]
    """Whether the start has to be replaced before it is taken."""
    keys: PRNGKeyArray
    """What a stale start is replaced from, so that it does not matter when that happens."""
    age: Int[Array, "B"]
    """Steps since all the environments were last reset together."""

    def expired(self, mask: Bool[Array, "B"], keys: PRNGKeyArray) -> "Spare":
        return self._replace(stale=self.stale | mask, keys=select_rows(mask, keys, self.keys))

    def ready_for(self, needed: Bool[Array, "B"], reset: Callable[[PRNGKeyArray], Start]) -> "Spare":
        def replaced() -> Spare:
            start = reset_rows(reset, self.stale, self.keys, self.start)
            return self._replace(start=start, stale=jnp.zeros_like(self.stale))

        return lax.cond((needed & self.stale).any(), replaced, lambda: self)


def reset_rows(
    reset: Callable[[PRNGKeyArray], Start], mask: Bool[Array, "B"], keys: PRNGKeyArray, others: Start
) -> Start:
    """`reset(keys)` where `mask` is true, and `others` elsewhere. On a CPU, the rest are not computed."""
    if jax.default_backend() != "cpu" or len(mask) <= _FEW_ENVIRONMENTS:
        return select_rows(mask, reset(keys), others)
    (rows,) = jnp.nonzero(mask, size=len(mask))

    def reset_one(i: Array, starts: Start) -> Start:
        drawn = reset(keys[rows[i]][None])
        return jax.tree.map(lambda x, one: x.at[rows[i]].set(one[0]), starts, drawn)

    return lax.fori_loop(0, mask.sum(), reset_one, others)
