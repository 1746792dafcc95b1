"""Keeps the collectives of CPU devices in one order, which jaxlib does by itself only from 0.12.2 on.

Before that, a collective starts as soon as an earlier loop or branch has *started*, even if that has
collectives of its own. XLA pairs up whichever two arrive, so it then sums unrelated arrays, writes beyond a
buffer, or hangs. Only a dependence on its data makes XLA wait, so each is given one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib.version
from jax import lax
from jax.extend.core import ClosedJaxpr, DropVar, Jaxpr, JaxprEqn, Var

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import is_key


def can_race(devices: int) -> bool:
    return devices > 1 and jax.default_backend() == "cpu" and jaxlib.version.__version_info__ < (0, 12, 2)


def in_order(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fn`, in which no collective over `AXIS` runs beside a loop or a branch that has one."""

    def ordered(*args: PyTree) -> PyTree:
        mesh = jax.sharding.get_abstract_mesh()
        if not (AXIS in mesh.manual_axes and can_race(mesh.shape[AXIS])):
            return fn(*args)
        closed, shapes = jax.make_jaxpr(lambda: fn(*args), return_shape=True)()
        jaxpr, consts = jaxprs.prune(closed)
        return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(_ordered(jaxpr), consts))

    return ordered


def _ordered(body: Any) -> Any:
    """`body` is a jaxpr, or another parameter of an equation, which stays as it is."""
    if not isinstance(body, Jaxpr | ClosedJaxpr):
        return body
    jaxpr = jaxprs.split(body)[0]
    if jaxpr is not body:
        return body.replace(jaxpr=_ordered(jaxpr))
    eqns = list(jaxpr.eqns)
    places = [i for i, eqn in enumerate(eqns) if _communicates(eqn)]
    of_last_loop: list[Var] = []
    since: list[Var] = []
    for i in places:
        eqn = eqns[i].replace(params=jax.tree.map(_ordered, dict(eqns[i].params)))
        results = [var for var in eqn.outvars if _can_be_awaited(var)]
        if _needs_a_branch(eqn):  # whose results all come at its end, so that one of them is enough
            eqns[i] = _after(of_last_loop + since, eqn, jaxpr) if len(places) > 1 else eqn
            of_last_loop, since = results[:1] or of_last_loop + since, []
        else:  # XLA can still merge the collectives between two loops
            eqns[i] = _after(of_last_loop, eqn, jaxpr) if of_last_loop else eqn
            since += results
    return jaxpr.replace(eqns=eqns)


def _communicates(eqn: JaxprEqn) -> bool:
    inner = (each for body in jaxprs.inner_jaxprs(eqn) for each in jaxprs.equations(body))
    collectives = (each.params for each in (eqn, *inner) if each.primitive.name in jaxprs.COLLECTIVES)
    return any(AXIS in jax.tree.leaves([each.get("axes"), each.get("axis_name")]) for each in collectives)


def _needs_a_branch(eqn: JaxprEqn) -> bool:
    """A plain collective can wait through its operands. XLA neither splits a branch nor hoists from it."""
    return any(jaxprs.inner_jaxprs(eqn)) or not all(isinstance(atom, Var) for atom in eqn.invars)


def _can_be_awaited(var: Var) -> bool:
    return not isinstance(var, DropVar) and jaxprs.aval(var).size > 0


def _after(awaited: Sequence[Var], eqn: JaxprEqn, within: Jaxpr) -> JaxprEqn:
    """An equation with the results of `eqn`, which needs the `awaited` values too."""
    operands = list(dict.fromkeys(atom for atom in eqn.invars if isinstance(atom, Var)))
    used = [var for var in eqn.outvars if not isinstance(var, DropVar)]
    alone = within.replace(constvars=[], invars=operands, outvars=used, eqns=[eqn])

    def delayed(awaited: list[jax.Array], operands: list[jax.Array]) -> list[jax.Array]:
        def compute(operands: list[jax.Array]) -> list[jax.Array]:
            return jax.core.eval_jaxpr(alone, [], *operands)

        # Even with nothing to await, the condition must not be a constant.
        always = _true_after(lax.stop_gradient([lax.axis_index(AXIS), *awaited]))
        if _needs_a_branch(eqn):
            return lax.cond(always, compute, lambda _: list(map(_zeros_like, used)), operands)
        return compute([lax.select(always, x, jnp.zeros_like(x)) for x in operands])

    with jax.disable_jit(False):
        (call,) = jaxprs.trace_beside(eqn, jax.jit(delayed), [], awaited, operands).eqns
    return call.replace(invars=[*awaited, *operands], outvars=used, source_info=eqn.source_info)


def _zeros_like(var: Var) -> jax.Array:
    like = jaxprs.aval(var)
    return lax.pcast(jnp.zeros(like.shape, like.dtype), tuple(like.manual_axis_type.varying), to="varying")


@jax.custom_batching.custom_vmap
def _true_after(values: list[jax.Array]) -> jax.Array:
    """True, even for a NaN. XLA does not simplify the comparison, and so it waits for the values."""
    firsts = ((jax.random.key_data(x) if is_key(x) else x)[(0,) * x.ndim].ravel()[0] for x in values)
    total = sum(x.real.astype(jnp.float32) for x in firsts)
    return ~jnp.less(total, total)


@_true_after.def_vmap
def _one_for_all(size: int, batched: PyTree, values: list[jax.Array]) -> tuple[jax.Array, bool]:
    """With a batch of conditions, `cond` would be no branch."""
    return _true_after(values), False
