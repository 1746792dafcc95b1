"""Skips work that is seldom needed, such as a reset, even where several seeds share a `vmap`."""

from collections.abc import Callable

from jax import lax
from jaxtyping import Array, Bool

from jaxrl_sentinel.envs.rows import Tree

SEEDS = "stacked seeds"
"""The name of the trainer's `vmap` over seeds. No user's own axis should have it."""


def rarely(condition: Bool[Array, ""], compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`compute()` if `condition` holds. Under `vmap`, a plain `cond` would always compute it."""

    def choose() -> Tree:
        return lax.cond(condition, compute, lambda: otherwise)

    try:
        lax.axis_size(SEEDS)
    except NameError:
        return choose()
    return lax.cond(lax.psum(condition, SEEDS) > 0, choose, lambda: otherwise)
