"""Two ways to skip a loop's iterations without stepping through them.

Both experiment on the compiled body. They replace some non-finite inputs of an iteration with finite values,
and see which outputs stay non-finite. If the body makes a new fault in every iteration, that would spoil each
experiment, so they are then given a runner that suppresses new faults.
"""

import abc
import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.locate.nonfinite import any_nonfinite, nans, nonfinite
from jaxrl_sentinel.sentinel.locate.search.events import Tags, mask_tags
from jaxrl_sentinel.sentinel.replay.arrays import Array, Arrays, align, any_per_step, take_step
from jaxrl_sentinel.sentinel.replay.kernels import ELEMENTWISE, numpy_move
from jaxrl_sentinel.sentinel.replay.program import Block, Op
from jaxrl_sentinel.sentinel.replay.runner import LoopRun, Runner
from jaxrl_sentinel.sentinel.replay.staging import Values, bind_op, stage

# For some of the body's inputs or outputs, by position, a set of elements.
Masks = dict[int, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Iterations:
    """Consecutive iterations of a loop. Every array has a leading axis of length `count`."""

    start: int
    count: int
    ins: Arrays  # carry and xs
    outs: Arrays  # carry and ys
    y_tags: Tags

    def part(self, start: int, stop: int) -> "Iterations":
        cut = slice(start, stop)
        y_tags = [None if tag is None else tag[cut] for tag in self.y_tags]
        ins, outs = [x[cut] for x in self.ins], [x[cut] for x in self.outs]
        return Iterations(self.start + start, stop - start, ins, outs, y_tags)

    def last(self, count: int = 1) -> "Iterations":
        return self.part(max(0, self.count - count), self.count)

    def first_y_tags(self) -> Tags:
        return [None if tag is None or not tag[0].any() else tag[0, ...] for tag in self.y_tags]


class Skipper(abc.ABC):
    """Made from a `reference` iteration that was stepped through, and the `tags` that its inputs got."""

    def __init__(self, runner: Runner, loop_run: LoopRun, reference: Iterations, tags: Tags) -> None:
        self.runner, self.loop_run, self.loop, self.reference = runner, loop_run, loop_run.loop, reference
        self.tagged = masks_of(tags)
        _, self.carry_tags, self.x_tags = self.loop.split(tags)
        self._finite: dict[int, np.ndarray] = {}

    @abc.abstractmethod
    def skip(self, earlier: Iterations) -> int:
        """How many of the last of these iterations can be skipped.

        Afterwards, `carry_tags` and `x_tags` are the tags on the inputs of the skipped iterations.
        """

    def rerun(self, these: Iterations, replaced: Masks) -> Arrays:
        """The outputs of each iteration when the `replaced` elements of its inputs are made finite."""
        ins = [*self.loop_run.consts, *these.ins]
        for i, mask in replaced.items():
            if mask.any():
                ins[i] = np.where(mask, self._finite_values(i), ins[i])
        return self.runner.iterate(self.loop, *self.loop.split(ins), these.count, True)[1]

    def _finite_values(self, i: int) -> np.ndarray:
        """Finite values for an input of the body: where possible, some that the loop really had."""
        if i not in self._finite:
            seen = (
                [[x] for x in (*self.loop_run.consts, *self.loop_run.init)]
                + [[x[-1], x[0]] for x in self.loop_run.xs]
            )[i]
            self._finite[i] = np.ones_like(seen[0])
            for x in seen:
                self._finite[i] = np.where(np.isfinite(x), x, self._finite[i])
        return self._finite[i]


def masks_of(tags: Sequence[np.ndarray | None]) -> Masks:
    return {i: np.asarray(tag > 0) for i, tag in enumerate(tags) if tag is not None}


class AlikeSkipper(Skipper):
    """Skips the iterations that pass non-finite values on exactly as a reference iteration did.

    An iteration must pass two tests. With all tagged inputs made finite, the tagged outputs must be finite,
    which shows that no fault is made in it and no other flows in. With only one group of tagged inputs left
    non-finite, the same outputs must be non-finite as in the reference, which shows that nothing is reset,
    masked or rerouted. One compiled call tests many iterations.

    Applies only if the same carry elements are tagged before and after the reference iteration.
    """

    width = 1  # how many iterations to test at once, which grows while they pass

    def skip(self, earlier: Iterations) -> int:
        alike = self._are_alike(earlier.last(self.width))
        self.width = min(self.width * (2 if self.loop.is_large else 32), self.loop_run.size)
        return len(alike) if alike.all() else int(np.argmin(alike[::-1]))

    def _are_alike(self, others: Iterations) -> np.ndarray:
        ours, n_consts, alike = self.reference, self.loop.n_consts, np.ones(others.count, bool)
        for a, b in zip(ours.y_tags, others.y_tags, strict=True):
            if a is not None and b is not None:
                alike &= ~any_per_step((a > 0) != (b > 0))
        moving = {i - n_consts: mask for i, mask in self.tagged.items() if i >= n_consts}
        for masks, mine, theirs in ((moving, ours.ins, others.ins), (self.outs, ours.outs, others.outs)):
            for i, mask in masks.items():
                alike &= ~any_per_step(mask & (~nonfinite(theirs[i]) | (nans(mine[i]) != nans(theirs[i]))))
        if not self.tagged:
            # The reference made its own faults. So does any iteration with no further non-finite inputs.
            for a, b in zip(ours.ins, others.ins, strict=True):
                alike &= ~any_per_step(nonfinite(b) & ~nonfinite(a))
            return alike
        if not alike[-1] or self.expected[0].any():
            return np.zeros_like(alike)
        for group, expected in zip(self.groups, self.expected, strict=True):
            alike &= ~any_per_step(self._experiment(others, group) != expected)
            if not alike[-1]:
                break
        return alike

    @functools.cached_property
    def outs(self) -> Masks:
        return masks_of([*self.carry_tags, *self.reference.first_y_tags()])

    @functools.cached_property
    def groups(self) -> list[Masks]:
        """The sets of tagged inputs to leave non-finite: none, then parts of the consts, carry and xs."""
        roles = self.loop.split(range(len(self.loop.body.ins)))
        parts = [{i: self.tagged[i] for i in role if i in self.tagged} for role in roles]
        planes = [plane for part in parts for plane in _bit_planes(part)]
        return [{}, *planes] if len(planes) > 1 or self.runner.stager is stage_suppressed else [{}]

    @functools.cached_property
    def expected(self) -> list[np.ndarray]:
        return [self._experiment(self.reference, group) for group in self.groups]

    def _experiment(self, these: Iterations, left: Masks) -> np.ndarray:
        """Per iteration, which tagged outputs are non-finite if only the `left` tagged inputs are."""
        outs = self.rerun(these, {i: mask & ~left.get(i, np.False_) for i, mask in self.tagged.items()})
        return np.concatenate([nonfinite(outs[i][:, mask]) for i, mask in self.outs.items()], axis=1)


def _bit_planes(masks: Masks) -> Iterator[Masks]:
    """Numbers the elements from 1 to 15, over and over, and yields those that have each bit set."""
    numbers, total = {}, 0
    for i, mask in masks.items():
        numbers[i] = mask * ((total + np.cumsum(mask).reshape(mask.shape) - 1) % 15 + 1)
        total += int(mask.sum())
    for bit in range(min(total, 15).bit_length()):
        yield {i: np.asarray(number & (1 << bit) > 0) for i, number in numbers.items()}


class OldestSkipper(Skipper):
    """Skips iterations of a large loop by following the carry elements that have been non-finite the longest.

    In a simulator, the set of non-finite elements changes with every contact, so no two iterations are alike.
    But the earliest origin lies behind the oldest non-finite elements. An iteration is skipped if it passes
    two tests: with its inputs made finite, it makes no tagged output non-finite; and with only the oldest
    elements left non-finite, those stay so. The other tags are kept for as long as their elements are
    non-finite.
    """

    def skip(self, earlier: Iterations) -> int:
        one, n_consts, n_carry = earlier.last(), self.loop.n_consts, self.loop.n_carry
        ins = [*self.loop_run.consts, *take_step(one.ins, 0)]
        if not all(any_nonfinite(ins[i]) for i in self.tagged if i >= n_consts + n_carry):
            return 0
        ages = [_age(earlier.ins[j], one.outs[j]) for j in range(n_carry)]
        carried = masks_of(self.carry_tags)
        longest = max(int(ages[j][mask].max()) for j, mask in carried.items())
        if longest == 0:
            return 0

        # Elements that could have an earlier origin are left non-finite, to show whether they flow in.
        replaced = {i: nonfinite(ins[i]) for i in self.tagged}
        replaced |= {
            n_consts + j: nonfinite(ins[n_consts + j]) & (age <= longest) for j, age in enumerate(ages)
        }
        outs = self.rerun(one, replaced)
        if any(
            (nonfinite(outs[j]) & mask).any()
            for j, mask in masks_of([*self.carry_tags, *one.first_y_tags()]).items()
        ):
            return 0
        oldest = {j: mask & (ages[j] == longest) for j, mask in carried.items()}
        outs = self.rerun(
            one, {i: nonfinite(x) & ~oldest.get(i - n_consts, np.False_) for i, x in enumerate(ins)}
        )
        if any((mask & ~nonfinite(outs[j])).any() for j, mask in oldest.items()):
            return 0

        self.carry_tags = [mask_tags(tag, age > 0) for tag, age in zip(self.carry_tags, ages, strict=True)]
        self.x_tags = [None] * len(self.x_tags)
        return 1


def _age(history: np.ndarray, now: np.ndarray) -> np.ndarray:
    """For how many of the last iterations each element has been the same kind of non-finite as `now`."""
    unchanged = nonfinite(history) & (nans(history) == nans(now))
    return np.asarray(np.logical_and.accumulate(unchanged[::-1], axis=0).sum(0))


def stage_suppressed(block: Block, ins: Values) -> Values:
    """Like `stage`, but a non-finite value that does not come from `ins` is replaced by 1."""

    def suppress(x: Array, inherited: ArrayLike = False) -> jax.Array:
        return jnp.where(jnp.isfinite(x) | inherited, x, 1) if is_float(x.dtype) else jnp.asarray(x)

    def bind(op: Op, ins: Values) -> Values:
        outs = bind_op(op, ins)
        if numpy_move(op) or op.name == "select_n":
            return outs
        flags = [~jnp.isfinite(x) for x in ins if is_float(x.dtype)]
        flags = [align(flag, outs[0].ndim) if op.name in ELEMENTWISE else flag.any() for flag in flags]
        return [suppress(out, functools.reduce(operator.or_, flags, np.False_)) for out in outs]

    return stage(block, ins, bind, suppress)
