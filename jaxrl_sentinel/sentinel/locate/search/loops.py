"""Carries tags back through a loop, stepping through as few iterations as it can.

Iterations that no tag reaches are ignored. Most of the others only pass a non-finite value on. So after each
iteration that is stepped through, a `Skipper` tests the earlier ones compiled, until one does something else.
"""

from typing import TYPE_CHECKING

import numpy as np

from jaxrl_sentinel.sentinel.locate.nonfinite import any_nonfinite, nans
from jaxrl_sentinel.sentinel.locate.search.events import FLAGS, Tags, merge_tags
from jaxrl_sentinel.sentinel.locate.search.skipping import AlikeSkipper, Iterations, OldestSkipper, Skipper
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, any_per_step, take_step
from jaxrl_sentinel.sentinel.replay.context import report_progress
from jaxrl_sentinel.sentinel.replay.program import Loop
from jaxrl_sentinel.sentinel.replay.runner import LoopRun, Position

if TYPE_CHECKING:
    from jaxrl_sentinel.sentinel.locate.search.backward import Search


class LoopSearch:
    """The search within one execution of a loop. `run` returns the tags of the loop's operands."""

    def __init__(
        self, search: "Search", loop: Loop, ins: Arrays, outs: Arrays, tags: Tags, position: Position
    ) -> None:
        self.search, self.loop, self.position = search, loop, position
        self.loop_run = loop_run = LoopRun(search.runner, loop, ins)
        self.ys = loop_run.in_running_order(outs[loop.n_carry :])
        self.y_tags = loop_run.in_running_order(tags[loop.n_carry :])
        self.carry_tags: Tags = tags[: loop.n_carry]
        self.const_tags: Tags = [None] * loop.n_consts
        self.x_tags: list[np.ndarray | None] = [None] * len(loop_run.xs)

        tagged = [(y, tag > 0) for y, tag in zip(self.ys, self.y_tags, strict=True) if tag is not None]
        self.has_tagged_ys = (
            np.any([any_per_step(mask) for _, mask in tagged], axis=0) if tagged else np.zeros(0, bool)
        )
        # The origin of a tagged NaN in the ys is no later than its step, so later origins cannot win.
        nan_steps = [np.flatnonzero(any_per_step(mask & nans(y)))[:1] for y, mask in tagged]
        self.first_nan = min(np.concatenate([*nan_steps, [np.inf]]))

        self.skipper: Skipper | None = None
        self.had_finding = False  # whether the skipper's reference iteration had a finding
        self.skipped: Iterations | None = None  # the earliest iteration that it has skipped
        self.recurrences = 0  # how many stepped-through iterations had a finding
        self.misses = self.cooldown = 0  # skippers that skip nothing are tried less and less often

    def start_from(self, iteration: int, const_tags: Tags, x_tags: Tags) -> None:
        """Makes the search begin at the inputs of this iteration, and not at the loop's results."""
        self.loop_run.length, self.const_tags = iteration, const_tags
        self._tag_xs(x_tags, iteration, iteration + 1)

    def run(self) -> Tags:
        if self.loop.is_large and not self.position.steps:
            report_progress(f"searching a loop of {self.loop_run.length:,} steps")
        for start, stop, carries in self.loop_run.chunks_backwards(self._reached):
            rest = Iterations(
                start=start,
                count=stop - start,
                ins=[c[:-1] for c in carries] + [x[start:stop] for x in self.loop_run.xs],
                outs=[c[1:] for c in carries] + [y[start:stop] for y in self.ys],
                y_tags=[None if tag is None else tag[start:stop] for tag in self.y_tags],
            )
            while rest.count:
                count = self._skip(rest)
                if not count:
                    self._stop_skipping()
                    self._visit(rest.last())
                rest = rest.part(0, rest.count - max(count, 1))
        self._stop_skipping()
        return [*self.const_tags, *self.carry_tags, *self.loop_run.in_running_order(self.x_tags)]

    @property
    def _has_tagged_carry(self) -> bool:
        return any(tag is not None for tag in self.carry_tags)

    def _reached(self, start: int, stop: int) -> bool:
        return self._has_tagged_carry or bool(self.has_tagged_ys[start:stop].any())

    def _visit(self, one: Iterations) -> None:
        if not self._reached(one.start, one.start + 1):
            return
        if one.start > self.first_nan and not any(map(any_nonfinite, [*self.loop_run.consts, *one.ins])):
            self.carry_tags = [None] * self.loop.n_carry
            return
        after, findings = self.carry_tags, self.search.findings
        pulled = self._step_through(one)
        self.had_finding = self.search.findings > findings
        self.cooldown -= 1
        self.recurrences += self.had_finding
        # Suppressing needs a second compilation. For a large body, that costs as much as many visits.
        suppress = self.recurrences > (8 if self.loop.is_large else 2)
        runner = self.search.suppressed_runner if suppress else self.search.runner
        if self.loop.is_large and self._has_tagged_carry:
            self.skipper = OldestSkipper(runner, self.loop_run, one, pulled)
            self.had_finding |= any(tag is not None for tag in self.skipper.x_tags)
        elif self.cooldown < 0 and all(map(_same_elements, after, self.carry_tags)):
            self.skipper = AlikeSkipper(runner, self.loop_run, one, pulled)

    def _step_through(self, one: Iterations) -> Tags:
        position = self.position.inside(one.start, self.loop_run.step(one.start))
        ins = [*self.loop_run.consts, *take_step(one.ins, 0)]
        pulled = self.search.block(self.loop.body, ins, [*self.carry_tags, *one.first_y_tags()], position)
        const_tags, self.carry_tags, x_tags = self.loop.split(pulled)
        self.const_tags = list(map(merge_tags, self.const_tags, const_tags))
        self._tag_xs(x_tags, one.start, one.start + 1)
        return pulled

    def _skip(self, rest: Iterations) -> int:
        """Skips as many of the last of these iterations as the skipper allows, and returns how many."""
        if self.skipper is None:
            return 0
        count = self.skipper.skip(rest)
        if not count:
            return 0
        self.skipped = rest.last(count).part(0, 1)
        self.carry_tags = self.skipper.carry_tags
        self._tag_xs(self.skipper.x_tags, self.skipped.start, self.skipped.start + count)
        return count

    def _stop_skipping(self) -> None:
        if self.skipped is not None:
            self.misses = 0
            # Step through the earliest skipped iteration if the reference's finding may have happened there
            # first. Also do so at the loop's start, because an `OldestSkipper` keeps only some of the tags.
            if self.had_finding or (self.skipped.start == 0 and isinstance(self.skipper, OldestSkipper)):
                self._step_through(self.skipped)
        elif self.skipper is not None:
            self.misses += 1
            self.cooldown = self.misses // 4
        self.skipper = self.skipped = None

    def _tag_xs(self, tags: Tags, start: int, stop: int) -> None:
        for i, (x, tag) in enumerate(zip(self.loop_run.xs, tags, strict=True)):
            if tag is not None:
                stack = self.x_tags[i]
                self.x_tags[i] = stack = np.zeros(x.shape, np.int32) if stack is None else stack
                stack[start:stop] = tag


def _same_elements(a: np.ndarray | None, b: np.ndarray | None) -> bool:
    if a is None or b is None:
        return a is b
    return np.array_equal(a > 0, b > 0) and np.array_equal(a & FLAGS, b & FLAGS)
