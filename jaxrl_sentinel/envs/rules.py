"""How the trainer steps and restarts an environment, beyond what its `reset` and `step` say."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrl_sentinel.envs.base import TimeStep
from jaxrl_sentinel.envs.starts import Resets

Step = Callable[[Any, Array], tuple[Any, TimeStep]]


class Rules(NamedTuple):
    """All but the last are the run's settings of the same name."""

    action_repeat: int = 1
    resets: Resets = "fresh"
    reset_every: int | None = None
    keeps_steps: bool = False
    """Whether the steps that made a non-finite value are kept, for replaying them."""


def repeated(step: Step, count: int, state: Any, action: Array, like: TimeStep) -> tuple[Any, TimeStep]:
    """`count` steps with one action. As in Brax, the rewards are summed and the metrics are the last step's.

    Steps after the end of the episode change nothing. `like` has the shapes of a time step.
    """

    def once(before: tuple[Any, TimeStep], _: None) -> tuple[tuple[Any, TimeStep], None]:
        state, so_far = before
        state, now = step(state, action)
        after = state, now._replace(reward=so_far.reward + now.reward)
        return jax.tree.map(lambda old, new: jnp.where(so_far.terminated, old, new), before, after), None

    nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
    return lax.scan(once, (state, nothing), length=count)[0]
