"""Bisects for the shortest run of operations that must be exact for a difference to go.

The first of them is where the digits are rounded away. The last is where that starts to matter.
"""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.compare.sides import Difference, Sides, errors
from jaxrl_sentinel.sentinel.replay import precision
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.context import report_progress
from jaxrl_sentinel.sentinel.replay.kernels import numpy_move
from jaxrl_sentinel.sentinel.replay.operations import Number, Operation
from jaxrl_sentinel.sentinel.replay.program import Block, Op
from jaxrl_sentinel.sentinel.replay.staging import Values, bind_op, stage
from jaxrl_sentinel.sentinel.replay.swaps import Choice, Focus, Record, Swapper, first

# These only pick among their operands, so they round nothing.
_EXACT = frozenset(
    """abs all_gather clamp dynamic_slice dynamic_update_slice gather max min neg reduce_max reduce_min
    scatter select_n""".split()  # noqa: SIM905
)
_GONE = 0.1  # of the error
_MAGNIFIES, _PLACES = 8, 30  # last places
_SIGNS = np.array([[1.0, -1.0], [-1.0, 1.0], [1.0, 1.0], [-1.0, -1.0]])  # for each trial, of two operands


class Spot(NamedTuple):
    """One execution of an operation. Its operands are exact, and its result is what its own dtype gives."""

    op: Op
    operation: Operation
    exact: Number  # what the result should be
    runs: int  # how many times it must be exact

    @property
    def magnifies(self) -> bool:
        result, dtype = self.operation.result.value, self.op.outs[0].dtype
        allowed = _MAGNIFIES * float(jnp.finfo(dtype).eps) * abs(self.exact) if is_float(dtype) else 0
        return result is None or not abs(result - self.exact) <= allowed

    @property
    def reads_out_of_range(self) -> bool:
        """Whether an operand is too large or too small for its dtype."""
        pairs = zip(self.op.ins, self.operation.operands, strict=True)
        sizes = [(var, x.value if x.min is None else max(abs(x.min), abs(x.max or 0))) for var, x in pairs]
        return any(is_out_of_range(size, var.dtype) for var, size in sizes if size is not None)


class Origin(NamedTuple):
    spot: Spot
    other: Op | None  # the other end of the run of operations
    is_last: bool  # whether `spot` is the end that magnifies


def is_out_of_range(value: Number, dtype: np.dtype) -> bool:
    if not is_float(dtype):
        return False
    return 0 < abs(value) < float(jnp.finfo(dtype).tiny) or float(jnp.finfo(dtype).max) < abs(value) < np.inf


def find(sides: Sides, difference: Difference) -> Origin | None:
    for model in _models(sides):
        origin = _Bisection(sides, difference, model).origin()
        if origin:
            return origin
    return None


class _Model(abc.ABC):
    """What it means for an operation to be exact, and to be rough."""

    def __init__(self, device: jax.Device | None = None) -> None:
        self.device = device

    def is_suspect(self, op: Op) -> bool:
        only_picks = op.blocks or numpy_move(op) or op.name in _EXACT or precision.has_fixed_dtypes(op)
        return not only_picks and any(is_float(var.dtype) for var in [*op.ins, *op.outs])

    def exact(self, op: Op, ins: Values) -> Values:
        return precision.bind_wide(op, ins)

    @abc.abstractmethod
    def rough(self, op: Op, ins: Values, signs: jax.Array) -> Values: ...

    def staged(self, program: Block, ins: Values, swapper: Swapper) -> Values:
        return precision.stage_wide(program, ins, swapper.bind, swapper)


class _Rounded(_Model):
    """After the first trial, some operands are rounded the other way, since two roundings can cancel."""

    def rough(self, op: Op, ins: Values, signs: jax.Array) -> Values:
        def pushed(number: int, x: jax.Array) -> jax.Array:
            dtype = op.ins[number].dtype
            if not is_float(dtype):
                return x
            rest = x - precision.widen(x.astype(dtype))
            beyond = x + jnp.sign(rest) * jnp.abs(x) * (float(jnp.finfo(dtype).eps) / 2)
            return jnp.where((signs != _SIGNS[0])[number % 2] & jnp.isfinite(rest), beyond, x)

        return precision.bind_narrow(op, [pushed(*each) for each in enumerate(ins)])


class _Shaken(_Model):
    """Moves each operand by its last place. That stands for rounding which only a compiled program has."""

    def rough(self, op: Op, ins: Values, signs: jax.Array) -> Values:
        def shaken(number: int, x: jax.Array) -> jax.Array:
            var = op.ins[number]
            is_computed = is_float(var.dtype) and var.value is None
            return x * (1 + signs[number % 2] * float(jnp.finfo(var.dtype).eps)) if is_computed else x

        return precision.bind_wide(op, [shaken(*each) for each in enumerate(ins)])


class _Matmuls(_Model):
    def is_suspect(self, op: Op) -> bool:
        return "precision" in op.params

    def exact(self, op: Op, ins: Values) -> Values:
        return precision.bind_highest(op, ins)

    def rough(self, op: Op, ins: Values, signs: jax.Array) -> Values:
        return bind_op(op, ins)

    def staged(self, program: Block, ins: Values, swapper: Swapper) -> Values:
        return stage(program, ins, swapper.bind, trail=swapper)


def _models(sides: Sides) -> Iterator[_Model]:
    if sides.against == "highest":
        yield _Matmuls()
        return
    yield _Rounded()
    if isinstance(sides.against, jax.Device):
        yield _Rounded(sides.against)
    yield _Shaken()


class _Bisection:
    """Each trial runs on nudged arguments too, so that a lucky rounding does not pass for a cure."""

    def __init__(self, sides: Sides, difference: Difference, model: _Model) -> None:
        self._sides, self._difference, self._model = sides, difference, model
        self._trials = list(zip([sides.ins, *sides.nudged(_PLACES)], _SIGNS, strict=True))
        self._choice = Choice(list(filter(model.is_suspect, sides.program.walk())))
        self._compiled = functools.cache(self._compile)

    def origin(self) -> Origin | None:
        report_progress("bisecting for the operation")
        choice = self._choice
        if not choice.suspects or self._error < _GONE * min(self._difference.distance, self._size):
            return None
        needed = choice.smallest_range(functools.partial(self._cures, choice))
        start, end = choice.suspects[needed[0]], choice.suspects[needed[-1]]
        spot = self._spot(choice.focused(needed, needed[-1]))
        if start is end or (spot.magnifies and not spot.reads_out_of_range and not narrows(start)):
            return Origin(spot, None if start is end else start, True)
        return Origin(self._spot(choice.focused(needed, needed[0])), end, False)

    def _spot(self, focus: Focus) -> Spot:
        def record(position: int) -> Record:
            return self._run(focus, focus.keeping(0, position, position), self._trials[0])[1]["record"]

        def cures(start: int, stop: int) -> bool:
            return self._cures(focus, focus.keeping(start, stop))

        report_progress("bisecting for the step")
        total = max(int(record(0).runs), 1) * focus.size
        stop = first(lambda stop: cures(0, stop), 0, total)
        start = first(lambda start: not cures(start, stop), 0, stop) - 1
        found = record(start)
        exact = found.usual.flat[start % focus.size].item()
        runs = (stop - 1) // focus.size - start // focus.size + 1
        return Spot(focus.op, focus.seen(found, start, found.swapped), exact, runs)

    @functools.cached_property
    def _exact(self) -> np.ndarray:
        return self._results(self._choice, self._choice.keeping(0, len(self._choice.suspects)))

    @functools.cached_property
    def _size(self) -> float:
        """Stands in for an error that is infinite."""
        return float(abs(self._exact[0])) if is_float(self._exact.dtype) and self._exact[0] else 1.0

    @functools.cached_property
    def _error(self) -> float:
        error = errors(self._results(self._choice, self._choice.keeping(0, 0)), self._exact).max()
        return float(error) if np.isfinite(error) else self._size

    def _cures(self, plan: Choice | Focus, setting: np.ndarray) -> bool:
        allowed = _GONE * min(self._error, 3 * self._difference.distance, self._size)
        results = (self._run(plan, setting, trial)[0] for trial in self._trials)
        return all(
            errors(result, exact) <= allowed for result, exact in zip(results, self._exact, strict=True)
        )

    def _results(self, plan: Choice | Focus, setting: np.ndarray) -> np.ndarray:
        return np.array([self._run(plan, setting, trial)[0] for trial in self._trials])

    def _run(
        self, plan: Choice | Focus, setting: np.ndarray, trial: tuple[Arrays, np.ndarray]
    ) -> tuple[np.ndarray, PyTree]:
        with jax.default_device(self._model.device or jax.config.values["jax_default_device"]):
            return self._compiled(plan)(*trial, setting)

    def _compile(self, plan: Choice | Focus) -> Callable[..., tuple[np.ndarray, PyTree]]:
        model, program, difference = self._model, self._sides.program, self._difference

        def function(ins: Values, signs: jax.Array, setting: jax.Array) -> tuple[jax.Array, PyTree]:
            swapper = Swapper(plan, setting, model.exact, functools.partial(model.rough, signs=signs))
            return model.staged(program, ins, swapper)[difference.output][difference.index], swapper.notes

        return precision.compiled(function)


def narrows(op: Op) -> bool:
    """Whether it casts to a float with fewer digits."""
    if op.name != "convert_element_type":
        return op.name == "reduce_precision"
    old, new = op.ins[0].dtype, op.outs[0].dtype
    return is_float(new) and (new.itemsize < old.itemsize or not is_float(old))
