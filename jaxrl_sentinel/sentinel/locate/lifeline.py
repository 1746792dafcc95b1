"""Follows the longest-lived bad elements of a large loop's carry back, without opening the iterations.

In a simulator, the exact set of bad elements changes with every contact, so no iteration is a precedent for
another. But the earliest origin lies behind the elements that have been bad the longest. An iteration is
passed over if it makes no tagged output bad from healed inputs, and if those elements alone keep themselves
bad. The other tags are kept for as long as their elements are bad.
"""

import numpy as np

from jaxrl_sentinel.sentinel.locate.arrays import any_bad, bad, nans
from jaxrl_sentinel.sentinel.locate.replay import at
from jaxrl_sentinel.sentinel.locate.shortcut import Iterations, Shortcut, masks_of
from jaxrl_sentinel.sentinel.locate.trail import only


class Lifeline(Shortcut):
    def skip(self, earlier: Iterations) -> int:
        one, n_consts, n_carry = earlier.last(), self.loop.n_consts, self.loop.n_carry
        ins = [*self.tape.consts, *at(one.ins, 0)]
        if not all(any_bad(ins[i]) for i in self.tagged if i >= n_consts + n_carry):
            return 0
        ages = [_age(earlier.ins[j], one.outs[j]) for j in range(n_carry)]
        carried = masks_of(self.carry_tags)
        longest = max(int(ages[j][mask].max()) for j, mask in carried.items())
        if longest == 0:
            return 0

        # What could have an earlier origin stays bad, so that it shows if it flows in.
        healed = {i: bad(ins[i]) for i in self.tagged}
        healed |= {n_consts + j: bad(ins[n_consts + j]) & (age <= longest) for j, age in enumerate(ages)}
        outs = self.rerun(one, healed)
        if any(
            (bad(outs[j]) & mask).any()
            for j, mask in masks_of([*self.carry_tags, *one.first_y_tags()]).items()
        ):
            return 0
        oldest = {j: mask & (ages[j] == longest) for j, mask in carried.items()}
        outs = self.rerun(one, {i: bad(x) & ~oldest.get(i - n_consts, np.False_) for i, x in enumerate(ins)})
        if any((mask & ~bad(outs[j])).any() for j, mask in oldest.items()):
            return 0

        self.carry_tags = [only(tag, age > 0) for tag, age in zip(self.carry_tags, ages, strict=True)]
        self.x_tags = [None] * len(self.x_tags)
        return 1


def _age(history: np.ndarray, now: np.ndarray) -> np.ndarray:
    """For how many of the last iterations each element has been bad, and NaN only where it is `now`."""
    unchanged = bad(history) & (nans(history) == nans(now))
    return np.asarray(np.logical_and.accumulate(unchanged[::-1], axis=0).sum(0))
