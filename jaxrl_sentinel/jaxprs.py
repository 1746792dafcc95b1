"""Everything that depends on how a particular version of JAX lays out a jaxpr."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, TypeAlias, TypeVar, cast

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.interpreters import partial_eval

Closed: TypeAlias = ClosedJaxpr | Jaxpr
"""A jaxpr, with its constants if it has any."""
Atom: TypeAlias = Var | Literal
Params: TypeAlias = dict[str, Any]
"""Those of a primitive."""
Value = TypeVar("Value")

# Primitives that only run a jaxpr on their operands, and the parameter that holds it.
_CALLS = {
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "composite": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_partitioning": "call",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "eval_jaxpr": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "remat_opt": "fwd_jaxpr",
}

_DRAWS = ("random_bits", "random_gamma")

_RULES = ("custom_jvp_call", "custom_linear_solve", "custom_vjp_call")

# Primitives that change where a value lives or what is known about it, but not the value.
IDENTITIES = frozenset(
    """copy device_put layout_constraint mesh_cast name preduced pvary relayout reshard sharding_constraint
    stage stop_gradient with_memory_space_constraint""".split()  # noqa: SIM905
)

COLLECTIVES = frozenset(
    """all_gather all_gather_invariant all_to_all pmax pmin ppermute psum psum_invariant
    reduce_scatter""".split()  # noqa: SIM905
)


def split(closed: Closed) -> tuple[Jaxpr, Sequence[jax.Array]]:
    """A jaxpr and the values of its constants, whether or not it comes wrapped in a `ClosedJaxpr`."""
    return cast(Jaxpr, getattr(closed, "jaxpr", closed)), getattr(closed, "consts", ())


def prune(closed: Closed) -> tuple[Jaxpr, Sequence[jax.Array]]:
    """Like `split`, without the equations at any depth that the outputs do not need."""
    jaxpr, consts = split(_lowered(closed))
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0], consts


def whole(closed: Closed) -> tuple[Jaxpr, Sequence[jax.Array]]:
    """Like `prune`, with every equation."""
    return split(_lowered(closed))


def needed_inputs(closed: Closed, outputs: Sequence[bool]) -> list[bool]:
    """For each input, whether any of these outputs depends on it."""
    return list(partial_eval.dce_jaxpr(split(_lowered(closed))[0], outputs)[1])


def needed_in_a_loop(closed: Closed, carried: Sequence[bool], others: Sequence[bool]) -> list[bool]:
    """For a jaxpr whose first outputs are its first inputs in the next call: which of those can matter.

    `carried` marks those among them that matter in themselves, and `others` the remaining outputs that do.
    """
    inputs = needed_inputs(closed, [*carried, *others])
    more = [mine or needed for mine, needed in zip(carried, inputs, strict=False)]
    return more if more == list(carried) else needed_in_a_loop(closed, more, others)


def _lowered(closed: Closed) -> Closed:
    """In newer versions, some functions stage a high-level primitive that stands for ordinary ones."""
    is_high = split(closed)[0].is_high and hasattr(partial_eval, "lower_jaxpr2")
    return partial_eval.lower_jaxpr2(closed) if is_high else closed  # type: ignore[attr-defined, unused-ignore]


def callee(eqn: JaxprEqn, operands: list[Value]) -> tuple[ClosedJaxpr, list[Value]] | None:
    """The jaxpr that `eqn` merely calls, and the operands it passes on."""
    if eqn.primitive.name == "custom_linear_solve":
        counts = eqn.params["const_lengths"]
        start = counts.matvec + counts.vecmat
        return eqn.params["jaxprs"].solve, operands[start : start + counts.solve] + operands[sum(counts) :]
    body = eqn.params.get(_CALLS.get(eqn.primitive.name, ""))
    return None if body is None else (body, operands)


def is_foreign(eqn: JaxprEqn) -> bool:
    """Whether its primitive was defined outside JAX."""
    impl = eqn.primitive.impl
    module = getattr(getattr(impl, "func", impl), "__module__", None) or ""
    return module.partition(".")[0] != "jax" and eqn.primitive.name != "probe"


def has_own_derivative(eqn: JaxprEqn) -> bool:
    """Whether somebody wrote a rule for its derivative, which JAX uses in place of its own."""
    return eqn.primitive.name in _RULES or is_foreign(eqn)


def is_defined_in_jax(eqn: JaxprEqn) -> bool:
    """Whether the function with a custom derivative is one of JAX's."""
    body = eqn.params.get("call_jaxpr")
    file = None if body is None else split(body)[0].debug_info.func_filename
    return file is not None and Path(file).is_relative_to(Path(jax.__file__).parent)


def is_draw(eqn: JaxprEqn) -> bool:
    """Whether it is one call of a sampler in `jax.random`, however often that uses its key inside."""
    if eqn.primitive.name != "jit":
        return eqn.primitive.name in _DRAWS
    body = split(eqn.params["jaxpr"])[0]
    if body.debug_info.func_filename != inspect.getfile(jax.random.normal):
        return False
    names = {inner.primitive.name for inner in equations(body)}
    return "shard_map" not in names and not names.isdisjoint(_DRAWS)


def is_overwrite(eqn: JaxprEqn) -> bool:
    """Whether it is `x.at[i].set(y)`. The same primitive stands for `x.at[i].apply(f)`."""
    return eqn.primitive.name == "scatter" and eqn.params["update_jaxpr"] is None


def transformations(eqn: JaxprEqn) -> set[str]:
    """The names, such as "jvp", of those that staged it, and of its named scopes."""
    return {entry.name for entry in eqn.source_info.name_stack.stack}


def function_name(eqn: JaxprEqn) -> str:
    """That of the function with a custom derivative, or else that of the primitive."""
    body = eqn.params.get("call_jaxpr")
    name = split(body)[0].debug_info.func_name if body is not None else ""
    return name if name.isidentifier() else eqn.primitive.name


def implementation(eqn: JaxprEqn) -> tuple[Jaxpr, Sequence[jax.Array]] | None:
    """What a primitive from outside JAX does, if it is written in JAX, as Equinox's and Lineax's are."""
    if not is_foreign(eqn):
        return None
    impl, operands, results = eqn.primitive.impl, shapes(eqn.invars), shapes(eqn.outvars)
    try:
        jaxpr, consts = prune(jax.make_jaxpr(lambda *xs: impl(*xs, **eqn.params))(*operands))
    except Exception:  # it needs concrete values
        return None
    same = [(x.shape, x.dtype) for x in shapes(jaxpr.outvars)] == [(x.shape, x.dtype) for x in results]
    binds_itself = any(inner.primitive is eqn.primitive for inner in equations(jaxpr))
    return (jaxpr, consts) if same and not binds_itself else None


def aval(atom: Atom) -> jax.core.ShapedArray:
    """The type of a variable or a literal that holds an array."""
    return cast(jax.core.ShapedArray, atom.aval)


def shapes(variables: Sequence[Atom]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in map(aval, variables)]


def trace_beside(
    eqn: JaxprEqn, function: Callable[..., object], axes: Sequence[tuple[str, int]], *like: Sequence[Atom]
) -> ClosedJaxpr:
    """Traces `function` as if it stood next to `eqn`. It takes lists of values like these variables."""
    with eqn.ctx.manager:
        return jax.make_jaxpr(function, axis_env=list(axes))(*([x.aval for x in each] for each in like))


def scan_layout(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in eqn.params:
        consts, carry, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
        return len(list(consts)), len(list(carry))
    return eqn.params["num_consts"], eqn.params["num_carry"]


def manual_axes(eqn: JaxprEqn) -> tuple[tuple[str, int], ...]:
    """Name and size of each mesh axis that a `shard_map` maps over."""
    sizes = eqn.params["mesh"].shape
    return tuple((name, size) for name, size in sizes.items() if name in eqn.params["newly_manual_axes"])


def unplaced(params: Params) -> Params:
    """An equation's parameters without its placement on a mesh, so that it runs on one device."""
    return {key: None if key in ("sharding", "out_sharding") else value for key, value in params.items()}


def holds_only_arrays(closed: Closed) -> bool:
    """False if the jaxpr itself handles references or tokens, which cannot be replayed one at a time."""
    jaxpr, _ = split(closed)
    variables = [*jaxpr.constvars, *jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    return all(isinstance(var.aval, jax.core.ShapedArray) for var in variables)


def inner_jaxprs(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    return jaxprs_in_params(eqn.params)


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations at any depth. Those of a jaxpr that is called twice come once."""
    pending, seen = [jaxpr], set[int]()
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            inner = [body for body in inner_jaxprs(eqn) if id(body) not in seen]
            seen.update(map(id, inner))
            pending += inner


def needs_transposing(closed: Closed) -> bool:
    """Whether it is the forward-mode derivative of a `custom_vjp`, which can be traced but not run."""
    return any(eqn.primitive.name == "custom_lin" for eqn in equations(prune(closed)[0]))


def axis_names(jaxpr: Jaxpr) -> set[Hashable]:
    """The names of the mapped axes that its collectives use."""
    effects: Iterable[Any] = jaxpr.effects  # JAX does not export their type
    return {effect.name for effect in effects if type(effect).__name__ == "NamedAxisEffect"}


def has_side_effects(eqn: JaxprEqn) -> bool:
    """JAX counts the use of a mapped axis as an effect too."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def is_transposed(eqn: JaxprEqn, enclosing: bool) -> bool:
    """Whether `eqn` computes cotangents. What `remat` recomputes on the way back does not count."""
    for entry in eqn.source_info.name_stack.stack:
        if (type(entry).__name__, entry.name) == ("Transform", "transpose"):
            enclosing = True
        elif entry.name == "rematted_computation":
            enclosing = False
    return enclosing


def call_stack(eqn: JaxprEqn) -> list[tuple[CodeType, int]]:
    """The code objects and bytecode offsets that staged `eqn`, innermost first."""
    traceback = eqn.source_info.traceback
    return [] if traceback is None else list(zip(*traceback.raw_frames(), strict=True))
