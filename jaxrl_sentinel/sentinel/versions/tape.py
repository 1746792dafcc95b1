"""Every value that the old version computes, with the operation and line that made it."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_sentinel.sentinel.replay.arrays import Arrays, align, take_step
from jaxrl_sentinel.sentinel.replay.program import Block, Branch, Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.runner import LoopRun, Runner, taken_branches
from jaxrl_sentinel.sentinel.replay.source import Frame, line_at

# To compile an operation takes about as long as to run it this many times by itself.
_STEPS_A_COMPILATION = 32
_FEW_OPERATIONS, _FEW_BYTES = 500, 64 << 20

RESHAPES = frozenset(
    "broadcast_in_dim constant optimization_barrier probe reshape shard squeeze unshard".split()  # noqa: SIM905
)
"""These give the same elements in the same order, so they are never to blame."""
PARTS = frozenset({"slice", "split", "unstack"})
MOVES = PARTS | frozenset(
    """all_gather concatenate dynamic_slice dynamic_update_slice gather pad ppermute rev scatter sort stack
    transpose""".split()  # noqa: SIM905
)
PICKS = frozenset({"clamp", "max", "min", "reduce_max", "reduce_min", "select_n", "top_k"})
GIVEN = "given"
"""In place of an operation's name, for an input."""


def key_of(x: np.ndarray) -> int:
    """Equal for arrays with the same elements in the same order, whatever their shapes."""
    return hash((x.dtype, x.tobytes()))


class Known(NamedTuple):
    x: np.ndarray
    key: int

    @classmethod
    def of(cls, x: np.ndarray) -> "Known":
        return cls(x, key_of(x))


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """One result of one execution of an operation."""

    name: str
    frames: Callable[[], tuple[Frame, ...]]  # the innermost, if it is known
    operands: Sequence[Known]
    result: Known


@dataclasses.dataclass(eq=False)
class Scope:
    """One execution of the whole function, or of a loop's body. The branches that it took are part of it."""

    ins: list[Known]
    entries: list[Entry] = dataclasses.field(default_factory=list)
    loops: list["OldLoop"] = dataclasses.field(default_factory=list)
    outs: list[Known] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class OldLoop(abc.ABC):
    """One execution of a loop. Its iterations are numbered in the order that they ran."""

    is_while: bool
    length: int
    n_carry: int
    operands: Sequence[Known]
    position: int  # how many of its scope's entries come before it

    @property
    @abc.abstractmethod
    def cost(self) -> int:
        """About how many operations it takes to get every iteration."""

    @abc.abstractmethod
    def iteration(self, number: int) -> Scope: ...

    @abc.abstractmethod
    def rows(self, start: int, stop: int) -> Arrays:
        """The body's outputs as the loop handed them on, stacked. It may stop early, after one at least."""

    def iterations(self) -> Iterator[Scope]:
        return map(self.iteration, range(self.length))


@dataclasses.dataclass(eq=False)
class KeptLoop(OldLoop):
    scopes: list[Scope]

    @property
    def cost(self) -> int:
        return 0

    def iteration(self, number: int) -> Scope:
        return self.scopes[number]

    def rows(self, start: int, stop: int) -> Arrays:
        columns = zip(*(scope.outs for scope in self.scopes[start:stop]), strict=True)
        return [np.stack([each.x for each in column]) for column in columns]


@dataclasses.dataclass(eq=False)
class RerunLoop(OldLoop):
    """It runs again, compiled, as it is read, and holds one chunk of iterations at a time."""

    taper: "Taper"
    run: LoopRun
    _start: int = 0
    _stop: int = 0
    _carry: Arrays = ()  # before iteration `_start`
    _stacks: Arrays = ()

    @property
    def cost(self) -> int:
        return self.length * operations_in(self.run.loop.body)

    def iteration(self, number: int) -> Scope:
        self._reach(number)
        ins = [*self.run.consts, *self._carry_before(number), *take_step(self.run.xs, number)]
        return self.taper.scope(self.run.loop.body, [Known.of(np.array(x)) for x in ins])

    def rows(self, start: int, stop: int) -> Arrays:
        self._reach(start)
        return [stack[start - self._start : stop - self._start] for stack in self._stacks]

    def _carry_before(self, number: int) -> Arrays:
        if number == self._start:
            return self._carry
        return take_step(self._stacks[: self.run.loop.n_carry], number - self._start - 1)

    def _reach(self, number: int) -> None:
        if number < self._start or not self._stop:
            self._start, self._stop, self._carry = 0, 0, self.run.init
        while self._stop <= number:
            self._carry = [x.copy() for x in self._carry_before(self._stop)]
            self._start, self._stop, self._stacks = next(
                self.run.chunks(self._carry, self._stop, self.length)
            )


def _line(op: Op) -> tuple[Frame, ...]:
    expression = op.site.expression()
    return () if expression is None else (Frame.at(expression[0], line_at(*expression)),)


def operations_in(block: Block) -> int:
    """How many a run of it executes, if each while loop takes one step."""

    def of(op: Op) -> int:
        inner = max(map(operations_in, op.blocks), default=0)
        return 1 + inner * (op.length if isinstance(op, Loop) and not op.is_while else 1)

    return sum(map(of, block.ops))


def _few_steps(loop: Loop) -> int:
    """Up to this many iterations, it is better to step through the loop than to compile it."""
    size = sum(math.prod(var.shape) * var.dtype.itemsize for op in loop.body.walk() for var in op.outs)
    operations = max(_STEPS_A_COMPILATION * loop.body.size, _FEW_OPERATIONS)
    return min(operations // max(operations_in(loop.body), 1), _FEW_BYTES // max(size, 1))


def goes_on(loop: Loop, iteration: int, carry: Arrays) -> bool:
    return bool(carry[-1].any()) if loop.is_while else iteration < loop.length


def merged(taken: np.ndarray, new: np.ndarray, other: np.ndarray) -> np.ndarray:
    """`new` on the devices that took its branch."""
    return np.where(align(taken, new.ndim), new, other)


_IEEE: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "div": np.divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
}


class PlainRunner(Runner):
    """Leaves the arithmetic that IEEE 754 defines to NumPy, which needs no compiling."""

    def __init__(self) -> None:
        super().__init__(quick=True)
        self.few_steps = functools.cache(_few_steps)

    def run(self, op: Op, ins: Arrays) -> Arrays:
        if op.name in _IEEE and ins[0].dtype in (np.float32, np.float64, np.int32):
            var = op.outs[0]
            out = np.asarray(_IEEE[op.name](*(align(x, len(var.shape)) for x in ins)))
            if (out.dtype, out.shape) == (var.dtype, var.shape):
                return [out]
        return super().run(op, ins)


class Taper:
    """Replays a program onto a tape. It leaves long loops to be run again when they are read."""

    def __init__(self, runner: PlainRunner) -> None:
        self._runner = runner
        self._constant = functools.cache(lambda var: Known.of(var.value))

    def scope(self, block: Block, ins: list[Known]) -> Scope:
        scope = Scope(ins)
        scope.outs = self._block(block, ins, scope)
        return scope

    def most_kept(self, loop: Loop) -> float:
        """The number of iterations above which the loop is not kept."""
        return self._runner.few_steps(loop)

    def results(self, op: Op, ins: Arrays) -> list[Known]:
        return list(map(Known.of, self._runner.run(op, ins)))

    def _block(self, block: Block, ins: list[Known], scope: Scope) -> list[Known]:
        env = dict(zip(block.ins, ins, strict=True))

        def read(variables: list[Var]) -> list[Known]:
            return [env[var] if var.value is None else self._constant(var) for var in variables]

        for op in block.ops:
            operands = read(op.ins)
            if isinstance(op, Loop):
                outs = self._loop(op, operands, scope)
            elif isinstance(op, Branch):
                outs = self._branch(op, operands, scope)
            else:
                outs = self.results(op, [each.x for each in operands])
            for out in outs:
                used = [operands[0], out] if isinstance(op, Branch) else [] if op.blocks else operands
                scope.entries.append(Entry(op.name, functools.partial(_line, op), used, out))
            env.update(zip(op.outs, outs, strict=True))
        return read(block.outs)

    def _branch(self, op: Branch, ins: list[Known], scope: Scope) -> list[Known]:
        outs: list[Known] = []
        for block, taken in taken_branches(op, ins[0].x):
            new = self._block(block, ins[1:], scope)
            outs = [Known.of(merged(taken, a.x, b.x)) for a, b in zip(new, outs, strict=False)] or new
        return outs

    def _loop(self, loop: Loop, ins: list[Known], scope: Scope) -> list[Known]:
        run, most = LoopRun(self._runner, loop, [each.x for each in ins]), self.most_kept(loop)
        consts, carry, _ = loop.split(ins)
        scopes: list[Scope] = []
        while goes_on(loop, len(scopes), [each.x for each in carry]):
            if max(loop.length, len(scopes) + 1) > most:
                scope.loops.append(
                    RerunLoop(loop.is_while, run.length, loop.n_carry, ins, len(scope.entries), self, run)
                )
                return list(map(Known.of, run.results()))
            xs = list(map(Known.of, take_step(run.xs, len(scopes))))
            scopes.append(self.scope(loop.body, consts + carry + xs))
            carry = scopes[-1].outs[: loop.n_carry]
        scope.loops.append(
            KeptLoop(loop.is_while, len(scopes), loop.n_carry, ins, len(scope.entries), scopes)
        )
        ys = [
            np.array([each.outs[number].x for each in scopes], var.dtype).reshape(var.shape)
            for number, var in enumerate(loop.outs[loop.n_carry :], loop.n_carry)
        ]
        return carry + list(map(Known.of, run.in_running_order(ys)))
