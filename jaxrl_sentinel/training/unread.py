"""Leaves out of a training step the derived fields of a simulator's state that nothing reads.

MJX's `Data` has over a hundred fields, and a step reads about ten: it computes the rest again from those.
Returning them all would make every step store them, and every reset choose among them.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax

from jaxrl_sentinel.algorithms.state import State, Update
from jaxrl_sentinel.envs.batch import Episodes
from jaxrl_sentinel.sentinel.replay import jaxprs

Derived = Callable[[Any], Any]
"""An environment's `derived`."""


def trace_without(derived: Derived | None, whole_step: Any, state: State, batch: Any) -> Any:
    """Traces a step from the state's leaves to their new values, with None for those that are unread.

    A leaf is unread if it cannot affect any other in this update or a later one, whatever the algorithm.
    JAX then removes the work that only such leaves needed. Without `derived`, every leaf is kept.
    """
    leaves, structure = jax.tree.flatten(state)
    needed = _needed(derived, whole_step, state, batch) if derived else [True] * len(leaves)

    def only_needed(values: list[Any]) -> list[Any]:
        return [x if keep else None for keep, x in zip(needed, values, strict=True)]

    def step(leaves: list[jax.Array], batch: Any) -> tuple[list[Any], Update]:
        after, update = whole_step(jax.tree.unflatten(structure, leaves), batch)
        return only_needed(jax.tree.leaves(after)), update

    return jax.jit(step, out_shardings=(only_needed([x.sharding for x in leaves]), None)).trace(leaves, batch)


def call(step: Any, state: State, batch: Any) -> tuple[State, Update]:
    """Runs a step that `trace_without` traced. The unread leaves stay as they are."""
    leaves, structure = jax.tree.flatten(state)
    changed, update = step(leaves, batch)
    after = (old if new is None else new for old, new in zip(leaves, changed, strict=True))
    return jax.tree.unflatten(structure, after), update


def _needed(derived: Derived, whole_step: Any, state: State, batch: Any) -> list[bool]:
    """A flag for each leaf. The simulator's spare states have derived leaves, as its current ones do."""

    def flags(part: Any) -> Any:
        none = jax.tree.map(lambda _: False, part)
        if not isinstance(part, Episodes):
            return none
        in_one = derived(part.state)
        return none._replace(state=in_one, spare=none.spare and none.spare._replace(start=(in_one, False)))

    optional = jax.tree.map(flags, state, is_leaf=lambda part: isinstance(part, Episodes))
    required = list(map(operator.not_, jax.tree.leaves(optional)))
    if all(required):
        return required
    traced = whole_step.trace(state, batch)
    record = [True] * len(jax.tree.leaves(traced.out_info[1]))
    return jaxprs.needed_in_a_loop(traced.jaxpr, required, record)
