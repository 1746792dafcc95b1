"""Skips work that is seldom needed, such as a reset, even where several seeds share a `vmap`."""

from collections.abc import Callable

from jax import lax
from jaxtyping import Array, Bool

from jaxrl_sentinel.envs.rows import Tree

SEEDS = "seeds"
"""The name of the `vmap` over seeds."""


def rarely(condition: Bool[Array, ""], compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`compute()` if `condition` holds. Under `vmap`, a plain `cond` would always compute it."""

    def choose() -> Tree:
        return lax.cond(condition, compute, lambda: otherwise)

    try:
        in_any_seed = lax.psum(condition, SEEDS) > 0
    except NameError:
        return choose()
    return lax.cond(in_any_seed, choose, lambda: otherwise)
