"""Compiles a program in which operations can be swapped for others at run time, to bisect for a cause.

A first program swaps whole operations. A second swaps one of them in a range of its results, counted over
all the times that it runs, and records its values. Each is compiled once, however many trials are made.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.sentinel.replay import operations
from jaxrl_sentinel.sentinel.replay.arrays import Array
from jaxrl_sentinel.sentinel.replay.operations import Operation
from jaxrl_sentinel.sentinel.replay.precision import wide_dtype
from jaxrl_sentinel.sentinel.replay.program import Op
from jaxrl_sentinel.sentinel.replay.staging import Bind, Trail, Values

_DEEPEST = 8  # loops within loops


class Record(NamedTuple):
    """How often an operation ran, and its values in one of those runs. Staged at first, then on the host."""

    runs: Any
    steps: Any
    ins: list[Any]
    usual: Any  # its first result
    swapped: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """Swaps whole operations. Its setting has a flag for each suspect, which is set to leave it as it is."""

    suspects: Sequence[Op]

    def keeping(self, start: int, stop: int) -> np.ndarray:
        """The setting that swaps all but `suspects[start:stop]`."""
        numbers = np.arange(len(self.suspects))
        return (start <= numbers) & (numbers < stop)

    def smallest_range(self, suffices: Callable[[np.ndarray], bool]) -> range:
        """The fewest suspects in a row that must be kept. To keep all suffices, and to keep none does not."""
        stop = first(lambda n: suffices(self.keeping(0, n)), 0, len(self.suspects))
        return range(first(lambda n: not suffices(self.keeping(n, stop)), 0, stop) - 1, stop)

    def focused(self, kept: range, number: int) -> "Focus":
        others = frozenset(op for i, op in enumerate(self.suspects) if i not in kept)
        return Focus(self.suspects[number], others)


@dataclasses.dataclass(frozen=True)
class Focus:
    """Swaps `others` always. Its setting is the range in which `op` is kept, and the position to record."""

    op: Op
    others: frozenset[Op]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the positions in one run of `op`. Several results are swapped together."""
        return self.op.outs[0].shape if len(self.op.outs) == 1 else ()

    @property
    def size(self) -> int:
        return max(math.prod(self.shape), 1)

    def keeping(self, start: int, stop: int, recorded: int = 0) -> np.ndarray:
        return np.array([start, stop, recorded // self.size], np.int64)

    def seen(self, record: Record, position: int, result: np.ndarray) -> Operation:
        where = np.arange(result.size).reshape(result.shape) == position % self.size
        steps = tuple(int(step) for step in record.steps if step >= 0)
        return operations.seen(self.op, steps, record.ins, result, where)


class Swapper(Trail):
    """Its `bind` stages each operation by `usual`, or by `swapped` where the plan and its setting say so."""

    def __init__(self, plan: Choice | Focus, setting: jax.Array, usual: Bind, swapped: Bind) -> None:
        super().__init__({"record": _blank(plan.op) if isinstance(plan, Focus) else None})
        self._plan, self._setting, self._usual, self._swapped = plan, setting, usual, swapped
        self._numbers = {op: i for i, op in enumerate(plan.suspects)} if isinstance(plan, Choice) else {}

    def bind(self, op: Op, ins: Values) -> Values:
        if isinstance(self._plan, Focus) and op is self._plan.op:
            return self._in_focus(self._plan, ins)
        if isinstance(self._plan, Focus) and op in self._plan.others:
            return self._swapped(op, ins)
        if op in self._numbers:
            return _either(self._setting[self._numbers[op]], self._usual(op, ins), self._swapped(op, ins))
        return self._usual(op, ins)

    def _in_focus(self, focus: Focus, ins: Values) -> Values:
        (start, stop, recorded), old = self._setting, self.notes["record"]
        usual, swapped = self._usual(focus.op, ins), self._swapped(focus.op, ins)
        steps = jnp.array([*self.steps, *[-1] * _DEEPEST][:_DEEPEST])
        new = Record(old.runs, steps, list(ins), usual[0], swapped[0])
        record = jax.tree.map(lambda a, b: jnp.where(old.runs == recorded, a.astype(b.dtype), b), new, old)
        self.notes = self.notes | {"record": record._replace(runs=old.runs + 1)}
        positions = old.runs * focus.size + jnp.arange(math.prod(focus.shape)).reshape(focus.shape)
        return _either((start <= positions) & (positions < stop), usual, swapped)


def first(passes: Callable[[int], bool], low: int, high: int) -> int:
    """By bisection, a number that passes while the one before it fails. `low` fails, and `high` passes."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if passes(middle) else (middle, high)
    return high


def _either(kept: Array, usual: Values, swapped: Values) -> Values:
    return [jnp.where(kept, a, b) for a, b in zip(usual, swapped, strict=True)]


def _blank(op: Op) -> Record:
    *ins, out = (jnp.zeros(var.shape, wide_dtype(var.dtype)) for var in [*op.ins, op.outs[0]])
    return Record(jnp.int64(0), jnp.full(_DEEPEST, -1), ins, out, out)
