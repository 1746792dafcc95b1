"""What the two ways of passing over a loop's iterations have in common.

Both experiment on the compiled body: they replace some non-finite inputs of an iteration by finite stand-ins,
and see which outputs stay bad. A fault that recurs would spoil every experiment, so they then use a muted
replay, which passes bad values on but makes none.
"""

import abc
import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxrl_sentinel.sentinel.locate.arrays import Arrays
from jaxrl_sentinel.sentinel.locate.replay import Replay, Tape
from jaxrl_sentinel.sentinel.locate.trail import Tags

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


class Shortcut(abc.ABC):
    """Made from an iteration that was opened, and the `tags` that this gave the body's inputs."""

    def __init__(self, replay: Replay, tape: Tape, opened: Iterations, tags: Tags) -> None:
        self.replay, self.tape, self.loop, self.opened = replay, tape, tape.loop, opened
        self.tagged = masks_of(tags)
        _, self.carry_tags, self.x_tags = self.loop.split(tags)
        self._stand_ins: dict[int, np.ndarray] = {}

    @abc.abstractmethod
    def skip(self, earlier: Iterations) -> int:
        """How many of the last of these iterations need no opening. `carry_tags` and `x_tags` then hold."""

    def rerun(self, these: Iterations, healed: Masks) -> Arrays:
        """The outputs of each iteration when the `healed` elements of its inputs are finite."""
        ins = [*self.tape.consts, *these.ins]
        for i, mask in healed.items():
            if mask.any():
                ins[i] = np.where(mask, self._stand_in(i), ins[i])
        return self.replay.iterate(self.loop, *self.loop.split(ins), these.count, True)[1]

    def _stand_in(self, i: int) -> np.ndarray:
        """Finite values for an input of the body: where possible, some that the loop really had."""
        if i not in self._stand_ins:
            seen = (
                [[x] for x in (*self.tape.consts, *self.tape.init)] + [[x[-1], x[0]] for x in self.tape.xs]
            )[i]
            self._stand_ins[i] = np.ones_like(seen[0])
            for x in seen:
                self._stand_ins[i] = np.where(np.isfinite(x), x, self._stand_ins[i])
        return self._stand_ins[i]


def masks_of(tags: Sequence[np.ndarray | None]) -> Masks:
    return {i: np.asarray(tag > 0) for i, tag in enumerate(tags) if tag is not None}
