"""Turns a jaxpr into a `Block`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive
from jax.typing import ArrayLike

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.jaxprs import Atom, Closed, Params
from jaxrl_sentinel.sentinel.replay import devices
from jaxrl_sentinel.sentinel.replay.arrays import ArrayFunction, Arrays, SameArray
from jaxrl_sentinel.sentinel.replay.program import Axes, Block, Branch, Loop, Op, Var, is_one_number
from jaxrl_sentinel.sentinel.replay.source import Site


def host_inputs(
    program: Block, arguments: dict[str, ArrayLike], prefer: devices.Prefer | None = None
) -> Arrays:
    """The arguments that `Call.trace` returned, as the NumPy arrays that `program` takes."""
    pairs = zip(arguments.values(), program.ins, strict=True)
    return [np.asarray(devices.to_host(x, prefer), var.dtype) for x, var in pairs]


class Builder:
    """Collects the operations of one block. Start with `Builder.build(jaxpr)`.

    A tool's subclass may set `prefer` and `keeps_checks`, and override `tracks` and `equation`.
    """

    prefer: devices.Prefer | None = None
    keeps_checks = False  # the callbacks and assertions whose results nothing reads

    @classmethod
    def build(cls, closed: Closed, axes: Axes = ()) -> Block:
        """The program for a closed jaxpr, which runs on each device of `axes`."""
        jaxpr, consts = jaxprs.prune(closed)
        builder = cls(axes)
        ins = [builder.var(var) for var in jaxpr.invars]
        return builder.finish(ins, builder.inline(jaxpr, consts, ins, None))

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self.ops: list[Op] = []

    def tracks(self, constant: np.ndarray) -> bool:
        """Whether the tool needs to know which line uses this constant.

        A tracked constant stays a constant while it is cast, broadcast or passed into a loop or a branch, so
        the operation that finally uses it can see its value.
        """
        return False

    @property
    def device_shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.axes)

    def var(self, atom: Atom) -> Var:
        aval = jaxprs.aval(atom)
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
            return Var(
                self.device_shape + aval.shape + _key_shape(aval.dtype), np.dtype(np.uint32), aval.dtype
            )
        return Var(self.device_shape + aval.shape, aval.dtype)

    def constant(self, value: ArrayLike, atom: Atom) -> Var:
        var = self.var(atom)
        var.value = np.broadcast_to(np.asarray(devices.to_host(value, self.prefer), var.dtype), var.shape)
        return var

    def emit(self, op: Op) -> list[Var]:
        for var in op.outs:
            var.producer = op
        self.ops.append(op)
        return op.outs

    def finish(self, ins: list[Var], outs: list[Var]) -> Block:
        """The block, without the operations that no output needs. This also drops prints."""
        return Block(ins, self.ops, outs).pruned_to(outs)

    def inline(
        self, jaxpr: Jaxpr, consts: Sequence[ArrayLike], ins: list[Var], parent: Site | None
    ) -> list[Var]:
        env = {var: self.constant(x, var) for var, x in zip(jaxpr.constvars, consts, strict=True)}
        env.update(zip(jaxpr.invars, ins, strict=True))

        def read(atom: Atom) -> Var:
            return self.constant(atom.val, atom) if isinstance(atom, Literal) else env[atom]

        for eqn in jaxpr.eqns:
            outs = self.equation(eqn, [read(atom) for atom in eqn.invars], Site.of(eqn, parent))
            env.update(zip(eqn.outvars, outs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def equation(self, eqn: JaxprEqn, ins: list[Var], site: Site) -> list[Var]:
        """Adds the operations for one equation, and returns its results."""
        name = eqn.primitive.name
        if name in jaxprs.IDENTITIES:
            return ins
        if name in _CALLBACKS:
            outs = [self.var(var) for var in eqn.outvars]
            return self.emit(_guarded(eqn, ins, outs, site, self.axes, self.keeps_checks))[:-1]
        if all(map(jaxprs.holds_only_arrays, jaxprs.inner_jaxprs(eqn))):
            call = jaxprs.callee(eqn, ins)
            if call:
                return self.inline(*jaxprs.split(call[0]), call[1], site)
            if name in _CONTROL_FLOW:
                return _CONTROL_FLOW[name](self, eqn, ins, site)
        implementation = jaxprs.implementation(eqn)
        if implementation:
            return self.inline(*implementation, ins, site)
        outs = [self.var(var) for var in eqn.outvars]
        if name in ("broadcast_in_dim", "convert_element_type") and self._fold(ins[0], outs[0], site):
            return outs
        return self.primitive(eqn.primitive, jaxprs.unplaced(eqn.params), ins, outs, site)

    def primitive(
        self, primitive: Primitive, params: Params, ins: list[Var], outs: list[Var], site: Site
    ) -> list[Var]:
        op = Op(
            name=primitive.name,
            primitive=primitive,
            params=params,
            ins=ins,
            outs=outs,
            site=site,
            axes=self.axes,
        )
        return self.emit(op)

    def move(self, name: str, move: ArrayFunction, x: Var, site: Site, **fields: Any) -> Var:
        shape = jax.eval_shape(move, jax.ShapeDtypeStruct(x.shape, np.int8)).shape
        out = Var(shape, x.dtype, x.key_dtype)
        self.emit(Op(name=name, move=move, ins=[x], outs=[out], site=site, axes=self.axes, **fields))
        return out

    def marked(self, name: str, x: Var, site: Site) -> Var:
        """`x`, as the result of an operation that does nothing."""
        return self.move(name, identity, x, site)

    def materialize(self, variables: list[Var], site: Site) -> list[Var]:
        """Gives each tracked constant that enters or leaves control flow an operation, and so a line."""
        return [self.marked("constant", x, site) if self._is_tracked(x) else x for x in variables]

    def block(self, ins: list[Var], site: Site, fill: Callable[["Builder"], list[Var]]) -> Block:
        inner = type(self)(self.axes)
        return inner.finish(ins, inner.materialize(fill(inner), site))

    def scan(self, eqn: JaxprEqn, ins: list[Var], site: Site) -> list[Var]:
        n_consts, n_carry = jaxprs.scan_layout(eqn)
        jaxpr, consts = jaxprs.split(eqn.params["jaxpr"])
        formal = [self.var(var) for var in jaxpr.invars]
        passed = self._with_constants(formal, ins[:n_consts])
        body = self.block(formal, site, lambda inner: inner.inline(jaxpr, consts, passed, site))

        # A scan's xs and ys have time as their first axis, so it moves in front of the device axes.
        def swap(variables: list[Var], source: int, destination: int) -> list[Var]:
            move = functools.partial(_move_axis, source=source, destination=destination)
            return [self.move("transpose", move, x, site) if self.axes else x for x in variables]

        length, ins = eqn.params["length"], ins[:n_consts] + self.materialize(ins[n_consts:], site)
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
        """The condition is computed before the loop and at the end of its body, and is carried last."""
        n_cond = eqn.params["cond_nconsts"]
        n_consts = n_cond + eqn.params["body_nconsts"]

        def condition(builder: Builder, operands: list[Var], carry: list[Var]) -> list[Var]:
            return builder.inline(*jaxprs.split(eqn.params["cond_jaxpr"]), operands[:n_cond] + carry, site)

        ins = ins[:n_consts] + self.materialize(ins[n_consts:], site)
        ins += condition(self, ins, ins[n_consts:])
        formal = [_like(x) for x in ins]
        *passed, active = self._with_constants(formal, ins[:n_consts])

        def step(inner: Builder) -> list[Var]:
            new = inner.inline(*jaxprs.split(eqn.params["body_jaxpr"]), passed[n_cond:], site)
            # Under `vmap` or `shard_map`, the batch elements and devices that have finished keep their carry.
            if active.shape:
                new = [inner.select(active, *pair, site) for pair in zip(passed[n_consts:], new, strict=True)]
            return new + condition(inner, passed, new)

        loop = Loop(
            name="while",
            ins=ins,
            outs=[_like(x) for x in ins[n_consts:]],
            site=site,
            axes=self.axes,
            body=self.block(formal, site, step),
            n_consts=n_consts,
            n_carry=len(ins) - n_consts,
        )
        return self.emit(loop)[:-1]

    def select(self, which: Var, if_false: Var, if_true: Var, site: Site) -> Var:
        shape = if_true.shape[: -len(_key_shape(if_true.key_dtype))] if if_true.key_dtype else if_true.shape
        which = self.move(
            "broadcast_in_dim", functools.partial(devices.broadcast_trailing, shape=shape), which, site
        )
        return self.primitive(lax.select_n_p, {}, [which, if_false, if_true], [_like(if_true)], site)[0]

    def cond(self, eqn: JaxprEqn, ins: list[Var], site: Site) -> list[Var]:
        def branch(closed: Closed) -> Block:
            formal = [_like(x) for x in ins[1:]]
            passed = self._with_constants(formal, ins[1:])
            return self.block(formal, site, lambda inner: inner.inline(*jaxprs.split(closed), passed, site))

        platforms = eqn.params.get("branches_platforms")
        if platforms:
            # Only the branch for this platform can be compiled.
            chosen = eqn.params["branches"][devices.platform_branch(platforms)]
            return self.inline(*jaxprs.split(chosen), ins[1:], site)
        outs = [self.var(var) for var in eqn.outvars]
        branches = [branch(closed) for closed in eqn.params["branches"]]
        return self.emit(
            Branch(name="cond", ins=ins, outs=outs, site=site, axes=self.axes, branches=branches)
        )

    def shard_map(self, eqn: JaxprEqn, ins: list[Var], site: Site) -> list[Var]:
        outer, added = self.axes, jaxprs.manual_axes(eqn)
        in_layouts = [devices.Layout(len(outer), added, tuple(spec)) for spec in eqn.params["in_specs"]]
        out_layouts = [
            devices.Layout(len(outer), added, tuple(spec), self.prefer) for spec in eqn.params["out_specs"]
        ]

        def enter(x: Var, layout: devices.Layout) -> Var:
            if x.value is None:
                return self.move("shard", layout.shard, x, site, params={"layout": layout})
            shards = layout.shard(x.value)
            return Var(shards.shape, x.dtype, x.key_dtype, value=shards, written_at=x.written_at)

        shards = list(map(enter, ins, in_layouts))
        self.axes = outer + added
        outs = self.inline(*jaxprs.split(eqn.params["jaxpr"]), shards, site)
        self.axes = outer
        return [
            self.move("unshard", layout.unshard, x, site, unmerge=layout.shard, params={"layout": layout})
            for x, layout in zip(outs, out_layouts, strict=True)
        ]

    def _is_tracked(self, x: Var) -> bool:
        return x.value is not None and self.tracks(x.value)

    def _with_constants(self, formal: list[Var], actual: list[Var]) -> list[Var]:
        """A body's inputs, with each tracked constant in place of the input that it is passed as."""
        known = [x if self._is_tracked(x) else var for var, x in zip(formal, actual, strict=False)]
        return known + formal[len(known) :]

    def _fold(self, x: Var, out: Var, site: Site) -> bool:
        """If `x` is a tracked scalar, makes its cast or broadcast `out` a constant too, and returns True."""
        if x.value is None or not (x.value.size and self.tracks(x.value) and is_one_number(x)):
            return False
        with np.errstate(invalid="ignore"):
            out.value = np.broadcast_to(np.asarray(x.value.flat[0]).astype(out.dtype), out.shape)
        out.written_at = x.written_at or site
        return True


_CONTROL_FLOW = {
    "scan": Builder.scan,
    "while": Builder.while_,
    "cond": Builder.cond,
    "shard_map": Builder.shard_map,
}


def _like(x: Var, *leading: int) -> Var:
    return Var(leading + x.shape, x.dtype, x.key_dtype)


@functools.cache
def _key_shape(dtype: np.dtype) -> tuple[int, ...]:
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype)).shape


def identity(x: SameArray) -> SameArray:
    return x


def _move_axis(x: SameArray, source: int, destination: int) -> SameArray:
    return devices.array_module(x).moveaxis(x, source, destination)


_CALLBACKS = frozenset({"check", "debug_callback", "io_callback", "pure_callback"})


def _guarded(eqn: JaxprEqn, ins: list[Var], outs: list[Var], site: Site, axes: Axes, is_check: bool) -> Op:
    """A callback, or a check of `checkify`'s, that reports an error and does not raise it.

    It has one more result, which says whether it raised. The others are then zero.
    """
    shapes = [jax.ShapeDtypeStruct(var.shape[len(axes) :], var.dtype) for var in outs]
    errors: list[Exception] = []

    def on_host(*operands: np.ndarray) -> list[ArrayLike]:
        try:
            return [*_call(eqn, operands), np.False_]
        except Exception as error:
            errors[1:] = [error]
            return [*(np.zeros(x.shape, x.dtype) for x in shapes), np.True_]

    def function(*operands: jax.Array) -> list[jax.Array]:
        results = [*shapes, jax.ShapeDtypeStruct((), bool)]
        return jax.pure_callback(on_host, results, *operands, vmap_method="sequential")

    return Op(
        name=eqn.primitive.name,
        function=jax.jit(devices.on_every_device(function, axes)),
        params={"errors": errors},
        ins=ins,
        outs=[*outs, Var(tuple(size for _, size in axes), np.dtype(bool))],
        site=site,
        axes=axes,
        is_check=is_check,
    )


def first_error(op: Op) -> str:
    """In one line, the first error that a guarded operation raised."""
    error = op.params["errors"][0]
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__.lstrip('_')}: {message}".removesuffix(": ")


def _call(eqn: JaxprEqn, operands: Arrays) -> list[ArrayLike]:
    if eqn.primitive.name != "check":
        return list(eqn.params["callback"](*operands))
    failure = jax.tree.unflatten(eqn.params["err_tree"], map(np.asarray, operands)).get_exception()
    if failure is not None and not eqn.params["debug"]:
        raise failure
    return []
