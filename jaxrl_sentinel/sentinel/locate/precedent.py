"""Tells, without opening them, which iterations of a loop pass bad values on just as an opened one did.

With the tagged inputs healed, the tagged outputs must come out finite: nothing is made here, and nothing else
flows in. With only a group of them left bad, the same outputs must go bad as in the opened iteration: nothing
is reset, masked or rerouted. Many iterations are tested in each call.
"""

import functools
from collections.abc import Iterator

import numpy as np

from jaxrl_sentinel.sentinel.locate.arrays import bad, nans, per_step
from jaxrl_sentinel.sentinel.locate.shortcut import Iterations, Masks, Shortcut, masks_of


class Precedent(Shortcut):
    """The opened iteration must have left the tagged part of the carry as it found it."""

    width = 1  # how many iterations to test at once, which grows while they pass

    def skip(self, earlier: Iterations) -> int:
        alike = self._followed_by(earlier.last(self.width))
        self.width = min(self.width * (2 if self.loop.is_large else 32), self.tape.size)
        return len(alike) if alike.all() else int(np.argmin(alike[::-1]))

    def _followed_by(self, others: Iterations) -> np.ndarray:
        ours, n_consts, alike = self.opened, self.loop.n_consts, np.ones(others.count, bool)
        for a, b in zip(ours.y_tags, others.y_tags, strict=True):
            if a is not None and b is not None:
                alike &= ~per_step((a > 0) != (b > 0))
        moving = {i - n_consts: mask for i, mask in self.tagged.items() if i >= n_consts}
        for masks, mine, theirs in ((moving, ours.ins, others.ins), (self.outs, ours.outs, others.outs)):
            for i, mask in masks.items():
                alike &= ~per_step(mask & (~bad(theirs[i]) | (nans(mine[i]) != nans(theirs[i]))))
        if not self.tagged:
            # The opened iteration made its bad outputs itself. So do others that are given nothing new.
            for a, b in zip(ours.ins, others.ins, strict=True):
                alike &= ~per_step(bad(b) & ~bad(a))
            return alike
        if not alike[-1] or self.expected[0].any():
            return np.zeros_like(alike)
        for group, expected in zip(self.groups, self.expected, strict=True):
            alike &= ~per_step(self._experiment(others, group) != expected)
            if not alike[-1]:
                break
        return alike

    @functools.cached_property
    def outs(self) -> Masks:
        return masks_of([*self.carry_tags, *self.opened.first_y_tags()])

    @functools.cached_property
    def groups(self) -> list[Masks]:
        """The sets of tagged inputs to leave bad: none, then parts of the consts, the carry and the xs."""
        roles = self.loop.split(range(len(self.loop.body.ins)))
        parts = [{i: self.tagged[i] for i in role if i in self.tagged} for role in roles]
        planes = [plane for part in parts for plane in _bit_planes(part)]
        return [{}, *planes] if len(planes) > 1 or self.replay.muted else [{}]

    @functools.cached_property
    def expected(self) -> list[np.ndarray]:
        return [self._experiment(self.opened, group) for group in self.groups]

    def _experiment(self, these: Iterations, left_bad: Masks) -> np.ndarray:
        """Which tagged outputs are bad, in one row per iteration, when the other tagged inputs are healed."""
        outs = self.rerun(these, {i: mask & ~left_bad.get(i, np.False_) for i, mask in self.tagged.items()})
        return np.concatenate([bad(outs[i][:, mask]) for i, mask in self.outs.items()], axis=1)


def _bit_planes(masks: Masks) -> Iterator[Masks]:
    """Numbers the elements from 1 to 15, over and over, and yields those that have each bit set."""
    numbers, total = {}, 0
    for i, mask in masks.items():
        numbers[i] = mask * ((total + np.cumsum(mask).reshape(mask.shape) - 1) % 15 + 1)
        total += int(mask.sum())
    for bit in range(min(total, 15).bit_length()):
        yield {i: np.asarray(number & (1 << bit) > 0) for i, number in numbers.items()}
