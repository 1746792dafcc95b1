"""Recognises an overflow that no single step is to blame for."""

import itertools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.sentinel.locate.arrays import is_float, magnitude
from jaxrl_sentinel.sentinel.locate.descent import Level, descend
from jaxrl_sentinel.sentinel.locate.diagnosis import Growth
from jaxrl_sentinel.sentinel.locate.program import Loop
from jaxrl_sentinel.sentinel.locate.replay import Replay, Tape
from jaxrl_sentinel.sentinel.locate.trail import Event

# Growth is gradual if it multiplies the carry by at least this much, over at least this many steps, of which
# none accounts for more than this share of its logarithm. Repeated squaring has a share of one half.
_FACTOR, _STEPS, _SHARE = 100.0, 3, 0.6


def find_growth(replay: Replay, top: Level, origin: Event) -> Growth | None:
    """The growth of a loop whose carry swelled gradually up to the overflow at `origin`."""
    largest = float(jnp.finfo(origin.result.dtype).max)
    sizes = [abs(x) for o in origin.operands for x in (o.value, o.min, o.max) if x is not None]
    at_pole = any(operand.value == 0 for operand in origin.operands)
    if origin.kind != "birth" or at_pole or max(sizes, default=0) < largest**0.25:
        return None
    moment = origin.place.moment
    for tape, stop in itertools.chain(_around(replay, top, moment), _upstream(replay, top, moment)):
        history = _magnitudes(tape, stop)
        if history[-1] >= largest**0.25 and (rate := _gradual_rate(history)):
            safe = int(np.argmax(np.append(history, np.inf) > largest**0.5)) - 1
            return Growth("gradient" if tape.loop.site.backward else "value", rate, stop, max(safe, 0))
    return None


def _around(replay: Replay, top: Level, moment: tuple[int, ...]) -> Iterator[tuple[Tape, int]]:
    """The loops that enclose `moment`, outermost first, and the iteration that each is in."""
    for level, position in itertools.islice(descend(replay, top, moment), len(moment) // 2):
        if isinstance(loop := level.block.ops[position], Loop):
            yield Tape(replay, loop, level.operands(position)), moment[len(level.place.moment) + 1]


def _upstream(replay: Replay, top: Level, moment: tuple[int, ...]) -> Iterator[tuple[Tape, int]]:
    """The finished backward loops that feed `moment`, and their lengths.

    A growing gradient often leaves its loop finite, and overflows when a norm or an optimiser squares it.
    """
    for level, position in reversed(list(descend(replay, top, moment))):
        feeding = level.block.leading_to(level.block.ops[position].ins).ops
        for loop in reversed(feeding):
            if isinstance(loop, Loop) and loop.site.backward:
                yield (
                    Tape(replay, loop, replay.open(level.block.leading_to(loop.ins), level.ins).outs),
                    loop.length,
                )


def _magnitudes(tape: Tape, stop: int) -> np.ndarray:
    """The size of the carry before each iteration, up to and including `stop`."""
    chunks = itertools.chain(
        [[c[None] for c in tape.init]], (s for _, _, s in tape.chunks(tape.init, 0, stop))
    )
    floats = [i for i, c in enumerate(tape.init) if is_float(c.dtype)]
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
