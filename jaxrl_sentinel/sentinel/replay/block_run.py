"""Steps into an iteration of a loop or a branch of a cond, and keeps count of the position."""

import dataclasses
from collections.abc import Iterator

from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.program import Block, Branch, Loop
from jaxrl_sentinel.sentinel.replay.runner import Keep, LoopRun, Recording, Runner


@dataclasses.dataclass(frozen=True)
class Position:
    """A point in a program's execution.

    `path` holds the index of an operation in the outermost block. For a loop or a cond, the iteration or the
    branch follows, then an index in the inner block, and so on. Paths sort in the order of execution.
    `steps` holds the step of each enclosing loop in forward time, which is what a user is shown.
    """

    path: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()

    def inside(self, number: int, step: int | None = None) -> "Position":
        return Position((*self.path, number), self.steps if step is None else (*self.steps, step))


@dataclasses.dataclass(frozen=True)
class BlockRun:
    """One execution of a block, run one operation at a time."""

    runner: Runner
    block: Block
    ins: Arrays
    keep: Keep
    position: Position
    recording: Recording

    @classmethod
    def of(
        cls, runner: Runner, block: Block, ins: Arrays, keep: Keep, position: Position | None = None
    ) -> "BlockRun":
        return cls(runner, block, ins, keep, position or Position(), runner.step_through(block, ins, keep))

    def operands(self, index: int) -> Arrays:
        """The operands of the operation at `index`, which `keep` must have chosen."""
        return self.recording.kept[index][0]

    def enter(self, index: int, number: int) -> "BlockRun":
        """Steps through iteration `number` of the loop at `index`, or branch `number` of the cond there."""
        op, position = self.block.ops[index], self.position.inside(index)
        if isinstance(op, Loop):
            loop_run = LoopRun(self.runner, op, self.operands(index))
            block, ins = op.body, loop_run.inputs(number)
            position = position.inside(number, loop_run.step(number))
        else:
            assert isinstance(op, Branch)
            block, ins, position = op.branches[number], self.operands(index)[1:], position.inside(number)
        return BlockRun.of(self.runner, block, ins, self.keep, position)

    def follow(self, path: tuple[int, ...]) -> Iterator[tuple["BlockRun", int]]:
        """Yields each block along `path`, this one first, with the index at which the path goes on in it."""
        yield self, path[0]
        if len(path) > 1:
            yield from self.enter(path[0], path[1]).follow(path[2:])
