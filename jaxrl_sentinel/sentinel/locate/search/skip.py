"""The base of the two ways to skip a loop's iterations without stepping through them.

Both experiment on the compiled body. They replace some non-finite inputs of an iteration with finite values,
and see which outputs stay non-finite. If the body makes a new fault in every iteration, that would spoil each
experiment, so they are then given a runner that suppresses new faults.
"""

import abc
import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxrl_sentinel.sentinel.locate.search.tags import Tags
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.runner import LoopRun, Runner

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
