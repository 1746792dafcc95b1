"""Goes back to a moment that the search has already visited."""

import dataclasses
from collections.abc import Callable, Iterator

from jaxrl_sentinel.sentinel.locate.arrays import Arrays
from jaxrl_sentinel.sentinel.locate.program import Block, Branch, Loop, Op
from jaxrl_sentinel.sentinel.locate.replay import Opened, Replay, Tape
from jaxrl_sentinel.sentinel.locate.trail import Place


@dataclasses.dataclass(frozen=True)
class Level:
    """One execution of a block, opened."""

    block: Block
    ins: Arrays
    opened: Opened
    place: Place

    def operands(self, position: int) -> Arrays:
        return self.opened.records[position][0]

    def enter(self, replay: Replay, position: int, number: int, keep: Callable[[Op], bool]) -> "Level":
        """Opens one iteration of the loop, or one branch of the cond, at `position`."""
        op, place = self.block.ops[position], self.place.inside(position)
        if isinstance(op, Loop):
            tape = Tape(replay, op, self.operands(position))
            block, ins, place = op.body, tape.inputs(number), place.inside(number, tape.step(number))
        else:
            assert isinstance(op, Branch)
            block, ins, place = op.branches[number], self.operands(position)[1:], place.inside(number)
        return Level(block, ins, replay.open(block, ins, keep), place)


def descend(
    replay: Replay, level: Level, moment: tuple[int, ...], keep: Callable[[Op], bool] = lambda _: False
) -> Iterator[tuple[Level, int]]:
    """Each block that encloses `moment`, outermost first, and the position in it that leads there."""
    yield level, moment[0]
    if len(moment) > 1:
        yield from descend(replay, level.enter(replay, moment[0], moment[1], keep), moment[2:], keep)
