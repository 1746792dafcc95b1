"""One call of a watched function as a jaxpr, so that its replay needs nothing of the program around it."""

import dataclasses
import functools
import math
import re
import sys
import traceback
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Var
from jax.sharding import AxisType

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.jaxprs import Atom
from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.locate import locate_known_fault, tracing
from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis
from jaxrl_sentinel.sentinel.replay.operations import MappedAxis, Number
from jaxrl_sentinel.sentinel.replay.source import Vmap, vmaps_in

Levels = tuple[tuple[bool, ...], ...]
"""For each `vmap`, outermost first, which values it maps. Their batch axes lead, in that order."""


def _is_traced(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def _is_operand(x: object) -> bool:
    """A NumPy array of booleans or integers may decide a shape, so it stays as it is."""
    return tracing.is_data(x) and not (isinstance(x, np.ndarray) and not is_float(x.dtype))


@dataclasses.dataclass(frozen=True, eq=False)
class TracedCall:
    """Its operands are the tracers that the function closes over, its array arguments, and its labels."""

    jaxpr: Jaxpr
    consts: Sequence[jax.Array | None]  # with None for each of those tracers
    unflatten: Callable[[Sequence[jax.Array]], PyTree]
    names: tuple[str, ...]  # of the operands
    axes: tuple[tuple[Hashable, int], ...]  # the name and size of each axis that its collectives use
    mesh: (
        jax.sharding.AbstractMesh | None
    )  # of the `shard_map` around it, if the types of its values say which axes they vary over
    receive: Callable[["Caught"], None]
    labels: tuple[str, ...]
    vmaps: tuple[Vmap, ...]  # those around it when it was traced, outermost first

    @classmethod
    def of(
        cls,
        fn: Callable[..., PyTree],
        args: PyTree,
        kwargs: PyTree,
        labels: dict[str, jax.Array],
        receive: Callable[["Caught"], None],
    ) -> tuple["TracedCall", list[jax.Array]]:
        """Also returns the operands."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        untraced: list[PyTree] = []

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            supply = iter(arrays)
            args, kwargs = jax.tree.unflatten(
                structure, [next(supply) if _is_operand(x) else x for x in leaves]
            )
            results, layout = jax.tree.flatten(fn(*args, **kwargs))
            untraced[:] = layout, *(None if _is_traced(x) else x for x in results)
            return list(filter(_is_traced, results))

        arrays = [*filter(_is_operand, leaves), *labels.values()]
        jaxpr, consts = jaxprs.split(jax.make_jaxpr(flat)(*arrays))
        closed_over = list(filter(_is_traced, consts))
        names = [f"closure[{i}]" for i in range(len(closed_over))]
        for root, tree in (("args", args), ("kwargs", kwargs)):
            names += [
                root + jax.tree_util.keystr(path)
                for path, x in jax.tree.leaves_with_path(tree)
                if _is_operand(x)
            ]
        stack = [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(sys._getframe())]
        code = getattr(getattr(fn, "__func__", fn), "__code__", None)
        vmaps = vmaps_in(stack, [(code, 0)] if code else [])
        variables = [*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars]
        call = cls(
            jaxpr=jaxpr,
            consts=[None if _is_traced(x) else x for x in consts],
            unflatten=functools.partial(_unflatten, untraced[0], untraced[1:]),
            names=(*names, *labels),
            axes=tuple((name, jax.lax.axis_size(name)) for name in jaxprs.axis_names(jaxpr)),
            mesh=jax.sharding.get_abstract_mesh() if any(map(_varying, variables)) else None,
            receive=receive,
            labels=tuple(labels),
            vmaps=tuple(vmap for vmap in reversed(vmaps) if not vmap.is_jaxs_own),
        )
        return call, [*closed_over, *arrays]

    def __repr__(self) -> str:
        return "<watched call>"

    @property
    def replicas(self) -> int:
        return math.prod(size for _, size in self.axes)

    @property
    def inputs(self) -> list[Var]:
        """The jaxpr's variable for each operand."""
        closed_over = [var for var, x in zip(self.jaxpr.constvars, self.consts, strict=True) if x is None]
        return [*closed_over, *self.jaxpr.invars]

    @property
    def float_results(self) -> list[int]:
        return [i for i, var in enumerate(self.jaxpr.outvars) if is_float(jaxprs.aval(var).dtype)]

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        supply = iter(operands)
        consts = [next(supply) if x is None else x for x in self.consts]
        return jax.core.eval_jaxpr(self.jaxpr, consts, *supply)


def _varying(var: Atom) -> tuple[Hashable, ...]:
    return tuple(jaxprs.aval(var).manual_axis_type.varying)


def _unflatten(
    layout: jax.tree_util.PyTreeDef, untraced: Sequence[object], results: Sequence[jax.Array]
) -> PyTree:
    supply = iter(results)
    return jax.tree.unflatten(layout, [next(supply) if x is None else x for x in untraced])


@dataclasses.dataclass(frozen=True)
class Caught:
    """A bad call, on the host."""

    call: TracedCall
    operands: Sequence[np.ndarray]  # PRNG keys are their raw data
    cotangents: Sequence[np.ndarray]  # of the float results, if it was the gradient that went wrong
    perturbed: tuple[int, ...]  # the operands that the gradient was taken of
    row: tuple[int, ...]  # its index in the outer `vmap`s
    levels: Levels  # the inner `vmap`s that it could not be taken out of, for the operands
    is_nan: bool
    infinities: tuple[int, ...]  # how many it made in each float result, or each gradient
    unused: tuple[int, ...]  # the float results that no gradient came back through
    failing: np.ndarray  # for every index in the outer `vmap`s, whether that call was bad
    labels: Sequence[np.ndarray]  # for every such index too

    def labels_at(self, row: tuple[int, ...]) -> dict[str, Number]:
        return {name: x[row].item() for name, x in zip(self.call.labels, self.labels, strict=True)}

    @property
    def population(self) -> Hashable:
        """Calls that are alike in this have the same members in their outermost `vmap`."""
        return self.symptom, self.call.vmaps[:1], self.failing.shape[:1]

    @property
    def symptom(self) -> Hashable:
        return self.is_backward, self.is_nan or self.infinities

    @property
    def is_backward(self) -> bool:
        return bool(self.perturbed)

    @functools.cached_property
    def diagnosis(self) -> Diagnosis:
        arguments = list(self.operands), list(self.cotangents)
        found = locate_known_fault(self._replay, *arguments, can_run=self.call.mesh is None)
        place = f"The call was at index {list(self.row)} of its vmap." if self.row else None
        note = " ".join(filter(None, [found.note, place]))
        note = re.sub(r"args\[0\]\[(\d+)\]", lambda match: self.call.names[int(match[1])], note)
        # The replay gives every device this one call, so the devices that it names mean nothing.
        return found.placed(replica=None).amended(note=note or None, at=self.labels_at(self.row) or None)

    def with_members(self, failed: dict[int, dict[str, Number]]) -> Diagnosis:
        """The diagnosis, with the `vmap`s around the call. `failed` has the outermost one's bad members."""
        origin, count = self.diagnosis.origin, len(self.row) + len(self.levels)
        if origin is None:
            return self.diagnosis
        axes = []
        for level, member in enumerate(self.row):
            rows = self.failing[self.row[:level]]
            members = failed if level == 0 else np.flatnonzero(rows.reshape(len(rows), -1).any(1)).tolist()
            others = tuple(other for other in members if other != member)
            labels = tuple(failed[other] for other in others) if level == 0 and self.labels else ()
            axes.append(MappedAxis(None, None, len(rows), member, others, labels))
        axes += origin.axes[: len(self.levels)]
        if len(self.call.vmaps) == count:  # or else one of them maps nothing that the call is given
            pairs = zip(axes, self.call.vmaps, strict=False)
            axes = [dataclasses.replace(x, function=vmap.function, frame=vmap.frame) for x, vmap in pairs]
        axes += origin.axes[len(self.levels) + len(self._replica_axes) :]
        origin = dataclasses.replace(origin, axes=tuple(axes))
        return self.diagnosis.amended(origin=origin, origins=(origin, *self.diagnosis.origins[1:]))

    @property
    def _replica_axes(self) -> list[tuple[Hashable, int]]:
        """The named axes for which the replay has a `vmap` stand in."""
        mesh = self.call.mesh
        return [(name, size) for name, size in self.call.axes if mesh is None or name not in mesh.manual_axes]

    def _replay(self, raw: list[jax.Array], cotangents: list[jax.Array]) -> PyTree:
        call, dtypes = self.call, [jaxprs.aval(var).dtype for var in self.call.inputs]
        run = call.run if call.mesh is None else functools.partial(_first_device, call)
        operands = [
            jax.random.wrap_key_data(x, dtype=dtype) if jnp.issubdtype(dtype, jax.dtypes.prng_key) else x
            for x, dtype in zip(raw, dtypes, strict=True)
        ]
        for name, size in self._replica_axes:  # as if every replica had made this call
            run = functools.partial(_first_replica, run, name, size)
        for mapped in reversed(self.levels):
            run = jax.vmap(run, tuple(0 if flag else None for flag in mapped))
        if not self.is_backward:
            return call.unflatten(run(*operands))

        used = [x for k, x in enumerate(cotangents) if k not in self.unused]

        def floats(varied: dict[int, jax.Array]) -> list[jax.Array]:
            results = run(*(varied.get(i, x) for i, x in enumerate(operands)))
            return [results[i] for k, i in enumerate(call.float_results) if k not in self.unused]

        (gradients,) = jax.vjp(floats, {i: operands[i] for i in self.perturbed})[1](used)
        return {f"gradient of {call.names[i]}": x for i, x in gradients.items()}


def _first_device(call: TracedCall, *operands: jax.Array) -> list[jax.Array]:
    def on_each(*copies: jax.Array) -> list[jax.Array]:
        pairs = zip(copies, map(_varying, call.inputs), strict=True)
        return [x[None] for x in call.run(*(jax.lax.pcast(x, axes, to="varying") for x, axes in pairs))]

    assert call.mesh is not None
    axes = call.mesh.manual_axes
    mesh = call.mesh.update_axis_types(dict.fromkeys(axes, AxisType.Auto))
    return [
        x[0] for x in jax.shard_map(on_each, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(axes))(*operands)
    ]


def _first_replica(
    run: Callable[..., list[jax.Array]], name: Hashable, size: int, *operands: jax.Array
) -> list[jax.Array]:
    copies = [jnp.broadcast_to(x, (size, *jnp.shape(x))) for x in operands]
    return [x[0] for x in jax.vmap(run, axis_name=name, axis_size=size)(*copies)]
