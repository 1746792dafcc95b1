"""Works out what depends on what, from a program's structure alone."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from jaxrl_sentinel.sentinel.replay.program import Block, Branch, Loop, Op, Var

Marks = int
"""A set of sources, as one bit for each."""

Transfer = Callable[[Op, list[Marks]], list[Marks]]
"""From the marks of an operation's operands to those of its results."""


def union(marks: Iterable[Marks]) -> Marks:
    return functools.reduce(operator.or_, marks, 0)


def to_every_result(op: Op, ins: list[Marks]) -> list[Marks]:
    return [union(ins)] * len(op.outs)


class Dependence:
    """Spreads marks from a block's inputs through its loops and branches. Index it by a variable."""

    def __init__(self, block: Block, ins: Sequence[Marks], transfer: Transfer = to_every_result) -> None:
        self._transfer, self._marks = transfer, dict[Var, Marks]()
        self.outs = self._block(block, ins)

    def __getitem__(self, var: Var) -> Marks:
        return self._marks.get(var, 0)

    def _block(self, block: Block, ins: Sequence[Marks]) -> list[Marks]:
        self._marks.update(zip(block.ins, ins, strict=True))
        for op in block.ops:
            self._marks.update(zip(op.outs, self._op(op, [self[var] for var in op.ins]), strict=True))
        return [self[var] for var in block.outs]

    def _op(self, op: Op, ins: list[Marks]) -> list[Marks]:
        if isinstance(op, Branch):
            outs = zip(*(self._block(block, ins[1:]) for block in op.branches), strict=True)
            return [ins[0] | union(marks) for marks in outs]
        return self._loop(op, ins) if isinstance(op, Loop) else self._transfer(op, ins)

    def _loop(self, loop: Loop, ins: list[Marks]) -> list[Marks]:
        consts, carry, xs = loop.split(ins)
        while True:
            outs = self._block(loop.body, consts + carry + xs)
            condition = carry[-1] if loop.is_while else 0
            grown = [old | new | condition for old, new in zip(carry, outs, strict=False)]
            if grown == carry:
                return carry + outs[loop.n_carry :]
            carry = grown
