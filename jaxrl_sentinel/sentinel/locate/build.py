"""Turns a jaxpr into a `Block`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxrl_sentinel.sentinel.locate import devices
from jaxrl_sentinel.sentinel.locate.arrays import any_bad, nans
from jaxrl_sentinel.sentinel.locate.program import Axes, Block, Branch, Loop, Op, Var
from jaxrl_sentinel.sentinel.locate.source import Site
from jaxrl_sentinel.sentinel.replay import jaxprs


def build(jaxpr: Jaxpr, consts: Sequence[Any]) -> Block:
    builder = _Builder(axes=())
    ins = [builder.var(var.aval) for var in jaxpr.invars]
    return builder.finish(ins, builder.inline(jaxpr, consts, ins, None))


class _Builder:
    """Collects the operations of one block."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self.ops: list[Op] = []

    @property
    def lead(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.axes)

    def var(self, aval: Any) -> Var:
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
            return Var(self.lead + aval.shape + _key_shape(aval.dtype), np.dtype(np.uint32), aval.dtype)
        return Var(self.lead + aval.shape, aval.dtype)

    def constant(self, value: Any, aval: Any) -> Var:
        var = self.var(aval)
        var.value = np.broadcast_to(np.asarray(devices.to_host(value), var.dtype), var.shape)
        return var

    def emit(self, op: Op) -> list[Var]:
        for var in op.outs:
            var.maker = op
        self.ops.append(op)
        return op.outs

    def finish(self, ins: list[Var], outs: list[Var]) -> Block:
        """The block, without what no output needs. That also silences prints and other pure effects."""
        return Block(ins, self.ops, outs).leading_to(outs)

    def inline(self, jaxpr: Jaxpr, consts: Sequence[Any], ins: list[Var], parent: Site | None) -> list[Var]:
        env = {var: self.constant(x, var.aval) for var, x in zip(jaxpr.constvars, consts, strict=True)}
        env.update(zip(jaxpr.invars, ins, strict=True))

        def read(atom: Any) -> Var:
            return self.constant(atom.val, atom.aval) if isinstance(atom, Literal) else env[atom]

        for eqn in jaxpr.eqns:
            if eqn.outvars:
                outs = self.equation(eqn, [read(atom) for atom in eqn.invars], Site.of(eqn, parent))
                env.update(zip(eqn.outvars, outs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def equation(self, eqn: JaxprEqn, ins: list[Var], site: Site) -> list[Var]:
        name = eqn.primitive.name
        if name in jaxprs.IDENTITIES:
            return ins
        if all(map(jaxprs.holds_only_arrays, jaxprs.inner_jaxprs(eqn))):
            if call := jaxprs.callee(eqn, ins):
                return self.inline(*jaxprs.split(call[0]), call[1], site)
            if name in _CONTROL_FLOW:
                return _CONTROL_FLOW[name](self, eqn, ins, site)
        outs = [self.var(var.aval) for var in eqn.outvars]
        if name in ("broadcast_in_dim", "convert_element_type") and _fold(ins[0], outs[0], site):
            return outs
        if name == "select_n" and len(ins) == 3 and _is_nan_constant(ins[2]):
            ins = [*ins[:2], self.nans_behind(ins[0], ins[2]) or ins[2]]
        return self.primitive(eqn.primitive, jaxprs.unplaced(eqn.params), ins, outs, site)

    def nans_behind(self, flags: Var, like: Var) -> Var | None:
        """If `flags` is `isnan(x)`, perhaps reduced and broadcast, the same thing done to the NaNs of x.

        `median` hands NaNs on by `where(isnan(x).any(), nan, x)`. With this in place of the constant, the
        result is the same, and can be followed back to x.
        """
        op, out = flags.maker, Var(flags.shape, like.dtype)
        if op is None or op.primitive is None or op.axes != self.axes:
            return None
        if op.name == "ne" and op.ins[0] is op.ins[1] and op.ins[0].dtype == like.dtype:
            zeros = Var(out.shape, out.dtype, value=np.broadcast_to(np.zeros((), out.dtype), out.shape))
            return self.primitive(lax.select_n_p, {}, [flags, zeros, op.ins[0]], [out], op.site)[0]
        if op.name not in ("broadcast_in_dim", "reduce_or") or not (x := self.nans_behind(op.ins[0], like)):
            return None
        if op.name == "reduce_or":
            params = op.params | {"out_sharding": None}
            return self.primitive(lax.reduce_sum_p, params, [x], [out], op.site)[0]
        return self.primitive(op.primitive, op.params, [x], [out], op.site)[0]

    def primitive(
        self, primitive: Any, params: Any, ins: list[Var], outs: list[Var], site: Site
    ) -> list[Var]:
        where: dict[str, Any] = {"ins": ins, "outs": outs, "site": site, "axes": self.axes}
        return self.emit(Op(name=primitive.name, primitive=primitive, params=params, **where))

    def move(self, name: str, move: Callable[..., Any], x: Var, site: Site, spread: Any = None) -> Var:
        shape = jax.eval_shape(move, jax.ShapeDtypeStruct(x.shape, np.int8)).shape
        out = Var(shape, x.dtype, x.key_dtype)
        self.emit(Op(name=name, move=move, spread=spread, ins=[x], outs=[out], site=site, axes=self.axes))
        return out

    def pinned(self, variables: list[Var], site: Site) -> list[Var]:
        """Gives each non-finite constant that enters or leaves control flow an operation to be blamed."""
        return [self.move("constant", _same, x, site) if _is_bad_constant(x) else x for x in variables]

    def block(self, ins: list[Var], site: Site, fill: Callable[["_Builder"], list[Var]]) -> Block:
        inner = _Builder(self.axes)
        return inner.finish(ins, inner.pinned(fill(inner), site))

    def scan(self, eqn: JaxprEqn, ins: list[Var], site: Site) -> list[Var]:
        n_consts, n_carry = jaxprs.scan_layout(eqn)
        jaxpr, consts = jaxprs.split(eqn.params["jaxpr"])
        formal = [self.var(var.aval) for var in jaxpr.invars]
        passed = _see_through(formal, ins[:n_consts])
        body = self.block(formal, site, lambda inner: inner.inline(jaxpr, consts, passed, site))

        # Time must lead, even where the devices' axes otherwise do.
        def swap(variables: list[Var], source: int, destination: int) -> list[Var]:
            move = functools.partial(_move_axis, source=source, destination=destination)
            return [self.move("transpose", move, x, site) if self.axes else x for x in variables]

        length, ins = eqn.params["length"], ins[:n_consts] + self.pinned(ins[n_consts:], site)
        loop = Loop(
            name="scan",
            ins=ins[: n_consts + n_carry] + swap(ins[n_consts + n_carry :], len(self.axes), 0),
            outs=[_like(x) for x in body.outs[:n_carry]] + [_like(y, length) for y in body.outs[n_carry:]],
            site=site,
            axes=self.axes,
            body=body,
            n_consts=n_consts,
            n_carry=n_carry,
            length=length,
            reverse=eqn.params["reverse"],
        )
        outs = self.emit(loop)
        return outs[:n_carry] + swap(outs[n_carry:], 0, len(self.axes))

    def while_(self, eqn: JaxprEqn, ins: list[Var], site: Site) -> list[Var]:
        n_cond = eqn.params["cond_nconsts"]
        n_consts = n_cond + eqn.params["body_nconsts"]
        formal = [_like(x) for x in ins]
        passed = _see_through(formal, ins[:n_consts])
        carry = passed[n_consts:]

        def proceed(inner: _Builder) -> list[Var]:
            return inner.inline(*jaxprs.split(eqn.params["cond_jaxpr"]), passed[:n_cond] + carry, site)

        def step(inner: _Builder) -> list[Var]:
            new = inner.inline(*jaxprs.split(eqn.params["body_jaxpr"]), passed[n_cond:], site)
            (active,) = proceed(inner)
            if not active.shape:
                return new
            # Lanes of a `vmap`, and devices, that have finished keep their carry.
            return [inner.select(active, *pair, site) for pair in zip(carry, new, strict=True)]

        loop = Loop(
            name="while",
            ins=ins[:n_consts] + self.pinned(ins[n_consts:], site),
            outs=[_like(x) for x in carry],
            site=site,
            axes=self.axes,
            body=self.block(formal, site, step),
            n_consts=n_consts,
            n_carry=len(carry),
            proceed=self.block(formal, site, proceed),
        )
        return self.emit(loop)

    def select(self, which: Var, if_false: Var, if_true: Var, site: Site) -> Var:
        shape = if_true.shape[: -len(_key_shape(if_true.key_dtype))] if if_true.key_dtype else if_true.shape
        which = self.move("broadcast_in_dim", functools.partial(devices.stretch, shape=shape), which, site)
        return self.primitive(lax.select_n_p, {}, [which, if_false, if_true], [_like(if_true)], site)[0]

    def cond(self, eqn: JaxprEqn, ins: list[Var], site: Site) -> list[Var]:
        def branch(closed: Any) -> Block:
            formal = [_like(x) for x in ins[1:]]
            passed = _see_through(formal, ins[1:])
            return self.block(formal, site, lambda inner: inner.inline(*jaxprs.split(closed), passed, site))

        if platforms := eqn.params.get("branches_platforms"):
            # Only the branch for this platform can be compiled.
            chosen = eqn.params["branches"][devices.platform_branch(platforms)]
            return self.inline(*jaxprs.split(chosen), ins[1:], site)
        outs = [self.var(var.aval) for var in eqn.outvars]
        branches = [branch(closed) for closed in eqn.params["branches"]]
        return self.emit(
            Branch(name="cond", ins=ins, outs=outs, site=site, axes=self.axes, branches=branches)
        )

    def shard_map(self, eqn: JaxprEqn, ins: list[Var], site: Site) -> list[Var]:
        outer, added = self.axes, jaxprs.manual_axes(eqn)
        in_layouts = [devices.Layout(len(outer), added, tuple(spec)) for spec in eqn.params["in_specs"]]
        out_layouts = [devices.Layout(len(outer), added, tuple(spec)) for spec in eqn.params["out_specs"]]

        def enter(x: Var, layout: devices.Layout) -> Var:
            if x.value is None:
                return self.move("shard", layout.shard, x, site)
            shards = layout.shard(x.value)
            return Var(shards.shape, x.dtype, x.key_dtype, value=shards, written=x.written)

        shards = list(map(enter, ins, in_layouts))
        self.axes = outer + added
        outs = self.inline(*jaxprs.split(eqn.params["jaxpr"]), shards, site)
        self.axes = outer
        pairs = zip(outs, out_layouts, strict=True)
        return [self.move("unshard", layout.unshard, x, site, spread=layout.shard) for x, layout in pairs]


_CONTROL_FLOW = {
    "scan": _Builder.scan,
    "while": _Builder.while_,
    "cond": _Builder.cond,
    "shard_map": _Builder.shard_map,
}


def _like(x: Var, *leading: int) -> Var:
    return Var(leading + x.shape, x.dtype, x.key_dtype)


def _is_bad_constant(x: Var) -> bool:
    return x.value is not None and any_bad(x.value)


def _is_nan_constant(x: Var) -> bool:
    return x.value is not None and bool(nans(x.value).all())


def _see_through(formal: list[Var], actual: list[Var]) -> list[Var]:
    """A body's inputs, with non-finite constants in place, so that the line which uses one is found."""
    known = [x if _is_bad_constant(x) else var for var, x in zip(formal, actual, strict=False)]
    return known + formal[len(known) :]


def _fold(x: Var, out: Var, site: Site) -> bool:
    """Keeps a NaN or infinite scalar a constant while it is cast and broadcast for its first use."""
    if x.value is None or not any_bad(x.value) or (x.value.size > 1 and any(x.value.strides)):
        return False
    with np.errstate(invalid="ignore"):
        out.value = np.broadcast_to(np.asarray(x.value.flat[0]).astype(out.dtype), out.shape)
    out.written = x.written or site
    return True


@functools.cache
def _key_shape(dtype: Any) -> tuple[int, ...]:
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype)).shape


def _same(x: Any) -> Any:
    return x


def _move_axis(x: Any, source: int, destination: int) -> Any:
    return devices.namespace(x).moveaxis(x, source, destination)
