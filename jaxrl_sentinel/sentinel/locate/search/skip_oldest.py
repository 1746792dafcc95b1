"""Skips iterations of a large loop by following the carry elements that have been non-finite the longest.

In a simulator, the set of non-finite elements changes with every contact, so no two iterations are alike. But
the earliest origin lies behind the oldest non-finite elements. An iteration is skipped if it passes two
tests: with its inputs made finite, it makes no tagged output non-finite; and with only the oldest elements
left non-finite, those stay so. The other tags are kept for as long as their elements are non-finite.
"""

import numpy as np

from jaxrl_sentinel.sentinel.locate.nonfinite import any_nonfinite, nans, nonfinite
from jaxrl_sentinel.sentinel.locate.search.skip import Iterations, Skipper, masks_of
from jaxrl_sentinel.sentinel.locate.search.tags import mask_tags
from jaxrl_sentinel.sentinel.replay.arrays import take_step


class OldestSkipper(Skipper):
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
