"""Finds what a scan computes in every turn, although only the last turn's result is ever read.

A physics substep fills in sensors and the poses of geoms, and the next substep overwrites them unread. XLA
cannot drop that work, because the loop's result holds it. It can be done once, after the loop.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.jaxprs import Atom


class Loop(NamedTuple):
    """A scan's body in two parts. Each dictionary goes from a carry to its value at the end of a turn."""

    carries: dict[Var, Atom]
    """Those that the next turn reads."""
    left_out: dict[Var, Atom]
    """Those that it only overwrites."""
    every_turn: list[JaxprEqn]
    last_turn: list[JaxprEqn]
    handed_on: list[Var]
    """What the second part needs from the last turn of the first."""


def split(scan: JaxprEqn) -> Loop:
    body, (fixed, carried) = jaxprs.split(scan.params["jaxpr"])[0], jaxprs.scan_layout(scan)
    carries = dict(zip(body.invars[fixed : fixed + carried], body.outvars[:carried], strict=True))
    if scan.params["length"] < 2:
        return Loop(carries, {}, list(body.eqns), [], [])
    changing, readers = set(body.invars[fixed:]), defaultdict[Var, list[JaxprEqn]](list)
    for eqn in body.eqns:
        for var in _variables(eqn.invars):
            readers[var].append(eqn)
        if not changing.isdisjoint(_variables(eqn.invars)):
            changing.update(eqn.outvars)
    results = _variables(body.outvars)

    def is_overwritten(var: Var, end: Atom) -> bool:
        """Wholly or, as with `x.at[i].set(y)`, in the same places in every turn."""
        if not readers[var]:
            return results.count(var) == (var is end)
        reader, *others = readers[var]
        if others or var in results or not jaxprs.is_overwrite(reader) or reader.invars[0] is not var:
            return False
        return changing.isdisjoint(_variables(reader.invars[1:2])) and is_overwritten(reader.outvars[0], end)

    left_out = {var: end for var, end in carries.items() if is_overwritten(var, end)}
    kept = {var: end for var, end in carries.items() if var not in left_out}
    every_turn = _needed(body.eqns, [*kept.values(), *body.outvars[carried:]])
    done = set(map(id, every_turn))
    last_turn = _needed([eqn for eqn in body.eqns if id(eqn) not in done], left_out.values())
    made = {*kept, *body.invars[fixed + carried :], *(var for eqn in every_turn for var in eqn.outvars)}
    read = _variables([*(var for eqn in last_turn for var in eqn.invars), *left_out.values()])
    return Loop(kept, left_out, every_turn, last_turn, [var for var in dict.fromkeys(read) if var in made])


def _needed(eqns: Sequence[JaxprEqn], results: Iterable[Atom]) -> list[JaxprEqn]:
    wanted, needed = set(_variables(results)), []
    for eqn in reversed(eqns):
        if not wanted.isdisjoint(eqn.outvars):
            needed.append(eqn)
            wanted.update(_variables(eqn.invars))
    return needed[::-1]


def _variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]
