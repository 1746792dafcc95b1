"""The form in which a function is replayed: straight runs of operations, loops and branches.

Calls of every kind are inlined. So is `shard_map`: inside one, each value gains a leading axis per mesh axis
and holds the shards of all devices. PRNG keys are held as their raw data, so every value is a plain array.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax.extend.core import Primitive

from jaxrl_sentinel.sentinel.locate.source import Site

# Name and size of each mesh axis that an operation is mapped over.
Axes = tuple[tuple[str, int], ...]

# Control flow of more operations than this is driven from Python. Its innermost parts are then compiled once,
# rather than once for every level that the search descends.
LARGE = 1000


@dataclasses.dataclass(eq=False, slots=True)
class Var:
    shape: tuple[int, ...]
    dtype: Any
    key_dtype: Any = None
    maker: "Op | None" = None
    value: np.ndarray | None = None  # set for a constant
    written: Site | None = None  # where a NaN or infinite constant was given its shape


@dataclasses.dataclass(eq=False, kw_only=True)
class Op:
    """One step of a program: a primitive of JAX's, a `move` of the replay's own, or control flow."""

    name: str
    ins: list[Var]
    outs: list[Var]
    site: Site
    axes: Axes
    primitive: Primitive | None = None
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    move: Callable[..., Any] | None = None  # rearranges one NumPy or JAX array
    spread: Callable[..., Any] | None = None  # for a move that merges copies, the move that makes them

    @property
    def blocks(self) -> list["Block"]:
        return []

    @functools.cached_property
    def size(self) -> int:
        return 1 + sum(block.size for block in self.blocks)

    @property
    def is_large(self) -> bool:
        return bool(self.blocks) and self.size > LARGE

    def walk(self) -> Iterator["Op"]:
        """This operation and all those nested in it."""
        yield self
        for block in self.blocks:
            yield from block.walk()


@dataclasses.dataclass(eq=False)
class Block:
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
        """The position of the last operation that reads each variable; outputs outlive them all."""
        uses = {var: position for position, op in enumerate(self.ops) for var in op.ins}
        return uses | dict.fromkeys(self.outs, len(self.ops))

    def leading_to(self, outs: list[Var]) -> "Block":
        """Only the operations that these variables depend on."""
        needed, ops = set(outs), []
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.outs):
                needed.update(op.ins)
                ops.append(op)
        return Block(self.ins, ops[::-1], outs)

    def excerpt(self, start: int, stop: int) -> "Block":
        """A run of operations as a block that takes what they need and returns what is used later."""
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
    proceed: Block | None = None  # a while loop's condition, on (consts, carry)

    @property
    def blocks(self) -> list[Block]:
        return [self.body] if self.proceed is None else [self.body, self.proceed]

    def split(self, ins: Any) -> tuple[list[Any], list[Any], list[Any]]:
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
