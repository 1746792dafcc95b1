"""Runs parts of a program, either compiled or one operation at a time.

`Runner` runs a block, `LoopRun` any part of a loop, and `BlockRun` steps into an iteration of a loop or a
branch of a cond, and keeps count of the position.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar, cast

import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, align, take_step
from jaxrl_sentinel.sentinel.replay.executables import Executables, chunk_size
from jaxrl_sentinel.sentinel.replay.kernels import numpy_kernel
from jaxrl_sentinel.sentinel.replay.program import Block, Branch, Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.staging import Stager, stage
from jaxrl_sentinel.upstream import quick_options

MOST_HASHED, MOST_KEPT = 16 << 20, 256 << 20
"""Bytes of one operation's operands, and of all results. Beyond either, an operation just runs again."""


class Memo:
    """Keeps the results of large loops and conds, such as a simulator's substeps.

    A search runs them again on the same operands: to enter a later iteration, and to try a mended program.
    Once full, it keeps what it has, since a loop that runs again begins with its first iteration.
    """

    def __init__(self) -> None:
        self._results: dict[tuple[Op, bytes], Arrays] = {}
        self._bytes = 0

    def run(self, compute: Callable[[Op, Arrays], Arrays], op: Op, ins: Arrays) -> Arrays:
        """`compute(op, ins)`, or what it gave before for the same bits."""
        if sum(x.nbytes for x in ins) > MOST_HASHED:
            return compute(op, ins)
        key = op, hashlib.sha256(b"".join(x.tobytes() for x in ins)).digest()
        if key in self._results:
            return self._results[key]
        outs = compute(op, ins)
        total = self._bytes + sum(x.nbytes for x in outs)
        if total <= MOST_KEPT:
            self._results[key], self._bytes = outs, total
        return outs


# Given an operation and its results, says whether to record them.
Keep = Callable[[Op, Arrays], bool]
Stack = TypeVar("Stack", bound=np.ndarray | None)


@dataclasses.dataclass(frozen=True)
class Recording:
    """The result of running a block one operation at a time."""

    outs: Arrays
    kept: dict[int, tuple[Arrays, Arrays]]  # operands and results, by the index of the operation


class Runner:
    """Runs operations, blocks and loops on NumPy arrays, and caches whatever it compiles.

    `stager` turns a block into JAX operations wherever one is compiled. With `quick`, compiling takes less
    time, but rounding is less like that of the user's own program.
    """

    def __init__(self, stager: Stager = stage, quick: bool = False) -> None:
        self.stager, self._executables = stager, Executables(stager, quick_options() if quick else {})
        self._kernel, self._memo = functools.cache(functools.partial(numpy_kernel, quick=quick)), Memo()

    def step_through(self, block: Block, ins: Arrays, keep: Keep | None = None) -> Recording:
        """Runs `block` one operation at a time. A loop or a cond counts as one, and runs compiled."""
        self._executables.start_on(block)
        env = dict(zip(block.ins, ins, strict=True))
        kept: dict[int, tuple[Arrays, Arrays]] = {}
        for index, op in enumerate(block.ops):
            operands = _read(env, op.ins)
            outs = self.run(op, operands)
            if keep is not None and keep(op, outs):
                kept[index] = operands, outs
            env.update(zip(op.outs, outs, strict=True))
            for var in op.ins:
                if block.last_use[var] == index:
                    env.pop(var, None)
        return Recording(_read(env, block.outs), kept)

    def run(self, op: Op, ins: Arrays) -> Arrays:
        """Runs one operation."""
        return self._memo.run(self._compute, op, ins) if op.is_large else self._compute(op, ins)

    def _compute(self, op: Op, ins: Arrays) -> Arrays:
        if isinstance(op, Loop):
            return LoopRun(self, op, ins).results()
        if isinstance(op, Branch):
            return self._branch(op, ins)
        return self._kernel(op)(*ins)

    def compiled(self, block: Block, ins: Arrays) -> Arrays:
        """Runs `block` compiled. Its large loops and conds are driven from Python."""
        env = dict(zip(block.ins, ins, strict=True))
        for piece, executable in self._executables.pieces(block):
            if executable is None:
                (op,) = piece.ops
                env.update(zip(op.outs, self.run(op, _read(env, op.ins)), strict=True))
            else:
                outs = executable.result()(_read(env, piece.ins))
                env.update(zip(piece.outs, map(np.asarray, outs), strict=True))
        return _read(env, block.outs)

    def _branch(self, op: Branch, ins: Arrays) -> Arrays:
        which, *operands = ins
        outs: Arrays = ()
        for block, taken in taken_branches(op, which):
            new = self.compiled(block, operands)
            outs = [np.where(align(taken, a.ndim), a, b) for a, b in zip(new, outs or new, strict=True)]
        return outs

    def iterate(
        self, loop: Loop, consts: Arrays, carries: Arrays, xs: Arrays, count: int, restart: bool
    ) -> tuple[int, Arrays]:
        """Runs up to `count` iterations; returns how many ran, and the body's outputs stacked.

        `carries` has a leading axis. Normally its first slice starts the loop. With `restart`, iteration i
        starts afresh from slice i. The same executable serves both, so both round alike.
        """
        if not loop.is_large:
            size = chunk_size(loop)
            padded = [[_pad(x, size) for x in part] for part in (carries, xs)]
            done, stacks = self._executables.chunk(loop).result()(list(consts), *padded, count, restart)
            return int(done), [np.asarray(stack)[: int(done)] for stack in stacks]
        stacks = [np.empty((count, *var.shape), var.dtype) for var in loop.body.outs]
        for i in range(count):
            carry = take_step(carries, i) if restart or i == 0 else take_step(stacks[: loop.n_carry], i - 1)
            if loop.is_while and not (restart or carry[-1].any()):
                return i, [stack[:i] for stack in stacks]
            for stack, out in zip(
                stacks, self.compiled(loop.body, [*consts, *carry, *take_step(xs, i)]), strict=True
            ):
                stack[i] = out
        return count, stacks


class LoopRun:
    """One execution of a loop, any part of which can be run again.

    Iterations are numbered in the order that they run, which in a reversed scan is backwards in time.
    """

    def __init__(self, runner: Runner, loop: Loop, ins: Arrays) -> None:
        self.runner, self.loop, self.size = runner, loop, chunk_size(loop)
        self.consts, self.init, xs = loop.split(ins)
        self.xs = self.in_running_order(xs)

    def in_running_order(self, stacks: Iterable[Stack]) -> list[Stack]:
        return [cast(Stack, x[::-1]) if self.loop.reverse and x is not None else x for x in stacks]

    def step(self, iteration: int) -> int:
        """An iteration's number in forward time: its position in `xs`, or the step that it differentiates."""
        if self._countdown is not None:
            return int(self._countdown[iteration] - self._countdown[-1] - 1)
        return self.loop.length - 1 - iteration if self.loop.reverse else iteration

    @functools.cached_property
    def _countdown(self) -> np.ndarray | None:
        """In the backward pass of a while loop, the counter of the steps that are left, at each iteration.

        Such a loop is written by hand. In Diffrax's, some iterations only recompute forward steps.
        """
        if not (self.loop.is_while and self.loop.site.backward):
            return None
        scalars = [
            i for i, x in enumerate(self.init) if x.dtype.kind == "i" and x.ndim == len(self.loop.axes)
        ]
        parts = {i: [self.init[i].ravel()[:1]] for i in scalars}
        for start, stop, stacks in self.chunks(self.init, 0, math.inf):
            for i in scalars:
                parts[i].append(stacks[i].reshape(stop - start, -1)[:, 0].copy())
        return max(filter(_counts_down, map(np.concatenate, parts.values())), key=np.ptp, default=None)

    @functools.cached_property
    def length(self) -> int:
        if not self.loop.is_while:
            return self.loop.length
        return max((stop for _, stop, _ in self.chunks(self.init, 0, math.inf)), default=0)

    def chunks(self, carry: Arrays, start: int, stop: float) -> Iterator[tuple[int, int, Arrays]]:
        """Runs from `carry` at iteration `start`. Yields each chunk's bounds and stacked outputs."""
        stop = min(stop, self.loop.limit or math.inf)
        while start < stop:
            count = int(min(self.size, stop - start))
            xs = [x[start : start + count] for x in self.xs]
            done, stacks = self.runner.iterate(
                self.loop, self.consts, [c[None] for c in carry], xs, count, False
            )
            if done:
                yield start, start + done, stacks
                carry = take_step(stacks[: self.loop.n_carry], -1)
            if done < count:
                return
            start += count

    def advance(self, carry: Arrays, start: int, stop: float) -> Arrays:
        """The carry before iteration `stop`, given the one before iteration `start`."""
        for _, _, stacks in self.chunks(carry, start, stop):
            carry = [c.copy() for c in take_step(stacks[: self.loop.n_carry], -1)]
        return carry

    def inputs(self, iteration: int) -> Arrays:
        """What the loop's body is given in this iteration."""
        return [*self.consts, *self.advance(self.init, 0, iteration), *take_step(self.xs, iteration)]

    def results(self) -> Arrays:
        if self.loop.is_while:
            last = self.advance(self.init, 0, math.inf)
            return [np.full_like(x, np.nan) if last[-1].any() and is_float(x.dtype) else x for x in last]
        carry, n_carry = self.init, self.loop.n_carry
        ys = [np.empty(var.shape, var.dtype) for var in self.loop.outs[n_carry:]]
        for start, stop, stacks in self.chunks(carry, 0, self.length):
            carry = [c.copy() for c in take_step(stacks[:n_carry], -1)]
            for y, stack in zip(self.in_running_order(ys), stacks[n_carry:], strict=True):
                y[start:stop] = stack
        return [*carry, *ys]

    def chunks_backwards(self, wanted: Callable[[int, int], bool]) -> Iterator[tuple[int, int, Arrays]]:
        """Yields the wanted chunks, last first: their bounds, and the carries from `start` to `stop`.

        No history is stored. The range is bisected, and only the carry at the start of each half is kept.
        """

        def bisect(carry: Arrays, start: int, stop: int) -> Iterator[tuple[int, int, Arrays]]:
            if stop - start > self.size:
                middle = start + self.size * (math.ceil((stop - start) / self.size) // 2)
                if wanted(middle, stop):
                    yield from bisect(self.advance(carry, start, middle), middle, stop)
                if wanted(start, middle):
                    yield from bisect(carry, start, middle)
            else:
                for _, end, stacks in self.chunks(carry, start, stop):
                    yield (
                        start,
                        end,
                        [np.concatenate([c[None], s]) for c, s in zip(carry, stacks, strict=False)],
                    )

        return bisect(self.init, 0, self.length)


def taken_branches(op: Branch, which: np.ndarray) -> Iterator[tuple[Block, np.ndarray]]:
    """Each branch that runs, and on which devices."""
    for number in np.unique(which):
        yield op.branches[int(number)], np.asarray(which == number)


def _counts_down(values: np.ndarray) -> bool:
    """By ones, to 0 or -1, which it reaches with its last value."""
    changes = np.diff(values)
    return values[-1] in (0, -1) and changes[-1:].tolist() == [-1] and set(changes.tolist()) <= {0, -1}


def _read(env: dict[Var, np.ndarray], variables: list[Var]) -> list[np.ndarray]:
    return [env[var] if var.value is None else var.value for var in variables]


def _pad(stack: np.ndarray, size: int) -> np.ndarray:
    if len(stack) == size:
        return stack
    padded = np.zeros((size, *stack.shape[1:]), stack.dtype)
    padded[: len(stack)] = stack
    return padded


@dataclasses.dataclass(frozen=True)
class Position:
    """A point in a program's execution.

    `path` holds the index of an operation in the outermost block. For a loop or a cond, the iteration or the
    branch follows, then an index in the inner block, and so on. Paths sort in the order of execution.
    `steps` holds the step of each enclosing loop in forward time, which is what a user is shown.
    """

    path: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()

    def inside(self, number: int, step: int | None = None) -> "Position":
        return Position((*self.path, number), self.steps if step is None else (*self.steps, step))

    def within(self, program: Block) -> tuple[Block, dict[Loop, int]]:
        """The block of the operation here, and the iteration of each loop around it, outermost first."""
        block, loops = program, {}
        for index, number in zip(self.path[::2], self.path[1::2], strict=False):
            op = block.ops[index]
            if isinstance(op, Loop):
                loops[op] = number
            block = op.blocks[0 if isinstance(op, Loop) else number]
        return block, loops


@dataclasses.dataclass(frozen=True)
class BlockRun:
    """One execution of a block, run one operation at a time."""

    runner: Runner
    block: Block
    ins: Arrays
    keep: Keep
    position: Position
    recording: Recording

    @classmethod
    def of(
        cls, runner: Runner, block: Block, ins: Arrays, keep: Keep, position: Position | None = None
    ) -> "BlockRun":
        return cls(runner, block, ins, keep, position or Position(), runner.step_through(block, ins, keep))

    def operands(self, index: int) -> Arrays:
        """The operands of the operation at `index`, which `keep` must have chosen."""
        return self.recording.kept[index][0]

    def enter(self, index: int, number: int) -> "BlockRun":
        """Steps through iteration `number` of the loop at `index`, or branch `number` of the cond there."""
        op, position = self.block.ops[index], self.position.inside(index)
        if isinstance(op, Loop):
            loop_run = LoopRun(self.runner, op, self.operands(index))
            block, ins = op.body, loop_run.inputs(number)
            position = position.inside(number, loop_run.step(number))
        else:
            assert isinstance(op, Branch)
            block, ins, position = op.branches[number], self.operands(index)[1:], position.inside(number)
        return BlockRun.of(self.runner, block, ins, self.keep, position)

    def follow(self, path: tuple[int, ...]) -> Iterator[tuple["BlockRun", int]]:
        """Yields each block along `path`, this one first, with the index at which the path goes on in it."""
        yield self, path[0]
        if len(path) > 1:
            yield from self.enter(path[0], path[1]).follow(path[2:])
