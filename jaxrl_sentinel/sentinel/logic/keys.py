"""Finds draws that share a key.

The program is walked with a hash in place of each key and counter. Equal hashes mean equal values, so two
draws with one hash have one key, whether it is typed or raw. A loop is walked for its first two turns,
and its last.
"""

import collections
import functools
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.logic import program
from jaxrl_sentinel.sentinel.logic.program import KEY, is_hash, mixed
from jaxrl_sentinel.sentinel.logic.report import Finding, Origin
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, align
from jaxrl_sentinel.sentinel.replay.kernels import ELEMENTWISE
from jaxrl_sentinel.sentinel.replay.program import Block, Branch, Loop, Op, Var

Hashes = np.ndarray | None
"""Of each element of a value. A small integer stands for itself. None is for a value like no other."""
Condition = tuple[Var, int]
"""A predicate, and the value that it must have."""

_TURNS = 2
_LARGEST = 1 << 20  # elements
_SAME_PREDICATE = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "not")


class Visit(NamedTuple):
    """One operation on the way to a draw, and the turn or branch that the way takes through it."""

    block: Block
    op: Op
    number: int = 0


class Draw(NamedTuple):
    path: tuple[Visit, ...]
    call: int  # which call of a whole program it belongs to: an environment's reset is 0
    keys: np.ndarray  # a row of hashes for each device

    @property
    def op(self) -> Op:
        return self.path[-1].op


class Walk:
    """Collects the `draws` of the programs that it is given, in turn."""

    def __init__(self) -> None:
        self.draws: list[Draw] = []
        self._call, self._serial = -1, itertools.count()
        self._uses_keys = functools.cache(_uses_keys)

    def call(self, block: Block, ins: Sequence[Hashes]) -> list[Hashes]:
        self._call += 1
        return self._block(block, ins, ())

    def _unlike_any(self, shape: tuple[int, ...]) -> np.ndarray:
        return mixed(-1, next(self._serial), np.arange(math.prod(shape)).reshape(shape))

    def _block(self, block: Block, ins: Sequence[Hashes], path: tuple[Visit, ...]) -> list[Hashes]:
        values = dict(zip(block.ins, ins, strict=True))

        def read(var: Var) -> Hashes:
            if is_float(var.dtype) or math.prod(var.shape) > _LARGEST:
                return None
            if var.value is not None:
                return var.value.astype(np.int64)
            if values.get(var) is None:
                values[var] = self._unlike_any(var.shape)
            return values[var]

        for op in block.ops:
            here = (*path, Visit(block, op))
            if op.name == "draw":
                for keys in (read(var) for var in op.ins if var.dtype == KEY):
                    if keys is not None and keys.size and 0 not in op.outs[0].shape:
                        rows = keys.reshape(*keys.shape[: len(op.axes)], -1)
                        self.draws.append(Draw(here, self._call, rows))
            elif op.blocks:
                follow = self._loop if isinstance(op, Loop) else self._branch
                values.update(zip(op.outs, follow(op, list(map(read, op.ins)), here), strict=True))
            elif not any(is_float(var.dtype) for var in (*op.ins, *op.outs)):
                operands = [x for x in map(read, op.ins) if x is not None]
                if len(operands) == len(op.ins):
                    values.update(zip(op.outs, _results(op, operands), strict=False))
        return list(map(read, block.outs))

    def _loop(self, loop: Op, ins: list[Hashes], path: tuple[Visit, ...]) -> list[Hashes]:
        assert isinstance(loop, Loop)
        consts, first, xs = loop.split(ins)
        if not self._uses_keys(loop) or not (loop.is_while or loop.length):
            turns = []
        else:
            length = _TURNS + 2 if loop.is_while else loop.length
            turns = sorted({*range(min(_TURNS, length)), length - 1})
        carried = zip(first, loop.split(loop.body.ins)[1], loop.body.outs, strict=False)
        unchanged = [x if before is after else None for x, before, after in carried]
        carry = first if turns else unchanged
        for number, turn in enumerate(turns):
            slices = [None if x is None else x[-1 - turn if loop.reverse else turn, ...] for x in xs]
            inside = (*path[:-1], path[-1]._replace(number=turn))
            start = carry if turn == number else unchanged
            carry = self._block(loop.body, consts + start + slices, inside)[: loop.n_carry]
        return carry + [None] * (len(loop.outs) - loop.n_carry)

    def _branch(self, op: Op, ins: list[Hashes], path: tuple[Visit, ...]) -> list[Hashes]:
        results = [
            self._block(block, ins[1:], (*path[:-1], path[-1]._replace(number=number)))
            for number, block in enumerate(op.blocks)
        ]
        return [
            None if any(x is None for x in cases) else _selected(ins[0], *cases)
            for cases in zip(*results, strict=True)
        ]


def _uses_keys(loop: Op) -> bool:
    return any(op.name == "draw" for op in loop.walk())


def _results(op: Op, ins: Arrays) -> Arrays:
    """The hashes of as many of an operation's results as can be told."""
    if not op.outs or math.prod(op.outs[0].shape) > _LARGEST:
        return []
    shape, name = op.outs[0].shape, zlib.crc32(op.name.encode())
    if op.name == "axis_index" and op.params["axis_name"] in dict(op.axes):
        return [np.indices(shape)[list(dict(op.axes)).index(op.params["axis_name"])]]
    if op.name == "random_wrap":
        return [program.wrapped(ins[0])]
    if op.name == "random_unwrap":
        return [program.unwrapped(ins[0], shape[-1])]
    if op.name == "random_split":
        children = shape[ins[0].ndim :]
        return [mixed(name, align(ins[0], len(shape)), np.arange(math.prod(children)).reshape(children))]
    if op.name == "select_n" and is_hash(ins[0]).any():
        return [_selected(*ins)]
    known = [None if is_hash(x).any() else x for x in ins]
    move = program.rearrangement(op, known)
    if move:
        return move(*ins)
    if op.name in ELEMENTWISE or op.name in ("random_fold_in", "random_seed"):
        operands = [np.broadcast_to(align(x, len(shape)), shape) for x in ins]
        if op.name in program.ARITHMETIC and all(x is not None for x in known):
            return [program.ARITHMETIC[op.name](*operands).astype(op.outs[0].dtype).astype(np.int64)]
        return [mixed(name, _hash_of(sorted(op.params.items())), *operands)]
    if op.name in ("dynamic_slice", "gather"):  # the same index into the same keys
        whole = _hash_of([op.params, *(x.tobytes() for x in ins)])
        return [mixed(name, whole, np.arange(math.prod(shape)).reshape(shape))]
    return []  # as for `jax.random.clone`, by which a program says that it means to reuse a key


def _hash_of(parts: Sequence[object]) -> int:
    return hash(tuple(x if isinstance(x, bytes) else repr(x) for x in parts))


def _selected(which: Hashes, *cases: np.ndarray) -> np.ndarray:
    assert which is not None
    agree = np.all([case == cases[0] for case in cases], axis=0)
    return np.where(agree, cases[0], mixed(align(which, cases[0].ndim), *cases))


def reuses(draws: Sequence[Draw]) -> Iterator[Finding]:
    """A finding for each draw that has the key of an earlier one."""
    users = collections.defaultdict[int, list[int]](list)
    conditions = functools.cache(_conditions)
    reported = set[Op]()

    def needs(draw: Draw) -> frozenset[Condition]:
        """What must hold for the draw to matter."""
        taken = {_condition(op.ins[0], number) for _, op, number in draw.path if isinstance(op, Branch)}
        return frozenset(taken).union(*(conditions(visit.block).get(visit.op, ()) for visit in draw.path))

    def clash(first: Draw, second: Draw) -> bool:
        if first.op is second.op:
            return not any(map(_holds_once, needs(first)))
        # Under different conditions, the two may never both matter, as in the branches of a `cond`.
        return (needs(first) <= needs(second) or needs(second) <= needs(first)) and not _is_twin(
            first, second
        )

    for number, draw in enumerate(draws):
        if _is_recomputed(draw.op):
            continue
        devices = np.arange(draw.keys[..., 0].size).reshape(*draw.keys.shape[:-1], 1)
        keys = set(mixed(draw.keys, devices).ravel().tolist())
        if draw.op not in reported:
            earlier = sorted({other for key in keys for other in users[key]})
            first = next((draws[other] for other in earlier if clash(draws[other], draw)), None)
            if first is not None or len(keys) < draw.keys.size:
                reported.add(draw.op)
                yield _finding(first, draw)
        for key in keys:
            users[key].append(number)


def _is_recomputed(op: Op) -> bool:
    """The backward pass may make a draw again, and not store it."""
    scopes = (jaxprs.transformations(eqn) for eqn in op.site.outwards())
    return any(not names.isdisjoint(("transpose", "rematted_computation")) for names in scopes)


def _is_twin(first: Draw, second: Draw) -> bool:
    """Whether one line makes the same draw again because it must.

    So it is for `loss(x, key)` beside `grad(loss)(x, key)`, and for shuffling each leaf of a batch alike.
    """

    def picks_rows_of_a_leaf(op: Op) -> bool:
        callers = [code.co_name for eqn in op.site.outwards() for code, _ in jaxprs.call_stack(eqn)]
        return "tree_map" in callers and not {"choice", "permutation"}.isdisjoint(op.site.routines())

    def is_differentiated(op: Op) -> bool:
        return any("jvp" in jaxprs.transformations(eqn) for eqn in op.site.outwards())

    a, b = first.op, second.op
    if a.site.expression() != b.site.expression():
        return False
    return is_differentiated(a) != is_differentiated(b) or (
        picks_rows_of_a_leaf(a) and picks_rows_of_a_leaf(b)
    )


def _conditions(block: Block) -> dict[Op, frozenset[Condition]]:
    """For each operation, the choices by `where` that every path from it to an output depends on."""
    of_values = dict.fromkeys(block.outs, frozenset[Condition]())
    found = {}
    for op in reversed(block.ops):
        uses = [of_values[var] for var in op.outs if var in of_values]
        if not uses:
            continue
        found[op] = frozenset.intersection(*uses)
        for number, var in enumerate(op.ins):
            needed = found[op]
            if op.name == "select_n" and number:
                needed |= {_condition(op.ins[0], number - 1)}
            of_values[var] = of_values.get(var, needed) & needed
    return found


def _condition(predicate: Var, value: int) -> Condition:
    while predicate.producer is not None and predicate.producer.name in _SAME_PREDICATE:
        value = 1 - value if predicate.producer.name == "not" else value
        predicate = predicate.producer.ins[0]
    return predicate, value


def _holds_once(condition: Condition) -> bool:
    """`t == 100` may, so a key can be kept for that one step. `t % 100 == 0` holds again."""

    def has_remainder(var: Var, depth: int) -> bool:
        op = var.producer
        return op is not None and (
            op.name == "rem" or (depth > 0 and any(has_remainder(x, depth - 1) for x in op.ins))
        )

    predicate, value = condition
    op = predicate.producer
    return op is not None and (op.name, value) in (("eq", 1), ("ne", 0)) and not has_remainder(predicate, 3)


def _finding(first: Draw | None, second: Draw) -> Finding:
    origin = Origin.of(second.op)
    if first is None:
        message = "Several rows of this batch of draws have the same key, so they get the same numbers."
        remedy = "Map over `jax.random.split(key, n)`, and not over copies of one key."
    elif first.op is not second.op:
        message = (
            f"{_both(Origin.of(first.op), origin)} use the same key. One value is then a function of the "
            "other, so training never sees their other combinations."
        )
        remedy = (
            "Give each draw a key of its own: `key, first, second = jax.random.split(key, 3)`. If they are "
            "meant to agree, pass the key through `jax.random.clone`."
        )
    elif first.call != second.call:
        message = (
            "This draw has the same key in every step, so an episode repeats one value where it should have "
            "noise. A policy can learn that value, and fail on real noise."
        )
        remedy = (
            "Split the key in `step`, and store the new one in the state that you return: "
            "`key, mine = jax.random.split(state.key)`. If the value should last an episode, draw it in "
            "`reset`."
        )
    else:
        message = (
            "This draw has the same key in every turn of its loop, so it gives the same numbers each time."
        )
        remedy = "Split the key in the loop and carry the new one, or scan over `jax.random.split(key, n)`."
    return Finding("key_reused", message, origin, remedy)


def _both(first: Origin, second: Origin) -> str:
    """If one function made both draws, it is the calls of it that differ."""
    for depth, (a, b) in enumerate(zip(first.frames, second.frames, strict=False)):
        if a.position != b.position:
            return f"The {'calls' if depth else 'draws'} at {a.position} and {b.position}"
    return f"Two draws at {second.position}"
