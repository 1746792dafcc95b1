"""Finds the operation with no slope through which an argument has to pass on its way to the output."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_sentinel.sentinel.gradient import program
from jaxrl_sentinel.sentinel.gradient.problem import Problem
from jaxrl_sentinel.sentinel.replay.dependence import Dependence, Marks, union
from jaxrl_sentinel.sentinel.replay.program import Block, Op, is_one_number

COMPARISONS = ("eq", "ge", "gt", "is_finite", "le", "le_to", "lt", "lt_to", "ne")


class Cut(NamedTuple):
    argument: int  # its position among the program's inputs
    op: Op
    output: int  # the first that it reaches
    is_label: bool  # it holds whole numbers, and serves as a flag, a count or a label


def in_arguments(problem: Problem) -> Iterator[Cut]:
    """If no argument has a slope, none of them counts as a label."""
    whole = program.opened(problem.program, lambda _: True)
    flat = union(program.values(whole, problem.marks).outs) & ~union(
        program.slopes(whole, problem.marks).outs
    )
    for argument, x in enumerate(problem.ins):
        if flat >> argument & 1:
            cuts = behind(whole, [i == argument for i in range(len(problem.ins))], range(len(whole.outs)))
            is_whole = bool(problem.varied) and np.array_equal(x, np.round(x.real))
            if cuts:
                yield Cut(argument, *cuts[0], is_whole and all(_reads_a_label(op, x) for op, _ in cuts))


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


def _reads_a_label(op: Op, x: np.ndarray) -> bool:
    """A cast, a comparison with one fixed number or with a range of them, or the `argmax` of one-hot rows."""
    if op.name == "argmax":
        return set(np.unique(x).tolist()) == {0, 1}
    if any(var.producer and var.producer.name in ("div", "mul") for var in op.ins):
        return False
    return op.name in ("convert_element_type", "eq", "ne") or (
        op.name in COMPARISONS and any(map(is_one_number, op.ins))
    )
