"""Works out where a per-device value came from."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.replay.dependence import Dependence, Marks, to_every_result
from jaxrl_sentinel.sentinel.replay.program import Block, Op, Var

_AGREEING = ("all_gather", "all_gather_invariant", "pmax", "pmin", "psum", "psum_invariant")


class Source(NamedTuple):
    argument: int | None
    is_random: bool  # only keys differ
    is_axis_index: bool
    is_gradient: bool


def of(program: Block, value: Var | None, per_device: Sequence[bool], axes: frozenset[str]) -> Source:
    """Data is a likelier cause than a key that only adds noise to it."""
    index, gradient = 1 << len(per_device), 2 << len(per_device)

    def transfer(op: Op, ins: list[Marks]) -> list[Marks]:
        names = op.params.get("axis_name", op.params.get("axes")) if op.axes else None
        over = set(names if isinstance(names, tuple) else [names])
        if op.name in _AGREEING and axes <= over and not op.params.get("axis_index_groups"):
            return [0] * len(op.outs)
        if op.name == "axis_index" and axes & over:
            return [index]
        return to_every_result(op, [*ins, gradient * (op.site.backward and any(ins))])

    marks = Dependence(program, [differs << i for i, differs in enumerate(per_device)], transfer)
    found = 0 if value is None else marks[value]
    arguments = sorted(
        (i for i in range(len(per_device)) if found >> i & 1),
        key=lambda i: not is_float(program.ins[i].dtype),
    )
    is_random = bool(arguments) and all(may_be_a_key(program.ins[i]) for i in arguments)
    is_index = bool(found & index) and not arguments
    return Source(next(iter(arguments), None), is_random, is_index, bool(found & gradient))


def may_be_a_key(var: Var) -> bool:
    return var.key_dtype is not None or (var.dtype == "uint32" and var.shape[-1:] == (2,))
