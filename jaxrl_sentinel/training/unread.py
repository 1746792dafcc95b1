"""Leaves out of a training step the derived fields of a simulator's state that nothing reads.

MJX's `Data` has over a hundred fields, and a step reads about ten: it computes the rest again from those.
Returning them all would make every step store them, and every reset choose among them.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.envs.batch import Episodes
from jaxrl_sentinel.sentinel.replay import jaxprs

Derived = Callable[[Any], Any]
"""An environment's `derived`."""


def trace_without(derived: Derived, whole_step: Any, state: State, batch: Any) -> Any:
    """`whole_step.trace(state, batch)`, except that the unread leaves come out as they went in.

    A leaf is unread if it cannot affect any other in this update or a later one, whatever the algorithm.
    JAX then removes the work that only such leaves needed.
    """
    traced = whole_step.trace(state, batch)
    optional, structure = jax.tree.flatten(_derived_leaves(derived, state))
    if not any(optional):
        return traced
    record = [True] * len(jax.tree.leaves(traced.out_info[1]))
    needed = jaxprs.needed_in_a_loop(traced.jaxpr, list(map(operator.not_, optional)), record)

    def step(state: State, batch: Any) -> Any:
        after, update = whole_step(state, batch)
        choices = zip(needed, jax.tree.leaves(after), jax.tree.leaves(state), strict=True)
        return jax.tree.unflatten(structure, [new if keep else old for keep, new, old in choices]), update

    return jax.jit(step, out_shardings=(jax.tree.map(lambda x: x.sharding, state), None)).trace(state, batch)


def _derived_leaves(derived: Derived, state: State) -> State:
    """A flag for each leaf. Both the current states of the simulator and the spare ones have such leaves."""

    def flags(part: Any) -> Any:
        none = jax.tree.map(lambda _: False, part)
        if not isinstance(part, Episodes):
            return none
        in_one = derived(part.state)
        return none._replace(state=in_one, spare=none.spare and none.spare._replace(start=(in_one, False)))

    return jax.tree.map(flags, state, is_leaf=lambda part: isinstance(part, Episodes))
