"""Leaves out of a training step the parts of a simulator's state that nothing reads.

MJX's `Data` has over a hundred fields, and a step reads about ten: it computes the rest again from those.
Returning them all would make every step store them, and every reset choose among them.
"""

from typing import Any

import jax

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.envs.batch import Episodes
from jaxrl_sentinel.sentinel.replay import jaxprs


def trace_without(step: Any, state: State, batch: Any) -> Any:
    """`step.trace(state, batch)`, except that the unread leaves come out as they went in.

    A leaf is unread if it cannot affect anything else in this update or a later one, whatever the algorithm.
    JAX then removes the work that only such leaves needed.
    """
    traced = step.trace(state, batch)
    flags, structure = jax.tree.flatten(_always_needed(state))
    others = [True] * len(jax.tree.leaves(traced.out_info[1]))
    needed = jaxprs.needed_in_a_loop(traced.jaxpr, flags, others)
    if all(needed):
        return traced

    def lean_step(state: State, batch: Any) -> Any:
        after, update = step(state, batch)
        pairs = zip(needed, jax.tree.leaves(after), jax.tree.leaves(state), strict=True)
        return jax.tree.unflatten(structure, [new if keep else old for keep, new, old in pairs]), update

    placed = jax.tree.map(lambda x: x.sharding, state), None
    return jax.jit(lean_step, out_shardings=placed).trace(state, batch)


def _always_needed(state: State) -> State:
    """True for each leaf, other than those of the simulator's states: the current ones, and the spare ones."""

    def filled(tree: Any, flag: bool) -> Any:
        return jax.tree.map(lambda _: flag, tree)

    def of(part: Any) -> Any:
        if not isinstance(part, Episodes):
            return True
        needed, spare = filled(part, True), filled(part.spare, True)
        spare = spare and spare._replace(start=filled(spare.start, False))
        return needed._replace(state=filled(part.state, False), spare=spare)

    return jax.tree.map(of, state, is_leaf=lambda part: isinstance(part, Episodes))
