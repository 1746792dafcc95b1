"""Skips the iterations that pass non-finite values on exactly as a reference iteration did.

An iteration must pass two tests. With all tagged inputs made finite, the tagged outputs must be finite, which
shows that no fault is made in it and no other flows in. With only one group of tagged inputs left non-finite,
the same outputs must be non-finite as in the reference, which shows that nothing is reset, masked or
rerouted. One compiled call tests many iterations.
"""

import functools
from collections.abc import Iterator

import numpy as np

from jaxrl_sentinel.sentinel.locate.nonfinite import nans, nonfinite
from jaxrl_sentinel.sentinel.locate.search.skip import Iterations, Masks, Skipper, masks_of
from jaxrl_sentinel.sentinel.locate.search.suppress import stage_suppressed
from jaxrl_sentinel.sentinel.replay.arrays import any_per_step


class AlikeSkipper(Skipper):
    """Applies only if the same carry elements are tagged before and after the reference iteration."""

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
