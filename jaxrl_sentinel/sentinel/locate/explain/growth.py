"""Recognises an overflow that comes from gradual growth over the steps of a loop."""

import itertools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.sentinel.locate.diagnosis import Growth
from jaxrl_sentinel.sentinel.locate.search.events import Event
from jaxrl_sentinel.sentinel.replay.arrays import is_float, magnitude
from jaxrl_sentinel.sentinel.replay.block_run import BlockRun
from jaxrl_sentinel.sentinel.replay.program import Loop
from jaxrl_sentinel.sentinel.replay.runner import LoopRun

# Growth is gradual if it multiplies the carry by at least this much, over at least this many steps, of which
# none accounts for more than this share of its logarithm. Repeated squaring has a share of one half.
_FACTOR, _STEPS, _SHARE = 100.0, 3, 0.6


def find_growth(top: BlockRun, origin: Event) -> Growth | None:
    """The growth of a loop whose carry grew gradually up to the overflow at `origin`."""
    largest = float(jnp.finfo(origin.result.dtype).max)
    sizes = [abs(x) for o in origin.operands for x in (o.value, o.min, o.max) if x is not None]
    at_pole = any(operand.value == 0 for operand in origin.operands)
    if origin.kind != "created" or at_pole or max(sizes, default=0) < largest**0.25:
        return None
    path = origin.position.path
    for loop_run, stop in itertools.chain(_enclosing_loops(top, path), _upstream_loops(top, path)):
        history = _magnitudes(loop_run, stop)
        if history[-1] >= largest**0.25 and (rate := _gradual_rate(history)):
            safe = int(np.argmax(np.append(history, np.inf) > largest**0.5)) - 1
            return Growth("gradient" if loop_run.loop.site.backward else "value", rate, stop, max(safe, 0))
    return None


def _enclosing_loops(top: BlockRun, path: tuple[int, ...]) -> Iterator[tuple[LoopRun, int]]:
    """The loops that enclose `path`, outermost first, and the iteration that each is in."""
    for run, index in itertools.islice(top.follow(path), len(path) // 2):
        if isinstance(loop := run.block.ops[index], Loop):
            yield LoopRun(top.runner, loop, run.operands(index)), path[len(run.position.path) + 1]


def _upstream_loops(top: BlockRun, path: tuple[int, ...]) -> Iterator[tuple[LoopRun, int]]:
    """The finished backward loops that feed `path`, and their lengths.

    A growing gradient often leaves its loop finite, and overflows when a norm or an optimiser squares it.
    """
    for run, index in reversed(list(top.follow(path))):
        feeding = run.block.pruned_to(run.block.ops[index].ins).ops
        for loop in reversed(feeding):
            if isinstance(loop, Loop) and loop.site.backward:
                operands = top.runner.step_through(run.block.pruned_to(loop.ins), run.ins).outs
                yield LoopRun(top.runner, loop, operands), loop.length


def _magnitudes(loop_run: LoopRun, stop: int) -> np.ndarray:
    """The size of the carry before each iteration, up to and including `stop`."""
    chunks = itertools.chain(
        [[c[None] for c in loop_run.init]], (s for _, _, s in loop_run.chunks(loop_run.init, 0, stop))
    )
    floats = [i for i, c in enumerate(loop_run.init) if is_float(c.dtype)]
    if not floats:
        return np.zeros(1)
    sizes = ([magnitude(stacks[i], tuple(range(1, stacks[i].ndim))) for i in floats] for stacks in chunks)
    return np.concatenate([np.max(size, axis=0) for size in sizes])


def _gradual_rate(history: np.ndarray) -> float | None:
    """The factor per step since the carry was last near its smallest."""
    start = np.flatnonzero(history <= 2 * history[history > 0].min())[-1]
    rises = np.diff(np.log(history[start + (history[start] == 0) :]))
    if len(rises) < _STEPS or rises.sum() < np.log(_FACTOR) or rises.max() > _SHARE * rises.sum():
        return None
    return float(np.exp(rises.mean()))
