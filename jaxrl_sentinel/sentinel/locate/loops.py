"""Carries tags back through a loop while opening as few iterations as it can.

Iterations that no tag reaches are never looked at. Of the others, most merely pass a bad value on. So after
each opened iteration a `Shortcut` runs the earlier ones compiled, until one does something else.
"""

from typing import TYPE_CHECKING

import numpy as np

from jaxrl_sentinel.sentinel.locate.arrays import Arrays, any_bad, nans, per_step
from jaxrl_sentinel.sentinel.locate.lifeline import Lifeline
from jaxrl_sentinel.sentinel.locate.precedent import Precedent
from jaxrl_sentinel.sentinel.locate.program import Loop
from jaxrl_sentinel.sentinel.locate.progress import announce
from jaxrl_sentinel.sentinel.locate.replay import Tape, at
from jaxrl_sentinel.sentinel.locate.shortcut import Iterations, Shortcut
from jaxrl_sentinel.sentinel.locate.trail import FLAGS, Place, Tags, merge

if TYPE_CHECKING:
    from jaxrl_sentinel.sentinel.locate.search import Search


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

        self.shortcut: Shortcut | None = None
        self.eventful = False  # whether the iteration it was made from showed anything of note
        self.passed: Iterations | None = None  # the earliest iteration that it has passed over
        self.recurrences = 0  # opened iterations that showed something of note
        self.misses = self.cooldown = 0  # precedents that nothing follows are tried less and less often

    def run(self) -> Tags:
        if self.loop.is_large and not self.place.steps:
            announce(f"searching a loop of {self.tape.length:,} steps")
        for start, stop, carries in self.tape.rewind(self._reached):
            rest = Iterations(
                start=start,
                count=stop - start,
                ins=[c[:-1] for c in carries] + [x[start:stop] for x in self.tape.xs],
                outs=[c[1:] for c in carries] + [y[start:stop] for y in self.ys],
                y_tags=[None if tag is None else tag[start:stop] for tag in self.y_tags],
            )
            while rest.count:
                if not (count := self._skip(rest)):
                    self._end_stretch()
                    self._visit(rest.last())
                rest = rest.part(0, rest.count - max(count, 1))
        self._end_stretch()
        return [*self.const_tags, *self.carry_tags, *self.tape.in_running_order(self.x_tags)]

    @property
    def _carrying(self) -> bool:
        return any(tag is not None for tag in self.carry_tags)

    def _reached(self, start: int, stop: int) -> bool:
        return self._carrying or bool(self.emits[start:stop].any())

    def _visit(self, one: Iterations) -> None:
        if not self._reached(one.start, one.start + 1):
            return
        if one.start > self.first_nan and not any(map(any_bad, [*self.tape.consts, *one.ins])):
            self.carry_tags = [None] * self.loop.n_carry
            return
        after, sightings = self.carry_tags, self.search.sightings
        pulled = self._open(one)
        self.eventful = self.search.sightings > sightings
        self.cooldown -= 1
        self.recurrences += self.eventful
        # Muting costs a second compilation, which for a large body is worth many openings.
        muted = self.recurrences > (8 if self.loop.is_large else 2)
        replay = self.search.muted_replay if muted else self.search.replay
        if self.loop.is_large and self._carrying:
            self.shortcut = Lifeline(replay, self.tape, one, pulled)
            self.eventful |= any(tag is not None for tag in self.shortcut.x_tags)
        elif self.cooldown < 0 and all(map(_same_reach, after, self.carry_tags)):
            self.shortcut = Precedent(replay, self.tape, one, pulled)

    def _open(self, one: Iterations) -> Tags:
        place = self.place.inside(one.start, self.tape.step(one.start))
        ins = [*self.tape.consts, *at(one.ins, 0)]
        pulled = self.search.block(self.loop.body, ins, [*self.carry_tags, *one.first_y_tags()], place)
        const_tags, self.carry_tags, x_tags = self.loop.split(pulled)
        self.const_tags = list(map(merge, self.const_tags, const_tags))
        self._tag_xs(x_tags, one.start, one.start + 1)
        return pulled

    def _skip(self, rest: Iterations) -> int:
        """Passes over as many of the last of these iterations as the shortcut allows, and counts them."""
        if self.shortcut is None or not (count := self.shortcut.skip(rest)):
            return 0
        self.passed = rest.last(count).part(0, 1)
        self.carry_tags = self.shortcut.carry_tags
        self._tag_xs(self.shortcut.x_tags, self.passed.start, self.passed.start + count)
        return count

    def _end_stretch(self) -> None:
        if self.passed is not None:
            self.misses = 0
            # What the opened iteration showed may have happened here too, and here first. And a lifeline
            # holds only some of the tags, whereas those that leave the loop must be complete.
            if self.eventful or (self.passed.start == 0 and isinstance(self.shortcut, Lifeline)):
                self._open(self.passed)
        elif self.shortcut is not None:
            self.misses += 1
            self.cooldown = self.misses // 4
        self.shortcut = self.passed = None

    def _tag_xs(self, tags: Tags, start: int, stop: int) -> None:
        for i, (x, tag) in enumerate(zip(self.tape.xs, tags, strict=True)):
            if tag is not None:
                stack = self.x_tags[i]
                self.x_tags[i] = stack = np.zeros(x.shape, np.int32) if stack is None else stack
                stack[start:stop] = tag


def _same_reach(a: np.ndarray | None, b: np.ndarray | None) -> bool:
    if a is None or b is None:
        return a is b
    return np.array_equal(a > 0, b > 0) and np.array_equal(a & FLAGS, b & FLAGS)
