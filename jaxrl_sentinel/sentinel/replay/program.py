"""The form in which a function is replayed: blocks of operations, with loops and branches among them.

Calls of every kind are inlined, and so is `shard_map`. Inside a `shard_map`, each value gains a leading axis
per mesh axis, and holds the shards of all devices. PRNG keys are held as their raw data, so every value is a
plain array.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Primitive

from jaxrl_sentinel.jaxprs import Params
from jaxrl_sentinel.sentinel.replay.arrays import ArrayFunction
from jaxrl_sentinel.sentinel.replay.source import Site

# Name and size of each mesh axis that an operation is mapped over.
Axes = tuple[tuple[str, int], ...]

# A loop or cond with more operations than this is driven from Python. Its innermost parts are then compiled
# only once, and not again for each level of nesting that a tool enters.
LARGE = 1000

Item = TypeVar("Item")


@dataclasses.dataclass(eq=False, slots=True)
class Var:
    shape: tuple[int, ...]
    dtype: np.dtype
    key_dtype: Any = None  # if the array is the raw data of PRNG keys, their dtype, whose class is private
    producer: "Op | None" = None
    value: np.ndarray | None = None  # set for a constant
    written_at: Site | None = None  # for a tracked constant, where it was first cast or broadcast


def is_one_number(var: Var) -> bool:
    """Whether it is a constant, with the same value in every element."""
    if var.value is not None:
        return not any(var.value.strides) or var.value.size == 1
    op = var.producer
    return (
        op is not None
        and op.name in ("broadcast_in_dim", "convert_element_type")
        and is_one_number(op.ins[0])
    )


@dataclasses.dataclass(eq=False, kw_only=True)
class Op:
    """One operation: a JAX primitive, a `move` or a `function` that the replay added, or control flow."""

    name: str
    ins: list[Var]
    outs: list[Var]
    site: Site
    axes: Axes
    primitive: Primitive | None = None
    params: Params = dataclasses.field(default_factory=dict)
    move: ArrayFunction | None = None  # rearranges one array
    unmerge: ArrayFunction | None = None  # if `move` merges device copies, the inverse move
    function: Callable[..., list[jax.Array]] | None = None  # of all the operands, with their device axes
    is_check: bool = False  # it is kept even if nothing reads its results

    @property
    def blocks(self) -> list["Block"]:
        return []

    @functools.cached_property
    def size(self) -> int:
        return 1 + sum(block.size for block in self.blocks)

    @property
    def holds_check(self) -> bool:
        return any(op.is_check for op in self.walk()) if self.blocks else self.is_check

    @property
    def is_large(self) -> bool:
        return bool(self.blocks) and self.size > LARGE

    def with_blocks(self, blocks: list["Block"]) -> "Op":
        raise NotImplementedError

    def walk(self) -> Iterator["Op"]:
        """This operation and all those nested in it."""
        yield self
        for block in self.blocks:
            yield from block.walk()


@dataclasses.dataclass(eq=False)
class Block:
    """A sequence of operations with inputs and outputs, like a jaxpr."""

    ins: list[Var]
    ops: list[Op]
    outs: list[Var]

    @functools.cached_property
    def size(self) -> int:
        return sum(op.size for op in self.ops)

    @property
    def is_large(self) -> bool:
        return self.size > LARGE

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield from op.walk()

    @functools.cached_property
    def last_use(self) -> dict[Var, int]:
        """The index of the last operation that reads each variable. Outputs count as read at the end."""
        uses = {var: index for index, op in enumerate(self.ops) for var in op.ins}
        return uses | dict.fromkeys(self.outs, len(self.ops))

    def pruned_to(self, outs: list[Var]) -> "Block":
        """A block of only the operations that `outs`, or any checks, depend on."""
        needed, ops = set(outs), []
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.outs) or op.holds_check:
                needed.update(op.ins)
                ops.append(op)
        return Block(self.ins, ops[::-1], outs)

    def rewritten(self, change: Callable[[Op], list[Op]]) -> "Block":
        """The block with `change(op)` in place of each operation, at any depth.

        A part in which nothing changes stays the same object, so a `Runner` need not compile it again.
        """
        ops: list[Op] = []
        for op in self.ops:
            blocks = [block.rewritten(change) for block in op.blocks]
            ops += change(op if blocks == op.blocks else op.with_blocks(blocks))
        return self if ops == self.ops else Block(self.ins, ops, self.outs)

    def section(self, start: int, stop: int) -> "Block":
        """`ops[start:stop]` as a block, which takes what they read and returns what is read later."""
        ops = self.ops[start:stop]
        made = dict.fromkeys(var for op in ops for var in op.outs)
        needed = dict.fromkeys(var for op in ops for var in op.ins if var not in made and var.value is None)
        return Block(list(needed), ops, [var for var in made if self.last_use.get(var, -1) >= stop])


@dataclasses.dataclass(eq=False, kw_only=True)
class Loop(Op):
    """A scan or a while loop. The body maps (consts, carry, slices of xs) to (carry, slices of ys)."""

    body: Block
    n_consts: int
    n_carry: int
    length: int = 0
    reverse: bool = False
    limit: int | None = None  # a while loop gives up after this many iterations, and its floats become NaN

    @property
    def is_while(self) -> bool:
        """A while loop goes on for as long as any element of its last carry is true."""
        return self.name == "while"

    @property
    def blocks(self) -> list[Block]:
        return [self.body]

    def with_blocks(self, blocks: list[Block]) -> "Loop":
        return dataclasses.replace(self, body=blocks[0])

    def split(self, ins: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        """One item per operand, divided into (consts, carry, xs)."""
        end = self.n_consts + self.n_carry
        return list(ins[: self.n_consts]), list(ins[self.n_consts : end]), list(ins[end:])


@dataclasses.dataclass(eq=False, kw_only=True)
class Branch(Op):
    """A `cond` or `switch`. The first operand picks the branch, and may differ between devices."""

    branches: list[Block]

    @property
    def blocks(self) -> list[Block]:
        return self.branches

    def with_blocks(self, blocks: list[Block]) -> "Branch":
        return dataclasses.replace(self, branches=blocks)
