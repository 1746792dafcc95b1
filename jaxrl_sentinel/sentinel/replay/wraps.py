"""Finds an integer that wraps and does harm, by running the program again with its integers in 64 bits.

Hashes and random generators wrap on purpose. They are known by their form, and keep their own dtypes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.sentinel.replay import precision
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, SameArray
from jaxrl_sentinel.sentinel.replay.context import report_progress
from jaxrl_sentinel.sentinel.replay.dependence import Dependence, Marks, union
from jaxrl_sentinel.sentinel.replay.kernels import kernel, numpy_move
from jaxrl_sentinel.sentinel.replay.operations import Operation
from jaxrl_sentinel.sentinel.replay.program import Block, Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.staging import Bounded, Values, bind_op, stage
from jaxrl_sentinel.sentinel.replay.swaps import Choice, Focus, Record, Swapper, first

_ARITHMETIC = frozenset(
    """abs add conv_general_dilated cumprod cumsum dot_general integer_pow mul neg psum psum_invariant
    reduce_prod reduce_sum reduce_window_sum scatter-add scatter-mul scatter-sub shift_left square
    sub""".split()  # noqa: SIM905
)
# These cannot wrap, and mean the same for integers of any width.
_PASSING = frozenset(
    """clamp div dynamic_slice dynamic_update_slice eq gather ge gt le lt max min ne pow reduce_max
    reduce_min scatter select_n sign""".split()  # noqa: SIM905
)
_MIXING = ("bitcast_convert_type", "or", "random_bits", "random_seed", "random_wrap", "threefry2x32", "xor")
_FULL_RANGES = (2.0**31, 2.0**32, 2.0**-31, 2.0**-32)
# An odd constant of this size is a hash's. Those that count things are smaller, or round.
_MAGIC = {"mul": 1 << 12, "add": 1 << 24}


class Wrap(NamedTuple):
    op: Op
    operation: Operation
    exact: int  # what its result should have been

    @property
    def remedy(self) -> str:
        dtype = self.op.outs[0].dtype
        wider = "`jnp.int32` or `jnp.float32`"
        if dtype.itemsize == 4:
            wider = "`jnp.float32`, which keeps 7 digits, or to `jnp.int64` with `jax_enable_x64`"
        return (
            f"An integer wraps here: {dtype} runs from {np.iinfo(dtype).min:,} to {np.iinfo(dtype).max:,}, "
            f"and the result is {self.exact:,}. Cast the value to {wider}, before this line, and keep it so. "
            "A floor or a clip further on would only hide it."
        )


class Wraps:
    """The integers that wrap in one call. With `before`, only those that this operation depends on."""

    def __init__(self, program: Block, ins: Arrays, before: Op | None = None) -> None:
        self._program, self._ins, self._compiled = program, ins, functools.cache(self._compile)
        self._suspects = _suspects(program)
        feeding = self._suspects if before is None else _feeding(program, self._suspects, before)
        self._choice = Choice(self._wrapped(feeding) if feeding else [])

    def __bool__(self) -> bool:
        return bool(self._choice.suspects)

    def outputs(self, wrapping: bool) -> Arrays:
        """As they are, or as they would be if nothing wrapped. Floats are rounded alike in both."""
        return self._run(self._choice, np.full(len(self._choice.suspects), wrapping))[0]

    def first(self, is_harmed: Callable[[Arrays], bool]) -> Wrap | None:
        """The first wrap that gives harmed outputs, if they are harmed only when something wraps."""
        if not self or is_harmed(self.outputs(False)) or not is_harmed(self.outputs(True)):
            return None
        report_progress("bisecting for the integer that wraps")
        needed = self._choice.smallest_range(lambda setting: is_harmed(self._run(self._choice, setting)[0]))
        focus = self._choice.focused(needed, needed[0])

        def record(position: int) -> Record:
            return self._run(focus, focus.keeping(0, position + 1, position))[1]["record"]

        total = max(int(record(0).runs), 1) * focus.size
        position = first(lambda stop: is_harmed(self._run(focus, focus.keeping(0, stop))[0]), 0, total) - 1
        found = record(position)
        (exact,) = precision.compiled(lambda ins: _exact(focus.op, list(map(_widen, ins))))(found.ins)
        shown = focus.seen(found, position, found.usual)
        return Wrap(focus.op, shown, int(exact.flat[position % focus.size]))

    def _wrapped(self, suspects: Sequence[Op]) -> list[Op]:
        """Only what these need is compiled, which for a counter is very little."""
        numbers = {op: i for i, op in enumerate(suspects)}

        def function(ins: Values) -> list[jax.Array]:
            trail = Bounded([jnp.array(False)] * len(suspects))

            def bind(op: Op, operands: Values) -> Values:
                outs = bind_op(op, operands)
                if op in numbers:
                    wraps = (_exact(op, list(map(_widen, operands)))[0] != _widen(outs[0])).any()
                    trail.notes = [x | wraps if i == numbers[op] else x for i, x in enumerate(trail.notes)]
                return outs

            stage(self._program, ins, bind, trail=trail)
            return trail.notes

        flags = precision.compiled(function)(self._ins)
        return [op for op, wraps in zip(suspects, flags, strict=True) if wraps]

    def _run(self, plan: Choice | Focus, setting: np.ndarray) -> tuple[Arrays, PyTree]:
        return self._compiled(plan)(self._ins, setting)

    def _compile(self, plan: Choice | Focus) -> Callable[..., tuple[Arrays, PyTree]]:
        suspects, wrapped = set(self._suspects), set(self._choice.suspects)

        def usual(op: Op, ins: Values) -> Values:
            is_exact = (op in suspects and op not in wrapped) or _passes_on(op)
            return _exact(op, ins) if is_exact else _as_written(op, ins)

        def function(ins: Values, setting: jax.Array) -> tuple[Values, PyTree]:
            swapper = _Swapper(plan, setting, usual, _exact)
            wide = list(map(_widen, ins))
            outs = stage(self._program, wide, swapper.bind, lambda x: jnp.asarray(_widen(x)), swapper)
            return outs, swapper.notes

        return precision.compiled(function)


class _Swapper(Swapper, Bounded):
    pass


def _is_narrow(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize < 8


def _widen(x: SameArray) -> SameArray:
    return x.astype(np.int64) if isinstance(x.dtype, np.dtype) and _is_narrow(x.dtype) else x


def _exact(op: Op, ins: Values) -> Values:
    dtypes = [key for key, value in op.params.items() if isinstance(value, np.dtype) and _is_narrow(value)]
    return kernel(op, None, **dict.fromkeys(dtypes, np.dtype(np.int64)))(*ins)


def _as_written(op: Op, ins: Values) -> Values:
    narrow = [x.astype(var.dtype) if _is_narrow(var.dtype) else x for x, var in zip(ins, op.ins, strict=True)]
    return list(map(_widen, bind_op(op, narrow)))


def _passes_on(op: Op) -> bool:
    if not any(_is_narrow(var.dtype) for var in op.ins) or any(var.key_dtype for var in op.ins):
        return False
    if op.name == "convert_element_type":
        new = op.outs[0].dtype
        return new.kind not in "iu" or new.itemsize > op.ins[0].dtype.itemsize
    return op.name in _PASSING or numpy_move(op) is not None


def _can_wrap(op: Op) -> bool:
    if not (op.outs and _is_narrow(op.outs[0].dtype)):
        return False
    if op.name == "convert_element_type":
        return op.ins[0].dtype.kind in "iu" and op.outs[0].dtype.itemsize < op.ins[0].dtype.itemsize
    return op.name in _ARITHMETIC and "randint" not in op.site.jax_functions()


def _suspects(program: Block) -> list[Op]:
    """The integer arithmetic, other than a hash's: all that leads to or from a telltale operation."""
    ops = list(program.walk())
    arithmetic = list(filter(_can_wrap, ops))
    if not arithmetic:
        return []
    marks = {op: 1 << i for i, op in enumerate(arithmetic + [op for op in ops if _mixes(op)])}

    def transfer(op: Op, ins: list[Marks]) -> list[Marks]:
        if op.name in ("dynamic_slice", "gather"):  # an index is no part of the value
            ins = ins[:1]
        # A remainder, or a few of a hash's bits, is an ordinary number again.
        ends = op.name in ("and", "rem", "shift_right_logical") or any(var.key_dtype for var in op.ins)
        is_whole = [var.dtype.kind in "iu" or op.name == "convert_element_type" for var in op.outs]
        carried = 0 if ends and op not in marks else union(ins) | marks.get(op, 0)
        return [carried if flag else 0 for flag in is_whole]

    made_from, constant = Dependence(program, [0] * len(program.ins), transfer), _Constants(ops)

    def behind(op: Op) -> Marks:
        return union(made_from[var] for var in op.ins)

    def is_telltale(op: Op) -> bool:
        values = [x for x in map(constant, op.ins) if x is not None and x.size]
        if op not in marks:  # a whole range of integers is scaled to one
            return op.name in ("div", "mul") and any(float(abs(x.flat[0])) in _FULL_RANGES for x in values)
        if op.name not in _MAGIC:
            return _mixes(op)
        odd = max((np.abs(x[x % 2 == 1].astype(np.int64)).max(initial=0) for x in values), default=0)
        repeats = (mark for other, mark in marks.items() if other.site.expression() == op.site.expression())
        return odd >= _MAGIC[op.name] or (op.name == "mul" and odd > 1 and bool(behind(op) & union(repeats)))

    telltales = [op for op in ops if (op in marks or behind(op)) and is_telltale(op)]
    own, earlier = union(marks.get(op, 0) for op in telltales), union(map(behind, telltales))
    return [op for op in arithmetic if not (marks[op] & (own | earlier) or behind(op) & own)]


def _mixes(op: Op) -> bool:
    return op.name in _MIXING and any(var.dtype.kind in "iu" for var in op.outs)


class _Constants:
    """Gives the constant that a variable is a copy of, even one from outside its loop or branch."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._passed: dict[Var, Var] = {}
        for op in ops:
            given = op.ins[: op.n_consts] if isinstance(op, Loop) else op.ins[1:]
            for block in op.blocks:
                self._passed.update(zip(block.ins, given, strict=False))

    def __call__(self, var: Var) -> np.ndarray | None:
        op = var.producer
        if op is not None and op.ins and (op.name == "convert_element_type" or numpy_move(op)):
            return self(op.ins[0])
        return self(self._passed[var]) if var in self._passed else var.value


def _feeding(program: Block, suspects: Sequence[Op], target: Op) -> list[Op]:
    marks = {op: 1 << i for i, op in enumerate(suspects)}

    def transfer(op: Op, ins: list[Marks]) -> list[Marks]:
        return [union(ins) | marks.get(op, 0)] * len(op.outs)

    reached = Dependence(program, [0] * len(program.ins), transfer)
    behind = union(reached[var] for var in target.ins)
    return [op for op in suspects if marks[op] & behind]
