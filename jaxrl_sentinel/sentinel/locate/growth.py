"""Recognises an overflow that comes from gradual growth over the steps, or the substeps, of a loop."""

import collections
import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.locate.diagnosis import Growth
from jaxrl_sentinel.sentinel.locate.search.events import Event
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, magnitude
from jaxrl_sentinel.sentinel.replay.dependence import Dependence, Marks, union
from jaxrl_sentinel.sentinel.replay.kernels import numpy_move
from jaxrl_sentinel.sentinel.replay.program import Block, Loop, Op
from jaxrl_sentinel.sentinel.replay.runner import BlockRun, LoopRun

# Growth is gradual if it multiplies the carry by at least this much, over at least this many steps, of which
# none accounts for more than this share of its logarithm. Repeated squaring has a share of one half.
_FACTOR, _STEPS, _SHARE = 100.0, 3, 0.6

_COPIES = ("convert_element_type", "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "select_n")

Path = tuple[int, ...]


class _History(NamedTuple):
    sizes: np.ndarray  # of the carry, before each step and after the last one that stayed finite
    backward: bool
    skipped: int = 0  # the steps before the first of `sizes`
    substeps: int | None = None
    reconstructed: bool = False


def find_growth(top: BlockRun, origin: Event) -> Growth | None:
    """The growth of a loop whose carry grew gradually up to the overflow at `origin`."""
    largest = float(jnp.finfo(origin.result.dtype).max)
    sizes = [abs(x) for o in origin.operands for x in (o.value, o.min, o.max) if x is not None]
    at_pole = any(operand.value == 0 for operand in origin.operands)
    # A high power overflows from a smaller base.
    huge = largest ** (0.1 if origin.op.name in ("integer_pow", "pow") else 0.25)
    huge = np.log(largest) / 2 if origin.op.name in ("cosh", "exp", "exp2", "expm1", "sinh") else huge
    if origin.kind != "created" or at_pole or max(sizes, default=0) < huge:
        return None
    for history in _histories(top, origin.position.path):
        rate = _gradual_rate(history.sizes, min(huge, largest**0.25), largest)
        if rate:
            safe = int(np.argmax(np.append(history.sizes, np.inf) > largest**0.5)) - 1
            of: Literal["gradient", "value"] = "gradient" if history.backward else "value"
            horizon = history.skipped + len(history.sizes) - 1
            return Growth(
                of, rate, horizon, history.skipped + max(safe, 0), history.substeps, history.reconstructed
            )
    return None


def _histories(top: BlockRun, path: Path) -> Iterator[_History]:
    """Those of the loops around `path`, outermost first, and then of the finished ones that feed it.

    A growing value often leaves its loop finite, and overflows when a norm or an optimiser squares it.
    """
    runs = list(top.follow(path))
    loops = [(run, index) for run, index in runs[:-1] if isinstance(run.block.ops[index], Loop)]
    for run, index in loops:
        yield from _of_reconstruction(top.block, _loop_run(run, index), path[len(run.position.path) + 1])
    for run, index in loops:
        yield from _of_loop(run, index, path[len(run.position.path) + 1 :])
    for run, index in reversed(runs):
        feeding = set(run.block.pruned_to(run.block.ops[index].ins).ops)
        whole = BlockRun.of(run.runner, run.block, run.ins, lambda op, _: bool(op.blocks), run.position)
        for earlier in reversed(range(index)):
            loop = run.block.ops[earlier]
            if isinstance(loop, Loop) and loop in feeding:
                yield from _of_reconstruction(top.block, _loop_run(whole, earlier), None)
                yield from _of_loop(whole, earlier, None)
        sizes = _unrolled(run, index)
        if len(sizes):
            yield _History(sizes, run.block.ops[index].site.backward)


def _of_reconstruction(program: Block, loop_run: LoopRun, stop: int | None) -> Iterator[_History]:
    """That of the carries which start from a forward loop's result, in a loop that goes back in time.

    A cotangent starts from a seed or a product. So such a carry is a state, which is being solved backwards.
    """
    loop = loop_run.loop
    if loop.site.backward:
        files = (code.co_filename for eqn in loop.site.outwards() for code, _ in jaxprs.call_stack(eqn))
        is_written = any(file.endswith("custom_derivatives.py") for file in files)
    else:
        is_written = loop.reverse and not loop.site.loop_depth()
    if not is_written:  # JAX's own backward loops carry only cotangents
        return

    def transfer(op: Op, ins: list[Marks]) -> list[Marks]:
        if op.name in _COPIES or numpy_move(op):
            return [union(x for x, var in zip(ins, op.ins, strict=True) if is_float(var.dtype))] * len(
                op.outs
            )
        is_state = not op.site.backward and op.site.loop_depth() > 0
        return [int(is_state and is_float(var.dtype)) for var in op.outs]

    copied = Dependence(program, [0] * len(program.ins), transfer)
    states = [i for i, var in enumerate(loop.split(loop.ins)[1]) if copied[var]]
    if states:
        sizes = _magnitudes(loop_run, loop_run.length if stop is None else stop, states)
        yield _History(sizes, backward=False, reconstructed=True)


def _of_loop(run: BlockRun, index: int, until: Path | None) -> Iterator[_History]:
    """By steps, and then by the substeps of its last few steps. `until` starts with an iteration."""
    loop_run = _loop_run(run, index)
    stop, backward = until[0] if until else loop_run.length, loop_run.loop.site.backward
    is_inner = bool(run.position.steps) and not loop_run.loop.is_while
    yield _History(_magnitudes(loop_run, stop), backward, substeps=loop_run.length if is_inner else None)
    first = max(stop - _STEPS, 0)
    parts = [_of_substeps(run, index, iteration, None) for iteration in range(first, stop)]
    if parts and len(parts[0]) > 1:
        substeps = len(parts[0])
        parts += [_of_substeps(run, index, stop, until[1:])] if until else []
        yield _History(np.concatenate(parts), backward, first * substeps + 1, substeps)


def _of_substeps(outer: BlockRun, index: int, iteration: int, until: Path | None) -> np.ndarray:
    """The size after each substep of one iteration. They are those of its largest loop, or are unrolled."""
    loop_run = _loop_run(outer, index)
    body = loop_run.loop.body
    run = BlockRun.of(outer.runner, body, loop_run.inputs(iteration), lambda op, _: bool(op.blocks))
    loops = [i for i, op in enumerate(body.ops) if isinstance(op, Loop)]
    if not loops:
        return _unrolled(run, until[0] if until else len(body.ops))
    inner = max(loops, key=lambda i: body.ops[i].size)
    if until and until[0] < inner:
        return np.zeros(0)
    substeps = _loop_run(run, inner)
    return _magnitudes(substeps, until[1] if until and until[0] == inner else substeps.length)[1:]


def _unrolled(run: BlockRun, stop: int) -> np.ndarray:
    """For a Python loop: the size of the largest result in each of its rounds that end before `stop`."""
    ends = [index for index in _round_ends(run.block) if index < stop]
    if not ends:
        return np.zeros(0)
    sizes: list[float] = []

    def measure(_: Op, results: Arrays) -> bool:
        sizes.append(max((float(magnitude(x)) for x in results if is_float(x.dtype)), default=0.0))
        return False

    run.runner.step_through(Block(run.block.ins, run.block.ops[: ends[-1] + 1], []), run.ins, measure)
    return np.array([sizes[end] for end in ends])


def _round_ends(block: Block) -> list[int]:
    """The indices of the last expression that is computed again and again, each time from its last result."""
    repeats: dict[object, list[int]] = collections.defaultdict(list)
    for index, op in enumerate(block.ops):
        if op.name in ("add", "add_any", "mul", "sub", "dot_general") and is_float(op.outs[0].dtype):
            repeats[op.name, op.outs[0].shape, op.site.backward, op.site.stack()].append(index)
    rounds = sorted(
        (indices for indices in repeats.values() if len(indices) > 1), key=lambda x: (len(x), x[-1])
    )
    for indices in reversed(rounds[-8:]):
        if block.ops[indices[0]] in block.pruned_to(block.ops[indices[-1]].ins).ops:
            return indices
    return []


def _loop_run(run: BlockRun, index: int) -> LoopRun:
    loop = run.block.ops[index]
    assert isinstance(loop, Loop)
    return LoopRun(run.runner, loop, run.operands(index))


def _magnitudes(loop_run: LoopRun, stop: int, only: list[int] | None = None) -> np.ndarray:
    """The size of the carry, or of `only` these parts, before each iteration, up to and including `stop`."""
    chunks = itertools.chain(
        [[c[None] for c in loop_run.init]], (s for _, _, s in loop_run.chunks(loop_run.init, 0, stop))
    )
    floats = [i for i, c in enumerate(loop_run.init) if is_float(c.dtype) and (only is None or i in only)]
    if not floats:
        return np.zeros(1)
    sizes = ([magnitude(stacks[i], tuple(range(1, stacks[i].ndim))) for i in floats] for stacks in chunks)
    return np.concatenate([np.max(size, axis=0) for size in sizes])


def _gradual_rate(sizes: np.ndarray, huge: float, largest: float) -> float | None:
    """The factor per step since the carry was last near its smallest."""
    if not (sizes > 0).any():
        return None
    start = np.flatnonzero(sizes <= 2 * sizes[sizes > 0].min())[-1]
    rises = np.diff(np.log(sizes[start + (sizes[start] == 0) :]))
    if len(rises) < _STEPS or rises.sum() < np.log(_FACTOR):
        return None
    steady = sizes[-1] >= huge and rises.max() <= _SHARE * rises.sum()
    # A sum that only adds up may well reach a small size, but it makes most of its logarithm early.
    steady &= sizes[-1] >= largest**0.25 or rises[len(rises) // 2 :].sum() >= 0.3 * rises.sum()
    # With a cubic force or a drag, each rise is a few times the last, and the next one overflows.
    last = rises[-_STEPS:]
    runaway = last.min() > 0 and (np.diff(last) > 0).all() and (last[1:] < 20 * last[:-1]).all()
    return float(np.exp(rises.mean())) if steady or (runaway and sizes[-1] >= largest**0.1) else None
