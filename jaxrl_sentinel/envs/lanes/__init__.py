"""`vmap` for physics on a CPU: the same arithmetic, with the environment axis last in every operation.

A simulator works on vectors of three or four numbers. `jax.vmap` leaves those innermost, where they are too
short for SIMD. With the environments innermost, each has a lane of the CPU's registers to itself.
`jax.vmap(in_axes=-1)` does not do this: most of its rules move the axis back to the front.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.lanes import last_turn, rules
from jaxrl_sentinel.envs.lanes.site import Memory, Site, bind, spread, spread_each, varies
from jaxrl_sentinel.jaxprs import Atom, aval


def vmap(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Like `jax.vmap(fn)`: the arguments and the results have the mapped axis first."""

    def mapped(*args: PyTree) -> PyTree:
        leaves = jax.tree.leaves(args)
        if any(jax.typeof(x).manual_axis_type.varying for x in leaves):  # shard_map's check_vma
            return jax.vmap(fn)(*args)
        one = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype, weak_type=jax.typeof(x).weak_type), args
        )
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*one)
        if not supports(closed):
            return jax.vmap(fn)(*args)
        lanes, (shapes, structure) = len(leaves[0]), jax.tree.flatten(shapes)
        results = _Interpreter(lanes).run(*jaxprs.prune(closed), to_last(leaves))
        results = [spread(x, one.shape, lanes) for x, one in zip(results, shapes, strict=True)]
        return jax.tree.unflatten(structure, to_first(results))

    return mapped


def to_last(tree: PyTree) -> PyTree:
    """With the environment axis last. XLA cancels this against the `to_first` that ends `vmap`."""
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), tree)


def to_first(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), tree)


def supports(closed: ClosedJaxpr) -> bool:
    """False for a jaxpr with side effects or references, for which `vmap` falls back to `jax.vmap`."""
    return not closed.effects and jaxprs.holds_only_arrays(closed)


class _Interpreter:
    """Evaluates one environment's jaxpr for many. A value that varies has one more axis than its variable."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._calls: dict[Hashable, Callable[..., list[dict[bool, Array]]]] = {}

    def run(
        self, jaxpr: Jaxpr, consts: Sequence[Array], args: Sequence[Array], memory: Memory | None = None
    ) -> list[Array]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        return self._evaluate(jaxpr.eqns, values, jaxpr.outvars, memory or Memory())

    def _evaluate(
        self, eqns: Sequence[JaxprEqn], values: dict[Var, Array], wanted: Sequence[Atom], memory: Memory
    ) -> list[Array]:
        def read(var: Atom) -> Array:
            return var.val if isinstance(var, Literal) else values[var]

        for eqn in eqns:
            # Each new equation takes the old one's source, so that `locate` names the simulator's line.
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
                results = self._apply(eqn, list(map(read, eqn.invars)), memory)
            values.update(
                zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True)
            )
        return list(map(read, wanted))

    def _apply(self, eqn: JaxprEqn, operands: list[Array], memory: Memory) -> PyTree:
        if not any(map(varies, operands, eqn.invars)):
            return bind(eqn, *operands)
        if all(map(jaxprs.holds_only_arrays, jaxprs.inner_jaxprs(eqn))):
            if eqn.primitive.name == "jit":
                return self._call(eqn, operands, memory)
            if eqn.primitive.name == "scan":
                return self._scan(eqn, operands)
            if eqn.primitive.name == "while":
                return self._while(eqn, operands)
            by_value = eqn.primitive.name == "cond" and not eqn.params.get("branches_platforms")
            if by_value and varies(operands[0], eqn.invars[0]):
                return self._cond(eqn, *operands)
        return rules.apply(Site(eqn, self._lanes, memory), operands)

    def _call(self, eqn: JaxprEqn, operands: list[Array], memory: Memory) -> list[Array]:
        """Each function keeps its name, by which `locate` knows a norm. What is stored stays so across it."""
        body, operands = eqn.params["jaxpr"], list(map(memory.cheapest, operands))
        held = tuple(map(memory.holds, operands))

        def call(*operands: Array) -> list[dict[bool, Array]]:
            """Each result is under the key of whether it is stored, which `jit` then remembers."""
            inner = Memory()
            for x in itertools.compress(operands, held):
                inner.view(x)
            results = self.run(*jaxprs.split(body), operands, inner)
            return [{inner.holds(x): x} for x in results]

        if (body, held) not in self._calls:  # so that it is traced once
            call.__name__ = eqn.params["name"]
            self._calls[body, held] = jax.jit(call)
        results = self._calls[body, held](*operands)
        return [memory.view(x[True]) if True in x else x[False] for x in results]

    def _scan(self, eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        jaxpr, consts = jaxprs.split(eqn.params["jaxpr"])
        fixed, carried = jaxprs.scan_layout(eqn)
        varying = _reached(jaxpr, list(map(varies, operands, eqn.invars)), fixed, carried)
        given = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))
        loop, inputs = last_turn.split(eqn), jaxpr.invars[fixed + carried :]
        held = [*loop.carries, *loop.handed_on]

        def settled(values: Sequence[Array]) -> list[Array]:
            """A counter stays one number, so that a branch on it stays a branch."""
            pairs = zip(values, held, strict=True)
            return [spread(x, aval(var).shape, self._lanes) if var in varying else x for x, var in pairs]

        def body(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
            values = given | dict(zip([*inputs, *loop.carries], [*row, *carry], strict=False))
            wanted = [*loop.carries.values(), *loop.handed_on, *jaxpr.outvars[carried:]]
            results = self._evaluate(loop.every_turn, values, wanted, Memory())
            return settled(results[: len(held)]), results[len(held) :]

        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        blanks = [lax.full(aval(var).shape, 0, aval(var).dtype) for var in loop.handed_on]
        start = settled([*(given[var] for var in loop.carries), *blanks])
        # For a backward pass, computing each substep again is quicker than stacking its thousands of values.
        step = jax.checkpoint(body, prevent_cse=False) if options["length"] > 1 else body
        end, stacked = lax.scan(step, start, [given[var] for var in inputs], **options)
        last = given | dict(zip(loop.handed_on, end[len(loop.carries) :], strict=True))
        rest = self._evaluate(loop.last_turn, last, list(loop.left_out.values()), Memory())
        final = dict(zip([*loop.carries, *loop.left_out], [*end[: len(loop.carries)], *rest], strict=True))
        return [*(final[var] for var in jaxpr.invars[fixed : fixed + carried]), *stacked]

    def _while(self, eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        """It runs until every environment is done. One that is done keeps its values."""
        tested, fixed = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]

        def going(carry: list[Array]) -> Array:
            (result,) = self.run(*jaxprs.split(eqn.params["cond_jaxpr"]), [*operands[:tested], *carry])
            return spread(result, (), self._lanes)

        def body(before: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            carry, active = before
            results = self.run(*jaxprs.split(eqn.params["body_jaxpr"]), [*operands[tested:fixed], *carry])
            carry = list(map(functools.partial(self._select, active), eqn.outvars, results, carry))
            return carry, going(carry)

        start = spread_each(operands[fixed:], eqn.outvars, self._lanes)
        return lax.while_loop(lambda now: now[1].any(), body, (start, going(start)))[0]

    def _select(self, mask: Array, var: Atom, *choices: Array) -> Array:
        chosen, other = spread_each(choices, [var, var], self._lanes)
        return lax.select(jnp.broadcast_to(mask, chosen.shape), chosen, other)

    def _cond(self, eqn: JaxprEqn, index: Array, *operands: Array) -> list[Array]:
        """`jax.vmap` runs every branch, even once a solver has converged in every environment."""

        def merged(branch: ClosedJaxpr, taken: Array, others: list[Array]) -> list[Array]:
            select = functools.partial(self._select, taken)
            # No gradient comes back from a lane that does not take the branch, not even a NaN.
            guarded = [
                select(var, x, lax.stop_gradient(x)) if jnp.issubdtype(aval(var).dtype, jnp.inexact) else x
                for var, x in zip(eqn.invars[1:], operands, strict=True)
            ]
            return list(map(select, eqn.outvars, self.run(*jaxprs.split(branch), guarded), others))

        # A branch that only passes values on needs no guard, and is what the others are laid over.
        branches = dict(enumerate(eqn.params["branches"]))
        free = next((number for number, each in branches.items() if not jaxprs.split(each)[0].eqns), None)
        if free is None:
            results = [lax.full(aval(var).shape, 0, aval(var).dtype) for var in eqn.outvars]
        else:
            results = self.run(*jaxprs.split(branches.pop(free)), operands)
        results = spread_each(results, eqn.outvars, self._lanes)
        for number, branch in branches.items():
            taken = index == number
            run = functools.partial(merged, branch, taken)
            results = lax.cond(taken.any(), run, lambda same: same, results)
        return results


def _reached(body: Jaxpr, varies: list[bool], fixed: int, carried: int) -> set[Var]:
    """The variables of a scan's body that may vary in some iteration, given which of its operands do."""
    reached, known = set(itertools.compress(body.invars, varies)), -1
    steps = [(eqn.invars, eqn.outvars) for eqn in body.eqns]
    steps += [([body.outvars[i]], [body.invars[fixed + i]]) for i in range(carried)]
    while known < len(reached):
        known = len(reached)
        for sources, results in steps:
            if any(not isinstance(var, Literal) and var in reached for var in sources):
                reached.update(results)
    return reached
