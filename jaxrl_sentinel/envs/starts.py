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

_RESETS_AT_ONCE_ON_A_CPU = 8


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
    count = len(mask)
    if jax.default_backend() != "cpu" or count <= 2 * _RESETS_AT_ONCE_ON_A_CPU:
        return select_rows(mask, reset(keys), others)

    def reset_some(progress: tuple[Array, Start]) -> tuple[Array, Start]:
        waiting, starts = progress
        (rows,) = jnp.nonzero(waiting, size=_RESETS_AT_ONCE_ON_A_CPU, fill_value=count)
        drawn = reset(keys[jnp.minimum(rows, count - 1)])
        starts = jax.tree.map(lambda x, some: x.at[rows].set(some, mode="drop"), starts, drawn)
        return waiting.at[rows].set(False, mode="drop"), starts

    return lax.while_loop(lambda progress: progress[0].any(), reset_some, (mask, others))[1]
