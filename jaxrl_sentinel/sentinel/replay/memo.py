"""Keeps the results of large loops and conds, such as a simulator's substeps.

A search runs them again on the same operands: to enter a later iteration, and to try a mended program.
"""

import hashlib
from collections.abc import Callable

from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.program import Op

MOST_HASHED, MOST_KEPT = 16 << 20, 256 << 20
"""Bytes of one operation's operands, and of all results. Beyond either, an operation just runs again."""


class Memo:
    """Once full, it keeps what it has, since a loop that runs again begins with its first iteration."""

    def __init__(self) -> None:
        self._results: dict[tuple[Op, bytes], Arrays] = {}
        self._bytes = 0

    def run(self, compute: Callable[[Op, Arrays], Arrays], op: Op, ins: Arrays) -> Arrays:
        """`compute(op, ins)`, or what it gave before for the same bits."""
        if sum(x.nbytes for x in ins) > MOST_HASHED:
            return compute(op, ins)
        key = op, hashlib.sha256(b"".join(x.tobytes() for x in ins)).digest()
        if key in self._results:
            return self._results[key]
        outs = compute(op, ins)
        total = self._bytes + sum(x.nbytes for x in outs)
        if total <= MOST_KEPT:
            self._results[key], self._bytes = outs, total
        return outs
