"""Runs parts of a program: compiled where it can, one operation at a time where it must."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_sentinel.sentinel.locate.arrays import Arrays, align, any_bad
from jaxrl_sentinel.sentinel.locate.kernels import runner
from jaxrl_sentinel.sentinel.locate.program import Block, Branch, Loop, Op, Var
from jaxrl_sentinel.sentinel.locate.progress import announce
from jaxrl_sentinel.sentinel.locate.staging import Stager, stage, stage_muted

# A loop runs in chunks of at most this many iterations and about this many bytes.
CHUNK_STEPS, CHUNK_BYTES = 1024, 16 << 20


@dataclasses.dataclass(frozen=True)
class Opened:
    """A block that was run one operation at a time."""

    outs: Arrays
    # Operands and results, by position, of the operations that gave a non-finite value or hold a probe.
    records: dict[int, tuple[Arrays, Arrays]]


class Replay:
    """Holds what has been compiled in the course of one search. If `muted`, that makes no new bad values."""

    def __init__(self, muted: bool = False) -> None:
        self.muted, stager = muted, stage_muted if muted else stage
        self._runner = functools.cache(runner)
        self._pieces = functools.cache(functools.partial(_pieces, stager))
        self._chunk = functools.cache(functools.partial(_compile_chunk, stager))

    def open(self, block: Block, ins: Arrays, keep: Callable[[Op], bool] = lambda _: False) -> Opened:
        env = dict(zip(block.ins, ins, strict=True))
        records: dict[int, tuple[Arrays, Arrays]] = {}
        for position, op in enumerate(block.ops):
            operands = _read(env, op.ins)
            outs = self.run(op, operands)
            if any(map(any_bad, outs)) or keep(op):
                records[position] = operands, outs
            env.update(zip(op.outs, outs, strict=True))
            for var in op.ins:
                if block.last_use[var] == position:
                    env.pop(var, None)
        return Opened(_read(env, block.outs), records)

    def run(self, op: Op, ins: Arrays) -> Arrays:
        if isinstance(op, Loop):
            return Tape(self, op, ins).results()
        if isinstance(op, Branch):
            return self._branch(op, ins)
        return self._runner(op)(*ins)

    def compiled(self, block: Block, ins: Arrays) -> Arrays:
        env = dict(zip(block.ins, ins, strict=True))
        for piece, function in self._pieces(block):
            if function is None:
                (op,) = piece.ops
                env.update(zip(op.outs, self.run(op, _read(env, op.ins)), strict=True))
            else:
                env.update(zip(piece.outs, map(np.asarray, function(_read(env, piece.ins))), strict=True))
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
            done, stacks = self._chunk(loop)(list(consts), *padded, count, restart)
            return int(done), [np.asarray(stack)[: int(done)] for stack in stacks]
        stacks = [np.empty((count, *var.shape), var.dtype) for var in loop.body.outs]
        for i in range(count):
            carry = at(carries, i) if restart or i == 0 else at(stacks[: loop.n_carry], i - 1)
            if not (
                restart or loop.proceed is None or self.compiled(loop.proceed, [*consts, *carry])[0].any()
            ):
                return i, [stack[:i] for stack in stacks]
            for stack, out in zip(
                stacks, self.compiled(loop.body, [*consts, *carry, *at(xs, i)]), strict=True
            ):
                stack[i] = out
        return count, stacks


class Tape:
    """One execution of a loop, any part of which can be run again. Iterations count in the order they run."""

    def __init__(self, replay: Replay, loop: Loop, ins: Arrays) -> None:
        self.replay, self.loop, self.size = replay, loop, chunk_size(loop)
        self.consts, self.init, xs = loop.split(ins)
        self.xs = self.in_running_order(xs)

    def in_running_order(self, stacks: Iterable[Any]) -> list[Any]:
        return [x[::-1] if self.loop.reverse and x is not None else x for x in stacks]

    def step(self, iteration: int) -> int:
        """An iteration's number in forward time: its position in `xs`."""
        return self.loop.length - 1 - iteration if self.loop.reverse else iteration

    @functools.cached_property
    def length(self) -> int:
        if self.loop.proceed is None:
            return self.loop.length
        return max((stop for _, stop, _ in self.chunks(self.init, 0, math.inf)), default=0)

    def chunks(self, carry: Arrays, start: int, stop: float) -> Iterator[tuple[int, int, Arrays]]:
        """Runs from `carry` at iteration `start`. Yields each chunk's bounds and stacked outputs."""
        while start < stop:
            count = int(min(self.size, stop - start))
            xs = [x[start : start + count] for x in self.xs]
            done, stacks = self.replay.iterate(
                self.loop, self.consts, [c[None] for c in carry], xs, count, False
            )
            if done:
                yield start, start + done, stacks
                carry = at(stacks[: self.loop.n_carry], -1)
            if done < count:
                return
            start += count

    def advance(self, carry: Arrays, start: int, stop: float) -> Arrays:
        for _, _, stacks in self.chunks(carry, start, stop):
            carry = [c.copy() for c in at(stacks[: self.loop.n_carry], -1)]
        return carry

    def inputs(self, iteration: int) -> Arrays:
        return [*self.consts, *self.advance(self.init, 0, iteration), *at(self.xs, iteration)]

    def results(self) -> Arrays:
        if self.loop.proceed is not None:
            return self.advance(self.init, 0, math.inf)
        carry, n_carry = self.init, self.loop.n_carry
        ys = [np.empty(var.shape, var.dtype) for var in self.loop.outs[n_carry:]]
        for start, stop, stacks in self.chunks(carry, 0, self.length):
            carry = [c.copy() for c in at(stacks[:n_carry], -1)]
            for y, stack in zip(self.in_running_order(ys), stacks[n_carry:], strict=True):
                y[start:stop] = stack
        return [*carry, *ys]

    def rewind(self, wanted: Callable[[int, int], bool]) -> Iterator[tuple[int, int, Arrays]]:
        """Yields the wanted chunks, last first: their bounds, and every carry from before to after them.

        The range is bisected, and only the carry at the start of each half is kept on the way down.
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


def at(stacks: Iterable[np.ndarray], i: int) -> list[np.ndarray]:
    return [stack[i, ...] for stack in stacks]


def taken_branches(op: Branch, which: np.ndarray) -> Iterator[tuple[Block, np.ndarray]]:
    """Each branch that runs, and on which devices."""
    for number in np.unique(which):
        yield op.branches[int(number)], np.asarray(which == number)


def chunk_size(loop: Loop) -> int:
    moving = loop.body.outs if loop.is_large else loop.body.ins[loop.n_consts :] + loop.body.outs
    step_bytes = sum(math.prod(var.shape) * var.dtype.itemsize for var in moving)
    steps = CHUNK_STEPS if loop.proceed is not None else min(CHUNK_STEPS, loop.length)
    return max(1, min(steps, CHUNK_BYTES // max(1, step_bytes)))


def _read(env: dict[Var, np.ndarray], variables: list[Var]) -> list[np.ndarray]:
    return [env[var] if var.value is None else var.value for var in variables]


def _pad(stack: np.ndarray, size: int) -> np.ndarray:
    if len(stack) == size:
        return stack
    padded = np.zeros((size, *stack.shape[1:]), stack.dtype)
    padded[: len(stack)] = stack
    return padded


def _pieces(stager: Stager, block: Block) -> list[tuple[Block, Callable[[Arrays], Any] | None]]:
    """`block` cut into its large control flow, which has no function, and the jitted runs in between."""
    large = [i for i, op in enumerate(block.ops) if op.is_large]
    cuts = sorted({0, len(block.ops), *large, *(i + 1 for i in large)})
    pieces = [(start, block.excerpt(start, stop)) for start, stop in itertools.pairwise(cuts)]
    return [(piece, None if start in large else _compile(stager, piece)) for start, piece in pieces]


def _compile(stager: Stager, piece: Block) -> Callable[[Arrays], Any]:
    def run(ins: Arrays) -> Any:
        if piece.is_large:
            announce(f"compiling {piece.size:,} operations")
        return stager(piece, ins)

    return jax.jit(run)


def _compile_chunk(stager: Stager, loop: Loop) -> Callable[..., Any]:
    def chunk(consts: list[Any], carries: list[Any], xs: list[Any], count: Any, restart: Any) -> Any:
        def unfinished(state: Any) -> Any:
            i, carry, _ = state
            if loop.proceed is None:
                return i < count
            return (i < count) & (restart | stager(loop.proceed, consts + carry)[0].any())

        def step(state: Any) -> Any:
            i, carry, stacks = state
            carry = [lax.select(restart, given[i], c) for given, c in zip(carries, carry, strict=True)]
            outs = list(stager(loop.body, consts + carry + [x[i] for x in xs]))
            stacks = [
                lax.dynamic_update_index_in_dim(s, out, i, 0) for s, out in zip(stacks, outs, strict=True)
            ]
            return i + 1, outs[: loop.n_carry], stacks

        stacks = [jnp.zeros((chunk_size(loop), *var.shape), var.dtype) for var in loop.body.outs]
        done, _, stacks = lax.while_loop(unfinished, step, (0, [given[0] for given in carries], stacks))
        return done, stacks

    return jax.jit(chunk)
