"""Skips work that is seldom needed, such as a reset, even where several seeds share a `vmap`."""

from collections.abc import Callable

import jax
from jax import lax
from jaxtyping import Array, Bool

from jaxrl_sentinel.envs.rows import Tree

SEEDS = "stacked seeds"
"""The name of the trainer's `vmap` over seeds. No user's own axis should have it."""


def can_branch_in_a_rollout() -> bool:
    """A GPU would wait for the host at each branch, so there the work is done at every step."""
    return jax.default_backend() == "cpu"


def rarely(condition: Bool[Array, ""], compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`compute()` if `condition` holds. Under `vmap`, a plain `cond` would always compute it."""

    def choose() -> Tree:
        return lax.cond(condition, compute, lambda: otherwise)

    try:
        lax.axis_size(SEEDS)
    except NameError:
        return choose()
    return lax.cond(lax.psum(condition, SEEDS) > 0, choose, lambda: otherwise)
