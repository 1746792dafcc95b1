"""Compiles the parts of a program that a `Runner` does not step through, several at a time."""

import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.background import Background
from jaxrl_sentinel.sentinel.replay.context import report_progress
from jaxrl_sentinel.sentinel.replay.program import Block, Loop, Var
from jaxrl_sentinel.sentinel.replay.staging import Stager

# A loop runs in chunks of at most this many iterations and about this many bytes.
CHUNK_STEPS, CHUNK_BYTES = 1024, 16 << 20
_MOST_AT_ONCE = 2


class Executables:
    """`pieces` and `chunk` trace a part once, and leave it to compile in the background."""

    def __init__(self, stager: Stager, options: dict[str, Any]) -> None:
        self._stager, self._options = stager, options
        self._turns = threading.Semaphore(_MOST_AT_ONCE)
        self.pieces, self.chunk = functools.cache(self._pieces), functools.cache(self._chunk)

    def start_on(self, block: Block) -> None:
        """Starts on every loop that `block` is sure to run, since one compilation leaves cores idle."""
        for loop in (op for op in block.ops if isinstance(op, Loop)):
            if not loop.is_large and (loop.is_while or loop.length):
                self.chunk(loop)
            elif loop.length:
                for piece, executable in self.pieces(loop.body):
                    if executable is None:
                        self.start_on(piece)

    def _pieces(self, block: Block) -> list[tuple[Block, Background[jax.stages.Compiled] | None]]:
        """Cuts `block` at each large loop or cond. Those get no executable, and the parts between do."""
        large = [i for i, op in enumerate(block.ops) if op.is_large]
        cuts = sorted({0, len(block.ops), *large, *(i + 1 for i in large)})
        pieces = [(start, block.section(start, stop)) for start, stop in itertools.pairwise(cuts)]
        return [(piece, None if start in large else self._whole(piece)) for start, piece in pieces]

    def _whole(self, piece: Block) -> Background[jax.stages.Compiled]:
        if piece.is_large:
            report_progress(f"compiling {piece.size:,} operations")
        return self._compiled(lambda ins: self._stager(piece, ins), _shapes(piece.ins))

    def _chunk(self, loop: Loop) -> Background[jax.stages.Compiled]:
        """What `Runner.iterate` does, for a loop that is not large."""
        (consts, carries, xs), size = loop.split(loop.body.ins), chunk_size(loop)
        shapes = _shapes(consts), _shapes(carries, size), _shapes(xs, size)
        return self._compiled(functools.partial(_iterate, self._stager, loop), *shapes, 0, False)

    def _compiled(self, function: Callable[..., PyTree], *shapes: PyTree) -> Background[jax.stages.Compiled]:
        """Python's exit waits only for the compilations under way. On a daemon, those would abort it."""
        lowered, asker = jax.jit(function).lower(*shapes), threading.current_thread()

        def compile_in_turn() -> Any:
            with self._turns:
                is_exiting = not (asker.is_alive() or threading.main_thread().is_alive())
                return None if is_exiting else lowered.compile(self._options or None)

        return Background("the replay's compiler", compile_in_turn)


def chunk_size(loop: Loop) -> int:
    moving = loop.body.outs if loop.is_large else loop.body.ins[loop.n_consts :] + loop.body.outs
    step_bytes = sum(math.prod(var.shape) * var.dtype.itemsize for var in moving)
    steps = CHUNK_STEPS if loop.is_while else min(CHUNK_STEPS, loop.length)
    return max(1, min(steps, CHUNK_BYTES // max(1, step_bytes)))


def _shapes(variables: list[Var], *leading: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((*leading, *var.shape), var.dtype) for var in variables]


_State = tuple[jax.Array, list[jax.Array], list[jax.Array]]  # the iteration, the carry, the outputs


def _iterate(
    stager: Stager,
    loop: Loop,
    consts: list[jax.Array],
    carries: list[jax.Array],
    xs: list[jax.Array],
    count: jax.Array,
    restart: jax.Array,
) -> tuple[jax.Array, list[jax.Array]]:
    def unfinished(state: _State) -> jax.Array:
        i, carry, _ = state
        if not loop.is_while:
            return i < count
        return (i < count) & (restart | carry[-1].any())

    def step(state: _State) -> _State:
        i, carry, stacks = state
        carry = [lax.select(restart, given[i], c) for given, c in zip(carries, carry, strict=True)]
        outs = list(stager(loop.body, consts + carry + [x[i] for x in xs]))
        stacks = [lax.dynamic_update_index_in_dim(s, out, i, 0) for s, out in zip(stacks, outs, strict=True)]
        return i + 1, outs[: loop.n_carry], stacks

    stacks = [jnp.zeros((chunk_size(loop), *var.shape), var.dtype) for var in loop.body.outs]
    done, _, stacks = lax.while_loop(
        unfinished, step, (jnp.asarray(0), [given[0] for given in carries], stacks)
    )
    return done, stacks
