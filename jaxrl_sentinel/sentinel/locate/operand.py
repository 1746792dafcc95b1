"""Asks how an operand left its function's domain, since a floor or a clip mends only one of the ways.

The operand is followed back to the line that took it out. The program is then run in float64, on its own
arguments and on ones that are moved by their last place, which shows what rounding had to do with it.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.locate.search.events import FORWARD, Event
from jaxrl_sentinel.sentinel.locate.tracing import Traced
from jaxrl_sentinel.sentinel.replay import operations, precision, text
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, align, first_index
from jaxrl_sentinel.sentinel.replay.context import report_progress
from jaxrl_sentinel.sentinel.replay.kernels import ELEMENTWISE, numpy_move
from jaxrl_sentinel.sentinel.replay.program import Block, Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.runner import BlockRun, LoopRun, Position
from jaxrl_sentinel.sentinel.replay.staging import Bounded, Values

Index = tuple[int, ...]

# For each primitive, how far inside its domain a value is.
_MARGINS: dict[str, Callable[[float], float]] = {
    **dict.fromkeys(["log", "log2", "pow", "rsqrt", "sqrt"], lambda x: x),
    **dict.fromkeys(["acos", "asin", "atanh", "erf_inv"], lambda x: 1 - abs(x)),
    "acosh": lambda x: x - 1,
    "log1p": lambda x: x + 1,
}
_POLES = {"div": 1, "log": 0, "log2": 0, "rsqrt": 0}  # the operand that must not be zero
_SUMS = ("add", "add_any", "cumsum", "dot_general", "eigh", "reduce_sum", "sub")
_PLACES = 30  # this many last places are still rounding
_NUDGES, _CLEAR = 5, 5  # a value is known if it is this many times what as many nudges do to it
_MOST_OPERATIONS = 3000  # in the program, if it is to be compiled in float64, and in a block that is entered


@dataclasses.dataclass(frozen=True)
class Excursion:
    """An operand outside its domain.

    It is at the `edge` if the arguments' own rounding could put it on either side, and `cancelled` if it is
    clearly inside in float64. Otherwise it is `outside`, or `unknown` if float64 could not be tried.
    """

    kind: Literal["edge", "cancelled", "outside", "unknown"]
    note: str | None


def find_excursion(traced: Traced, origin: Event) -> Excursion | None:
    pole = _POLES.get(origin.op.name) if origin.tag & FORWARD else None
    if origin.kind == "created" and pole is not None and origin.operands[pole].value == 0:
        return _cancelled_to_zero(traced, origin, pole)
    margin, value = _MARGINS.get(origin.op.name), origin.operands[0].value if origin.operands else None
    if origin.kind != "created" or margin is None or not isinstance(value, float) or not margin(value) < 0:
        return None
    walk, element = _followed(traced, origin, 0, margin)
    epsilon = float(jnp.finfo(origin.op.ins[0].dtype).eps)
    # If the edge is not at zero, the operand's own last place counts too.
    is_near = min(walk.share, abs(margin(value) / (value or 1))) <= min(_PLACES * epsilon, 0.05)
    exact = _in_float64(traced, origin, 0, element) if walk.has_sum or is_near else None
    if exact is None:
        # A tiny argument may be what rounding left in an earlier call.
        may_be_rounding = walk.has_sum or is_near or abs(margin(value)) < _PLACES * epsilon
        return Excursion("unknown" if may_be_rounding else "outside", walk.note)
    inside, swing = margin(exact[0]), np.abs(exact[1:] - exact[0]).max()
    if inside > max(_CLEAR * swing, -1e-6 * margin(value)):
        should_be = f"In float64 the operand is {exact[0]:.{7 if margin(0.0) == 0 else 12}g}."
        return Excursion("cancelled", f"{walk.note or ''} {should_be}".strip())
    # The terms may themselves be what rounding left, and then only float64 shows that they should be zero.
    is_near |= abs(inside) < -1e-6 * margin(value)
    return Excursion("edge" if is_near else "outside", walk.note)


def _cancelled_to_zero(traced: Traced, origin: Event, operand: int) -> Excursion | None:
    """If a difference is zero only by rounding, an epsilon is as wrong as a floor under a negative one."""
    walk, element = _followed(traced, origin, operand, lambda x: -1 if x == 0 else 1)
    exact = _in_float64(traced, origin, operand, element) if walk.has_difference else None
    if exact is None or not abs(exact[0]) > _CLEAR * np.abs(exact[1:] - exact[0]).max():
        return None
    return Excursion("cancelled", f"{walk.note} In float64 the operand is {exact[0]:.7g}.")


def _followed(
    traced: Traced, origin: Event, operand: int, margin: Callable[[float], float]
) -> tuple["_Walk", Index]:
    path = origin.position.path
    outer = list(traced.top.follow(path[:-2])) if len(path) > 1 else []
    run = _Scope.inside(*outer[-1], path[-2]) if outer else traced.top
    devices = tuple(size for _, size in origin.op.axes)
    device = np.unravel_index(origin.replicas[0], devices) if devices else ()
    element = _within((*map(int, device), *origin.index), origin.op.ins[operand])
    walk = _Walk(traced, margin, outer)
    walk.back(run, origin.op.ins[operand], element)
    return walk, element


def _within(element: Index, var: Var) -> Index:
    """The element of an operand that may have been broadcast."""
    return tuple(i if size > 1 else 0 for i, size in zip(element, var.shape, strict=False))


class _Scope(NamedTuple):
    """A `BlockRun` that has not been stepped through, since only a few of its operations are needed."""

    block: Block
    ins: Arrays
    position: Position

    @classmethod
    def inside(cls, run: BlockRun, index: int, number: int) -> "_Scope":
        op, position = run.block.ops[index], run.position.inside(index)
        if not isinstance(op, Loop):
            return cls(op.blocks[number], run.operands(index)[1:], position.inside(number))
        loop_run = LoopRun(run.runner, op, run.operands(index))
        return cls(op.body, loop_run.inputs(number), position.inside(number, loop_run.step(number)))


class _Walk:
    """Follows one element back for as long as it is outside the domain."""

    def __init__(
        self, traced: Traced, margin: Callable[[float], float], outer: list[tuple[BlockRun, int]]
    ) -> None:
        self._traced, self._margin, self._outer = traced, margin, outer
        self.note: str | None = None
        self.has_sum = False
        self.has_difference = False  # of two computed terms that are not zero, unlike `1 - p`
        self.share = 1.0  # the operand's size, as a share of the terms that cancelled to give it

    def back(self, run: BlockRun | _Scope, var: Var, element: Index) -> None:
        block = run.block.pruned_to([var])
        if len(block.ops) > _MOST_OPERATIONS:
            self.has_sum = True
            return
        kept = self._traced.runner.step_through(block, run.ins, lambda *_: True).kept if block.ops else {}
        made = {out: (block.ops[i], *kept[i]) for i in kept for out in block.ops[i].outs}
        while var in made:
            op, ins, outs = made[var]
            source = self._through(run, op, ins, outs[op.outs.index(var)], op.outs.index(var), element)
            if source is None:
                return
            var, element = source
        if var in run.block.ins:
            self._out_of(run, run.block.ins.index(var), element)

    def _through(
        self, run: BlockRun | _Scope, op: Op, ins: Arrays, out: np.ndarray, number: int, element: Index
    ) -> tuple[Var, Index] | None:
        """The element of an operand that was outside already, if there is one."""
        move = numpy_move(op)
        if move is not None and ins:
            starts = np.cumsum([0, *(x.size for x in ins)])
            places = [
                start + np.arange(x.size).reshape(x.shape) for start, x in zip(starts, ins, strict=False)
            ]
            place = move(*places)[number][element]
            i = int(np.searchsorted(starts, place, side="right")) - 1
            return op.ins[i], first_index(places[i] == place)
        if op.blocks:
            self.has_sum = True
            self.note = f"The operand left the domain in the `{op.name}`{text.at(operations.unseen(op))}."
            return None
        where = np.zeros(out.shape, bool)
        where[element] = True
        shown = operations.seen(op, run.position.steps, ins, out, where)
        ends = [abs(x) for each in shown.operands for x in (each.value, each.min, each.max) if x is not None]
        if op.name in _SUMS or not self.has_sum:
            self.note = f"The operand left the domain{text.at(shown)}, where {text.equation(shown)}."
        if op.name in _SUMS:
            largest = max(ends, default=0) ** (2 if op.name == "dot_general" else 1)
            self.has_sum, self.share = True, self.share * min(abs(out[element].item()) / (largest or 1), 1)
            is_computed = all(var.value is None for var in op.ins)
            self.has_difference |= op.name in ("add", "sub") and is_computed and largest > 0
        if op.name not in ELEMENTWISE:
            self.has_sum |= op.name not in _SUMS  # a gather, for one, may pick the result of a sum
            return None
        for i, (var, x) in enumerate(zip(op.ins, ins, strict=True)):
            value = np.broadcast_to(align(x, out.ndim), out.shape)[element].item()
            is_passed_on = op.name not in ("clamp", "max", "min", "select_n") or value == out[element]
            is_term = not (op.name == "sub" and i == 1)
            if var.value is None and is_passed_on and is_term and self._margin(value) < 0:
                return var, _within(element, var)
        return None

    def _out_of(self, run: BlockRun | _Scope, number: int, element: Index) -> None:
        """From an input of the block to where that came from."""
        if not self._outer:
            if not (self.has_sum or run.position.path):
                path = list(self._traced.given)[number]
                self.note = f"The operand comes from {path}, which was outside the domain already."
            return
        outer, index = self._outer.pop()
        op, iteration = outer.block.ops[index], run.position.path[-1]
        if not isinstance(op, Loop):
            self.back(outer, op.ins[number + 1], element)
        elif number >= op.n_consts + op.n_carry:
            self.back(outer, op.ins[number], (run.position.steps[-1], *element))
        elif number < op.n_consts or iteration == 0:
            self.back(outer, op.ins[number], element)
        else:
            # One step is enough: had it been outside for longer, that step would have failed.
            self._outer = []
            self.back(_Scope.inside(outer, index, iteration - 1), op.body.outs[number - op.n_consts], element)


def _in_float64(traced: Traced, origin: Event, operand: int, element: Index) -> np.ndarray | None:
    """The operand as it should be, and then for a few other roundings of the arguments."""
    path, whole = origin.position.path, traced.program
    last = whole.ops[path[0]]
    program = Block(
        whole.ins, [*Block(whole.ins, whole.ops[: path[0]], []).pruned_to(last.ins).ops, last], []
    )
    if program.size > _MOST_OPERATIONS:
        return None
    loops = origin.position.within(whole)[1]
    steps = [loop.length - 1 - number if loop.reverse else number for loop, number in loops.items()]

    def function(ins: Values) -> jax.Array:
        trail = Bounded(jnp.float64(np.nan))

        def bind(op: Op, operands: Values) -> Values:
            if op is origin.op:
                is_now = jnp.all(jnp.array(trail.steps, int) == jnp.array(steps, int))
                trail.notes = jnp.where(is_now, operands[operand][element], trail.notes)
            return precision.bind_wide(op, operands)

        precision.stage_wide(program, ins, bind, trail)
        return trail.notes

    def nudged(x: np.ndarray) -> np.ndarray:
        if not is_float(x.dtype):
            return x
        return np.asarray(
            precision.widen(x) * (1 + float(jnp.finfo(x.dtype).eps) * rng.uniform(-1, 1, x.shape))
        )

    report_progress("running again in float64")
    rng, run = np.random.default_rng(0), precision.compiled(function)
    trials = [
        list(map(precision.widen, traced.ins)),
        *(list(map(nudged, traced.ins)) for _ in range(_NUDGES)),
    ]
    values = np.array([run(ins) for ins in trials])
    return values if np.isfinite(values).all() else None
