"""What every rule works with. A value that varies has the environment axis after its variable's own axes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxrl_sentinel.envs.lanes.memory import Memory

SHORT = 4
"""An axis up to this long is taken apart, so that its pieces fuse with the arithmetic around them."""

Rule = Callable[..., Any]
"""It takes a `Site` and the operands, of which at least one varies. It gives None where it does not apply."""


class Site(NamedTuple):
    """One equation of an environment's jaxpr."""

    eqn: Any
    lanes: int
    memory: Memory

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result, for all environments."""
        return (*self.eqn.outvars[0].aval.shape, self.lanes)

    @property
    def last(self) -> int:
        """The result's environment axis."""
        return len(self.shape) - 1


def varies(x: Any, var: Any) -> bool:
    return bool(jnp.ndim(x) > var.aval.ndim)


def spread(x: Any, shape: tuple[int, ...], lanes: int) -> Any:
    """`x`, which has `shape` in one environment, with a copy for each if it does not vary."""
    return x if jnp.ndim(x) > len(shape) else lax.broadcast_in_dim(x, (*shape, lanes), range(len(shape)))


def spread_each(values: Sequence[Any], variables: Sequence[Any], lanes: int) -> list[Any]:
    """`spread`, for the values of a jaxpr's variables."""
    return [spread(x, var.aval.shape, lanes) for x, var in zip(values, variables, strict=True)]


def bind(eqn: Any, *operands: Any, **changes: Any) -> Any:
    return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
