"""Finds episodes that end as soon as they start, by playing a few, and the comparison that ends them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.background import Background
from jaxrl_sentinel.leaves import is_float, is_key
from jaxrl_sentinel.sentinel.logic.program import COMPARISONS, KEY
from jaxrl_sentinel.sentinel.logic.report import Finding, Origin
from jaxrl_sentinel.sentinel.logic.traces import Flow, Traces
from jaxrl_sentinel.sentinel.logic.wiring import Actions
from jaxrl_sentinel.sentinel.replay import devices
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.build import Builder
from jaxrl_sentinel.sentinel.replay.dependence import Dependence, union
from jaxrl_sentinel.sentinel.replay.kernels import numpy_move
from jaxrl_sentinel.sentinel.replay.program import Branch, Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.runner import BlockRun, LoopRun, Runner
from jaxrl_sentinel.upstream import quick_options

STARTS, FIRST_STEPS = 32, 5
MOST_SURVIVORS = 3
"""Of the starts. With more, episodes do not end at once."""

_KEEPS_TRUTH = (
    "and",
    "convert_element_type",
    "max",
    "min",
    "mul",
    "add",
    "or",
    "reduce_and",
    "reduce_max",
    "reduce_min",
    "reduce_or",
    "reduce_sum",
)


def plans(shape: tuple[int, ...]) -> np.ndarray:
    """Ways to play the first steps, as numbers in [-1, 1]: idly, flat out, steadily and at random."""
    generator = np.random.default_rng(0)
    steady = [np.full(shape, x) for x in (0.0, -1.0, 1.0)] + list(generator.uniform(-1, 1, (7, *shape)))
    held = np.repeat(np.stack(steady)[:, None], FIRST_STEPS, axis=1)
    return np.concatenate([held, generator.uniform(-1, 1, (6, FIRST_STEPS, *shape))])


def is_hopeless(lengths: Sequence[int]) -> bool:
    """For one start, from each plan's length. A choice to stop, as in a card game, makes lengths differ."""
    return max(lengths) <= FIRST_STEPS and max(lengths) - min(lengths) <= max(lengths) // 3


def ends_at_once(hopeless: int, steps: int, origin: Origin, cause: str = "") -> Finding:
    when = "in their first step" if steps == 1 else f"within {steps} steps"
    return Finding(
        "ends_at_once",
        f"From {hopeless} of {STARTS} starts, episodes end {when}, whatever the action.{cause} The "
        "agent never gets to see the task.",
        origin,
        "Hold the condition against the states that `reset` gives: look at its direction, its units and its "
        "index.",
    )


def compiling(traces: Traces) -> list[Background[jax.stages.Compiled]]:
    """Starts to compile `step` and `reset`, for `early_endings`."""
    lowered = (traced.lower() for traced in (traces.step, traces.reset))
    return [
        Background("the compiler", functools.partial(x.compile, quick_options() or None)) for x in lowered
    ]


def early_endings(
    flow: Flow, step: Callable[..., PyTree], reset: Callable[..., PyTree], actions: Actions
) -> Iterator[Finding]:
    types, tried = flow.traces.step.out_info[0], actions(plans(flow.action.shape))

    def play(state: PyTree, obs: PyTree, plan: np.ndarray) -> list[tuple[PyTree, np.ndarray]]:
        """The arguments of each step, up to the end of the episode. Empty for one that goes on."""
        played = []
        for wanted in plan:
            action = flow.traces.made_legal(wanted, obs)
            played.append((state, action))
            state, (obs, _, terminated, *_) = step(state, action)
            if terminated:
                return played
        return []

    doomed = []
    for seed in range(STARTS):
        state, (obs, *_) = reset(jax.random.key(seed))
        start = jax.tree.map(_as, state, types)
        episodes = []
        for plan in tried:
            episodes.append(play(start, obs, plan))
            if not episodes[-1]:
                break
        if episodes[-1] and is_hopeless(list(map(len, episodes))):
            doomed.append(episodes)
        if seed + 1 - len(doomed) > MOST_SURVIVORS:
            return
    steps = max(len(episode) for episodes in doomed for episode in episodes)
    comparison = _Cause(flow).of(
        doomed[0][0][-1], step, is_first=sum(len(episodes[0]) == 1 for episodes in doomed) > 0.8 * STARTS
    )
    if comparison is not None:
        yield ends_at_once(len(doomed), steps, Origin.of(comparison.op), f" {comparison}")


def _as(x: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    """`reset` may give a 0 where `step` gives a float."""
    return x if is_key(x) else jax.device_put(np.asarray(x, like.dtype))


class _Comparison(NamedTuple):
    op: Op
    operands: Arrays
    truth: bool

    def __str__(self) -> str:
        sign = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.get(self.op.name)
        if sign is None or any(x.size > 1 for x in self.operands):
            return "This line ends them."
        left, right = (f"{x.item():.4g}" for x in self.operands)
        return f"This comparison ends them: in one, {left} {sign} {right} was {str(self.truth).lower()}."


class _Cause:
    """Replays the last step of an episode, and follows `terminated` back through the logic that made it."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self._runner = flow, Runner(quick=True)
        whole = Builder.build(flow.traces.step.jaxpr)
        self._block = whole.pruned_to([whole.outs[len(flow.paths) + 2]])

    def of(self, arguments: PyTree, step: Callable[..., PyTree], is_first: bool) -> _Comparison | None:
        """None if the episode may be that short by design."""
        found = self._find(arguments)
        if found is None or not self._flow.own.wrote(found.op):
            return None
        is_driven, is_random = self._sources(found.op)
        if is_driven or is_random:  # and so not a clock
            return found if is_first or (is_driven and is_float(found.op.ins[0].dtype)) else None
        # A time limit is a mistake only if it is the wrong way round, so that time would undo it.
        later = self._find((step(*arguments)[0], arguments[1]))
        if found.op.name not in ("lt", "le", "gt", "ge") or (later is not None and later.op is not found.op):
            return None
        if later is None:
            return found
        gaps = [np.abs(np.subtract(*x.operands, dtype=float)).sum() for x in (found, later)]
        return found if gaps[1] < gaps[0] else None

    def _find(self, arguments: PyTree) -> _Comparison | None:
        ins = [devices.to_host(x) for x in jax.tree.leaves(arguments)]
        run = BlockRun.of(self._runner, self._block, ins, lambda op, results: True)
        return self._behind(run, self._block.outs[0], True) if run.recording.outs[0] else None

    def _sources(self, op: Op) -> tuple[bool, bool]:
        """Whether its operands depend on the actions, and whether on a draw."""
        flow = self._flow
        drawn = Dependence(flow.reset, [1])
        random = sum(1 << i for i, var in enumerate(flow.start.state) if drawn[var] or var.dtype == KEY)
        sources = Dependence(self._block, [1 << i for i in range(len(self._block.ins))])
        marks = union(sources[var] for var in op.ins)
        return bool(marks & flow.fed_by(flow.of_action)), bool(marks & flow.fed_by(random))

    def _behind(self, run: BlockRun, var: Var, truth: bool) -> _Comparison | None:
        """The comparison that gave `var` an element with this truth."""
        op = var.producer
        if op not in run.block.ops:
            return None
        assert op is not None
        index = run.block.ops.index(op)
        ins, _ = run.recording.kept[index]
        if isinstance(op, Branch):
            inner = run.enter(index, int(ins[0]))
            found = self._behind(inner, inner.block.outs[op.outs.index(var)], truth)
            return found or self._behind(run, op.ins[0], bool(ins[0]))
        if isinstance(op, Loop):
            which, loop = op.outs.index(var), LoopRun(self._runner, op, ins)
            for start, _, stacks in loop.chunks(loop.init, 0, loop.length):
                for turn, value in enumerate(stacks[which], start):
                    if _has(value, truth):
                        return self._behind(run.enter(index, turn), op.body.outs[which], truth)
            return None
        for operand, wanted in _reasons(op, ins, truth):
            found = self._behind(run, operand, wanted)
            if found is not None:
                return found
        looks_up = var.dtype == bool and op.name in ("dynamic_slice", "gather")  # as in a map of walls
        return _Comparison(op, ins, truth) if op.name in COMPARISONS or looks_up else None


def _has(x: np.ndarray, truth: bool) -> bool:
    return bool(((x != 0) == truth).any())


def _reasons(op: Op, ins: Arrays, truth: bool) -> list[tuple[Var, bool]]:
    """The operands that may be flags, and explain this truth in the result, each with its own truth."""
    operands = [(var, x) for var, x in zip(op.ins, ins, strict=True) if var.value is None]
    if op.name == "select_n":
        which = int(ins[0].flat[0])
        return [(op.ins[1 + which], truth), (op.ins[0], bool(which))]
    if op.name in _KEEPS_TRUTH or numpy_move(op):
        return [(var, truth) for var, x in operands if _has(x, truth)]
    if (op.name in COMPARISONS or op.name in ("not", "sub")) and len(operands) == 1:
        ((var, x),) = operands
        is_flag = x.dtype == bool or (x.size == 1 and x.item() in (0, 1))
        return [(var, not truth if op.name == "not" else bool(x.any()))] if is_flag else []
    return []
