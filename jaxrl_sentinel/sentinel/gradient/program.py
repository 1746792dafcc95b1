"""Builds a program that keeps what matters to a derivative: custom rules, `stop_gradient`, and conditions."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from jax.extend.core import JaxprEqn

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.replay.build import Builder, identity
from jaxrl_sentinel.sentinel.replay.dependence import Dependence, Marks, to_every_result, union
from jaxrl_sentinel.sentinel.replay.program import Block, Branch, Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.source import Site

STOP = "stop_gradient"
CONDITIONS = ("cond", "while")
"""The names of the operations that hand a condition to a branch or a loop."""
STAIRS = ("ceil", "floor", "round", "sign")


@dataclasses.dataclass(eq=False, kw_only=True)
class Rule(Op):
    """A function with a custom derivative, as one operation. `primal` computes its values."""

    primal: Block


class GradientBuilder(Builder):
    def equation(self, eqn: JaxprEqn, ins: list[Var], site: Site) -> list[Var]:
        if eqn.primitive.name == STOP:
            # JAX's own routines, such as `solve`, use it in ways that leave their true slope.
            return ins if _is_in_a_routine(site) else [self.marked(STOP, ins[0], site)]
        if not (
            jaxprs.has_own_derivative(eqn) and any(is_float(x.dtype) for x in jaxprs.shapes(eqn.outvars))
        ):
            return super().equation(eqn, ins, site)
        inner = type(self)(self.axes)
        primal = inner.finish(ins, Builder.equation(inner, eqn, ins, site))
        outs, name = [self.var(var) for var in eqn.outvars], jaxprs.function_name(eqn)
        return self.emit(Rule(name=name, ins=ins, outs=outs, site=site, axes=self.axes, primal=primal))

    def emit(self, op: Op) -> list[Var]:
        if isinstance(op, Branch):
            op.ins = [self.marked("cond", op.ins[0], op.site), *op.ins[1:]]
        elif isinstance(op, Loop) and op.is_while:
            op.ins = [*op.ins[:-1], self.marked("while", op.ins[-1], op.site)]
            inner = type(self)(self.axes)
            outs = [*op.body.outs[:-1], inner.marked("while", op.body.outs[-1], op.site)]
            op.body = Block(op.body.ins, op.body.ops + inner.ops, outs)
        return super().emit(op)


def opened(program: Block, chosen: Callable[[Rule], bool]) -> Block:
    """The program with the operations of each chosen rule's primal in place of that rule."""

    def change(op: Op) -> list[Op]:
        if not (isinstance(op, Rule) and chosen(op)):
            return [op]
        copies = [
            Op(name="copy", move=identity, ins=[x], outs=[out], site=op.site, axes=op.axes)
            for x, out in zip(op.primal.outs, op.outs, strict=True)
        ]
        return opened(op.primal, chosen).ops + copies

    return program.rewritten(change)


def all_ops(program: Block) -> Iterator[Op]:
    """Those inside rules too."""
    for op in program.walk():
        yield op
        if isinstance(op, Rule):
            yield from all_ops(op.primal)


def is_stop(op: Op) -> bool:
    """Whether it is a `stop_gradient` that JAX surely sees, as it may not in a rule's primal."""
    return op.name == STOP and not any(map(jaxprs.has_own_derivative, op.site.outwards()))


def unsure_stops(program: Block) -> set[Op]:
    """Each `stop_gradient` in or before a custom rule, which may well supply the derivative that it stops."""
    stops = [op for op in all_ops(program) if op.name == STOP]
    marks = {op: 1 << i for i, op in enumerate(stops)}
    fed = Dependence(
        program, [0] * len(program.ins), lambda op, ins: to_every_result(op, [*ins, marks.get(op, 0)])
    )
    rules = (op for op in program.walk() if isinstance(op, Rule) and not is_jaxs_own(op))
    before = union(fed[var] for rule in rules for var in rule.ins)
    return {op for op in stops if marks[op] & before or not is_stop(op)}


def _is_in_a_routine(site: Site) -> bool:
    folders = {part for file in site.jax_files() for part in file.parts}
    return bool(site.jax_functions() or folders & {"nn", "numpy", "scipy"})


def is_jaxs_own(rule: Rule) -> bool:
    """As `jax.nn.relu` is."""
    return _is_in_a_routine(rule.site) or jaxprs.is_defined_in_jax(rule.site.eqn)


def values(program: Block, marks: Sequence[Marks]) -> Dependence:
    """Which values change with the marked inputs."""
    return Dependence(program, marks, lambda op, ins: [0] if is_stop(op) else to_every_result(op, ins))


def slopes(program: Block, marks: Sequence[Marks]) -> Dependence:
    """Which values can have a derivative with respect to the marked inputs."""

    def transfer(op: Op, ins: list[Marks]) -> list[Marks]:
        is_flat = is_stop(op) or (op.primitive is not None and op.name in STAIRS)
        return [union(ins) if is_float(out.dtype) and not is_flat else 0 for out in op.outs]

    return Dependence(program, marks, transfer)


def only_decide(program: Block) -> set[Op]:
    """The operations that reach the outputs only through a condition or an index, as `isclose`'s do."""
    marks = {op: 1 << i for i, op in enumerate(program.walk()) if not op.blocks}

    def transfer(op: Op, ins: list[Marks]) -> list[Marks]:
        return [union(ins) | marks[op] if is_float(out.dtype) else 0 for out in op.outs]

    reach = union(Dependence(program, [0] * len(program.ins), transfer).outs)
    return {op for op, mark in marks.items() if not mark & reach and op.name not in CONDITIONS}
