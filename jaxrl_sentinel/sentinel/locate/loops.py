"""Carries tags back through a loop while opening as few iterations as it can.

Iterations that no tag reaches are never looked at. Of the others, most merely pass a bad value on, just as
the one before did. So once an opened iteration leaves the tagged part of the carry as it found it, it becomes
a `Precedent`, and earlier iterations are compared with it, compiled, until one behaves differently.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxrl_sentinel.sentinel.locate.arrays import Arrays, any_bad, nans, per_step
from jaxrl_sentinel.sentinel.locate.precedent import Iterations, Precedent
from jaxrl_sentinel.sentinel.locate.program import Loop
from jaxrl_sentinel.sentinel.locate.progress import announce
from jaxrl_sentinel.sentinel.locate.replay import LARGE, Tape, at
from jaxrl_sentinel.sentinel.locate.trail import FORWARD, Place

if TYPE_CHECKING:
    from jaxrl_sentinel.sentinel.locate.search import Search

# One array of tags per value, or None where no element is tagged.
Tags = Sequence[np.ndarray | None]


def merge(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    return a if b is None else b if a is None else np.asarray(np.maximum(a, b))


class LoopSearch:
    def __init__(
        self, search: "Search", loop: Loop, ins: Arrays, outs: Arrays, tags: Tags, place: Place
    ) -> None:
        self.search, self.loop, self.place = search, loop, place
        self.tape = tape = Tape(search.replay, loop, ins)
        self.ys, self.y_tags = (tape.in_running_order(part[loop.n_carry :]) for part in (outs, tags))
        self.carry_tags: Tags = tags[: loop.n_carry]
        self.const_tags: Tags = [None] * loop.n_consts
        self.x_tags: list[np.ndarray | None] = [None] * len(tape.xs)

        tagged = [(y, tag > 0) for y, tag in zip(self.ys, self.y_tags, strict=True) if tag is not None]
        self.emits = np.any([per_step(mask) for _, mask in tagged], axis=0) if tagged else np.zeros(0, bool)
        # A tagged NaN has an origin no later than itself, which no later origin can beat.
        emits_nan = [np.flatnonzero(per_step(mask & nans(y)))[:1] for y, mask in tagged]
        self.first_nan = min(np.concatenate([*emits_nan, [np.inf]]))

        self.precedent: Precedent | None = None
        self.eventful = False  # whether the precedent showed something that a report could mention
        self.passed: Iterations | None = None  # the earliest iteration skipped on that precedent
        self.misses = self.cooldown = 0

    def run(self) -> Tags:
        if self.loop.size > LARGE and not self.place.steps:
            announce(f"searching a loop of {self.tape.length:,} steps")
        for start, stop, carries in self.tape.rewind(self._reached):
            while stop > start:
                if skipped := self._skip(start, stop, carries):
                    stop -= skipped
                    continue
                self._end_stretch()
                stop -= 1
                if self._reached(stop, stop + 1):
                    self._visit(self._iterations(stop, stop + 1, start, carries))
        self._end_stretch()
        return [*self.const_tags, *self.carry_tags, *self.tape.in_running_order(self.x_tags)]

    def _reached(self, start: int, stop: int) -> bool:
        return any(tag is not None for tag in self.carry_tags) or bool(self.emits[start:stop].any())

    def _iterations(self, start: int, stop: int, offset: int, carries: Arrays) -> Iterations:
        before, after = (slice(start - offset + shift, stop - offset + shift) for shift in (0, 1))
        return Iterations(
            start=start,
            count=stop - start,
            ins=[c[before] for c in carries] + [x[start:stop] for x in self.tape.xs],
            outs=[c[after] for c in carries] + [y[start:stop] for y in self.ys],
            y_tags=[None if tag is None else tag[start:stop] for tag in self.y_tags],
        )

    def _visit(self, one: Iterations) -> None:
        if one.start > self.first_nan and not any(map(any_bad, [*self.tape.consts, *one.ins])):
            self.carry_tags = [None] * self.loop.n_carry
            return
        after, sightings = self.carry_tags, self.search.sightings
        pulled = self._open(one)
        self.cooldown -= 1
        if self.cooldown < 0 and all(map(_same_reach, after, self.carry_tags)):
            self.precedent = Precedent(self.tape, one, pulled)
            self.eventful = self.search.sightings > sightings

    def _open(self, one: Iterations) -> Tags:
        y_tags = [None if tag is None or not tag.any() else tag[0, ...] for tag in one.y_tags]
        place = self.place.inside(one.start, self.tape.step(one.start))
        ins = [*self.tape.consts, *at(one.ins, 0)]
        pulled = self.search.block(self.loop.body, ins, [*self.carry_tags, *y_tags], place)
        const_tags, self.carry_tags, x_tags = self.loop.split(pulled)
        self.const_tags = list(map(merge, self.const_tags, const_tags))
        self._tag_xs(x_tags, one.start, one.start + 1)
        return pulled

    def _skip(self, start: int, stop: int, carries: Arrays) -> int:
        """Passes over the iterations just before `stop` that follow the precedent, and counts them."""
        if self.precedent is None:
            return 0
        width = 1 if self.loop.size > LARGE else 8 if self.passed is None else stop - start
        alike = self.precedent.followed_by(self._iterations(max(start, stop - width), stop, start, carries))
        count = len(alike) if alike.all() else int(np.argmin(alike[::-1]))
        if count:
            self._tag_xs(self.loop.split(self.precedent.tags)[2], stop - count, stop)
            self.passed = self._iterations(stop - count, stop - count + 1, start, carries)
        return count

    def _end_stretch(self) -> None:
        if self.passed is not None:
            self.misses = 0
            if self.eventful:
                # Whatever the precedent showed happened here too, and here first.
                self._open(self.passed)
        elif self.precedent is not None:
            self.misses += 1
            self.cooldown = self.misses // 4
        self.precedent = self.passed = None

    def _tag_xs(self, tags: Tags, start: int, stop: int) -> None:
        for i, (x, tag) in enumerate(zip(self.tape.xs, tags, strict=True)):
            if tag is not None:
                stack = self.x_tags[i]
                self.x_tags[i] = stack = np.zeros(x.shape, np.int32) if stack is None else stack
                stack[start:stop] = tag


def _same_reach(a: np.ndarray | None, b: np.ndarray | None) -> bool:
    if a is None or b is None:
        return a is b
    return np.array_equal(a > 0, b > 0) and np.array_equal(a & FORWARD, b & FORWARD)
