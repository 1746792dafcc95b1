"""Tells, without opening them, which iterations of a loop pass bad values on as an opened one did.

The test is an experiment on the compiled body. With the tagged inputs replaced by finite stand-ins, the
tagged outputs must come out finite: nothing is made here, and nothing else flows in. With only a group of
them left bad, the same outputs must go bad as in the opened iteration: nothing is reset, masked or rerouted.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxrl_sentinel.sentinel.locate.arrays import Arrays, bad, nans, per_step
from jaxrl_sentinel.sentinel.locate.program import Loop
from jaxrl_sentinel.sentinel.locate.replay import LARGE, Tape

# For some of the body's inputs or outputs, by position, a set of elements.
Masks = dict[int, np.ndarray]

# Operations whose result is never finite if any operand, or the first, is not.
_STICKY_IN_ALL = ("add", "add_any", "mul", "sub")
_STICKY_IN_FIRST = ("convert_element_type", "div", "neg", "probe")


@dataclasses.dataclass(frozen=True)
class Iterations:
    """Consecutive iterations of a loop. Every array has a leading axis of length `count`."""

    start: int
    count: int
    ins: Arrays  # carry and xs
    outs: Arrays  # carry and ys
    y_tags: Sequence[np.ndarray | None]


class Precedent:
    def __init__(self, tape: Tape, opened: Iterations, tags: Sequence[np.ndarray | None]) -> None:
        self.tape, self.loop, self.opened, self.tags = tape, tape.loop, opened, tags
        y_tags = [None if tag is None or not tag.any() else tag[0] for tag in opened.y_tags]
        self.ins = _masks(tags)
        self.outs = _masks([*self.loop.split(tags)[1], *y_tags])

    def followed_by(self, others: Iterations) -> np.ndarray:
        """For each of these iterations, whether the precedent's tags hold for it too."""
        ours, alike = self.opened, np.ones(others.count, bool)
        for a, b in zip(ours.y_tags, others.y_tags, strict=True):
            if a is not None and b is not None:
                alike &= ~per_step((a > 0) != (b > 0))
        moving = {i - self.loop.n_consts: mask for i, mask in self.ins.items() if i >= self.loop.n_consts}
        for masks, mine, theirs in ((moving, ours.ins, others.ins), (self.outs, ours.outs, others.outs)):
            for i, mask in masks.items():
                alike &= ~per_step(mask & (~bad(theirs[i]) | (nans(mine[i]) != nans(theirs[i]))))
        if not alike[-1]:
            return alike

        # An accumulator keeps a bad value for certain, so a fault that recurs needs no experiment.
        certain = np.full(others.count, all(_is_sticky(self.loop, i) for i in self.ins))
        for a, b in zip(ours.ins, others.ins, strict=True) if certain.any() else ():
            certain &= ~per_step(bad(a) != bad(b))
        if certain.all() or not self.ins or self.expected[0].any():
            return alike & certain
        for group, expected in zip(self.groups, self.expected, strict=True):
            alike &= certain | ~per_step(self._experiment(others, group) != expected)
            if not alike[-1]:
                break
        return alike

    @functools.cached_property
    def expected(self) -> list[np.ndarray]:
        return [self._experiment(self.opened, group) for group in self.groups]

    @functools.cached_property
    def groups(self) -> list[Masks]:
        """The sets of tagged inputs to leave bad: none, then parts of the consts, the carry and the xs."""
        roles = self.loop.split(range(len(self.tags)))
        parts = [part for role in roles if (part := {i: self.ins[i] for i in role if i in self.ins})]
        if self.loop.size <= LARGE:
            parts = [plane for part in parts for plane in _bit_planes(part)]
        return [{}, *parts] if len(parts) > 1 else [{}]

    @functools.cached_property
    def stand_ins(self) -> dict[int, np.ndarray]:
        """Finite values for the tagged inputs: where possible, some that the loop really had."""
        tape = self.tape
        seen = [[x] for x in (*tape.consts, *tape.init)] + [[x[-1], x[0]] for x in tape.xs]
        stand_ins = {i: np.ones_like(seen[i][0]) for i in self.ins}
        for i in self.ins:
            for x in seen[i]:
                stand_ins[i] = np.where(np.isfinite(x), x, stand_ins[i])
        return stand_ins

    def _experiment(self, these: Iterations, left_bad: Masks) -> np.ndarray:
        """Which tagged outputs are bad, in one row per iteration, when the other tagged inputs are finite."""
        ins = [*self.tape.consts, *these.ins]
        for i, mask in self.ins.items():
            ins[i] = np.where(mask & ~left_bad.get(i, np.False_), self.stand_ins[i], ins[i])
        _, outs = self.tape.replay.iterate(self.loop, *self.loop.split(ins), these.count, True)
        return np.concatenate([bad(outs[i][:, mask]) for i, mask in self.outs.items()], axis=1)


def _masks(tags: Sequence[np.ndarray | None]) -> Masks:
    return {i: np.asarray(tag > 0) for i, tag in enumerate(tags) if tag is not None}


def _bit_planes(masks: Masks) -> Iterator[Masks]:
    """Numbers the elements from 1 to 15, over and over, and yields those that have each bit set."""
    numbers, total = {}, 0
    for i, mask in masks.items():
        numbers[i] = mask * ((total + np.cumsum(mask).reshape(mask.shape) - 1) % 15 + 1)
        total += int(mask.sum())
    for bit in range(min(total, 15).bit_length()):
        yield {i: np.asarray(number & (1 << bit) > 0) for i, number in numbers.items()}


def _is_sticky(loop: Loop, position: int) -> bool:
    """Whether this input of the body is a carry whose non-finite elements stay so in every iteration."""
    if not 0 <= position - loop.n_consts < loop.n_carry:
        return False
    carried = loop.body.ins[position]
    stuck = {carried}
    for op in loop.body.ops:
        sticky = op.ins if op.name in _STICKY_IN_ALL else op.ins[:1] if op.name in _STICKY_IN_FIRST else []
        if not stuck.isdisjoint(sticky) and op.outs[0].shape == carried.shape:
            stuck.add(op.outs[0])
    return loop.body.outs[position - loop.n_consts] in stuck
