"""Follows the longest-lived bad elements of a large loop's carry back, without opening the iterations.

In a simulator, the exact set of bad elements changes with every contact, so no iteration is a precedent for
another. But the earliest origin lies behind the elements that have been bad the longest. An iteration is
passed over if it makes no tagged output bad from healed inputs, and if those elements alone keep themselves
bad. The other tags are kept for as long as their elements are bad.
"""

import functools

import numpy as np

from jaxrl_sentinel.sentinel.locate.arrays import any_bad, bad, nans
from jaxrl_sentinel.sentinel.locate.shortcut import Iterations, Masks, Shortcut, masks_of
from jaxrl_sentinel.sentinel.locate.trail import only


class Lifeline(Shortcut):
    @functools.cached_property
    def bystanders(self) -> Masks:
        """Inputs that are left bad, so that it shows if they flow in: those the opened iteration ignored."""
        ins = [*self.tape.consts, *(x[0, ...] for x in self.opened.ins)]
        carried = self.loop.split(range(len(ins)))[1]
        return {
            i: bad(x) & ~self.tagged.get(i, np.False_) if i in carried else np.asarray(i not in self.tagged)
            for i, x in enumerate(ins)
        }

    def skip(self, earlier: Iterations) -> int:
        one, n_consts = earlier.last(), self.loop.n_consts
        ins = [*self.tape.consts, *(x[0, ...] for x in one.ins)]
        if not all(any_bad(ins[i]) for i in self.tagged if i >= n_consts + self.loop.n_carry):
            return 0
        carried = masks_of(self.carry_tags)
        ages = {j: mask * _age(earlier.ins[j], nans(one.outs[j][0, ...])) for j, mask in carried.items()}
        longest = max(age.max() for age in ages.values())
        if longest == 0:
            return 0

        outs = self.rerun(one, {i: bad(x) & ~self.bystanders[i] for i, x in enumerate(ins)})
        tagged = masks_of([*self.carry_tags, *one.first_y_tags()])
        if any((bad(outs[j]) & mask).any() for j, mask in tagged.items()):
            return 0
        oldest = {j: age == longest for j, age in ages.items()}
        outs = self.rerun(one, {i: bad(x) & ~oldest.get(i - n_consts, np.False_) for i, x in enumerate(ins)})
        if any((mask & ~bad(outs[j])).any() for j, mask in oldest.items()):
            return 0

        self.carry_tags = [only(tag, ages.get(j, 0) > 0) for j, tag in enumerate(self.carry_tags)]
        self.x_tags = [None] * len(self.x_tags)
        return 1


def _age(history: np.ndarray, is_nan: np.ndarray) -> np.ndarray:
    """For how many of the last iterations each element has been NaN, or infinite where not `is_nan`."""
    unchanged = bad(history) & (nans(history) == is_nan)
    return np.logical_and.accumulate(unchanged[::-1], axis=0).sum(0)
