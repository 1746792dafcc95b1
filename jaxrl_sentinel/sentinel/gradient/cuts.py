"""Finds the operation with no slope through which an argument has to pass on its way to the output."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_sentinel.sentinel.gradient import program
from jaxrl_sentinel.sentinel.gradient.problem import Problem
from jaxrl_sentinel.sentinel.replay.dependence import Dependence, Marks, union
from jaxrl_sentinel.sentinel.replay.program import Block, Op, Var

COMPARISONS = ("eq", "ge", "gt", "is_finite", "le", "le_to", "lt", "lt_to", "ne")


class Cut(NamedTuple):
    argument: int  # its position among the program's inputs
    op: Op
    output: int  # the first that it reaches


def in_arguments(problem: Problem) -> Iterator[Cut]:
    """An argument that serves as a flag, a count or a label is no cut, as long as another has a slope."""
    whole = program.opened(problem.program, lambda _: True)
    flat = union(program.values(whole, problem.marks).outs) & ~union(
        program.slopes(whole, problem.marks).outs
    )
    for argument, x in enumerate(problem.ins):
        if flat >> argument & 1:
            cuts = behind(whole, [i == argument for i in range(len(problem.ins))], range(len(whole.outs)))
            is_label = bool(problem.varied) and np.array_equal(x, np.round(x.real))
            if cuts and not (is_label and all(_reads_a_label(op) for op, _ in cuts)):
                yield Cut(argument, *cuts[0])


def behind(
    whole: Block, sources: Sequence[Marks], outputs: Sequence[int], stops: bool = False
) -> list[tuple[Op, int]]:
    """Each operation that takes the sources' slope away and feeds one of these outputs, likeliest first.

    A comparison often only stands beside the real cut. With `stops`, `stop_gradient` counts as one.
    """
    sloped = program.slopes(whole, sources)
    ends = [
        op
        for op in whole.walk()
        if not op.blocks and any(sloped[x] for x in op.ins) and not all(sloped[x] for x in op.outs)
    ]
    marks = {op: 1 << i for i, op in enumerate(ends)}

    def transfer(op: Op, ins: list[Marks]) -> list[Marks]:
        if program.is_stop(op) and not stops:
            return [0]
        return [union(ins) | (0 if sloped[out] else marks.get(op, 0)) for out in op.outs]

    reached = Dependence(whole, [0] * len(whole.ins), transfer).outs
    fed = [(op, next((i for i in outputs if reached[i] & marks[op]), None)) for op in reversed(ends)]
    return sorted(((op, i) for op, i in fed if i is not None), key=lambda cut: cut[0].name in COMPARISONS)


def _reads_a_label(op: Op) -> bool:
    """A cast, or a comparison with one fixed number or with a range of them, as `one_hot` makes."""
    return op.name in ("convert_element_type", "eq", "ne") or (
        op.name in COMPARISONS and any(map(_is_one_number, op.ins))
    )


def _is_one_number(var: Var) -> bool:
    if var.value is not None:
        return not any(var.value.strides) or var.value.size == 1
    producer = var.producer
    is_copy = producer is not None and producer.name in ("broadcast_in_dim", "convert_element_type")
    return is_copy and producer is not None and _is_one_number(producer.ins[0])
