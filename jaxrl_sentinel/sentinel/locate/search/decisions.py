"""Starts a search where a non-finite value became a condition, a mask, an index or an error.

Such a value can do harm without reaching an output. The search gives only suspects: whether one of them did
any harm is for a trial to show.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.locate.search.backward import Search
from jaxrl_sentinel.sentinel.locate.search.events import FORWARD, Event, Tags, merge_tags
from jaxrl_sentinel.sentinel.replay.alarms import Alarm, first_rings
from jaxrl_sentinel.sentinel.replay.arrays import ArrayFunction, SameArray
from jaxrl_sentinel.sentinel.replay.program import Block, Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.runner import BlockRun

Path = tuple[int, ...]


def is_nan(x: SameArray) -> SameArray:
    return x != x


def is_infinite(x: SameArray) -> SameArray:
    return abs(x) == np.inf


def is_decision(op: Op) -> bool:
    """Whether `op` makes a boolean or an integer out of floats, as a comparison or `argmax` does."""
    reads_floats = any(is_float(var.dtype) and var.value is None for var in op.ins)
    return reads_floats and not op.blocks and not all(is_float(var.dtype) for var in op.outs)


def holds_decision(op: Op) -> bool:
    return any(is_decision(inner) or inner.is_check for inner in op.walk())


def alarms_on(ops: Sequence[Op], *tests: ArrayFunction) -> list[Alarm]:
    floats = {op: dict.fromkeys(x for x in op.ins if is_float(x.dtype) and x.value is None) for op in ops}
    return [Alarm(op, var, test) for op in ops for var in floats[op] for test in tests]


def every_decision(program: Block) -> list[Op]:
    return [op for op in program.walk() if is_decision(op)]


def unguarded_decisions(program: Block) -> list[Op]:
    """All but the tests that only replace a NaN, as in `where(isnan(x), 0, x)`. That is done on purpose."""
    readers: dict[Var, list[Op]] = {}
    for op in program.walk():
        for var in op.ins:
            readers.setdefault(var, []).append(op)

    def only_replaces(op: Op) -> bool:
        x, users = op.ins[0], readers.get(op.outs[0], [])
        is_test = op.name == "is_finite" or (op.name in ("eq", "ne") and op.ins[1] is x)
        return is_test and bool(users) and all(user.name == "select_n" and x in user.ins for user in users)

    return [op for op in every_decision(program) if not only_replaces(op)]


def loop_conditions(program: Block) -> dict[Op, Var]:
    """The decisions that say whether a while loop goes on, each with the flag that the loop reads."""
    found: dict[Op, Var] = {}
    loops = [op for op in program.walk() if isinstance(op, Loop) and op.is_while]
    for flag in [var for loop in loops for var in (loop.ins[-1], loop.body.outs[-1])]:
        pending, seen = [flag], set()
        while pending:
            op = pending.pop().producer
            if op is not None and op not in seen:
                seen.add(op)
                found |= {op: flag} if is_decision(op) else {}
                pending += [var for var in op.ins if not is_float(var.dtype)]
    return found


def concerns_a_loop(program: Block, decision: Event) -> bool:
    """Whether the decision is made in a loop, or says when one ends."""
    return bool(decision.position.steps) or decision.op in loop_conditions(program)


def ended_its_loop(top: BlockRun, decision: Event, flag: Var) -> bool:
    """False if the loop went on after this comparison, as a line search does when it backs off from a NaN."""
    *_, (run, _) = top.follow(decision.position.path)
    return not run.runner.step_through(run.block.pruned_to([flag]), run.ins).outs[0].all()


def first_alarm(run: BlockRun, alarms: Sequence[Alarm]) -> tuple[Alarm, Path] | None:
    """The alarm that rings first, and where."""
    for index, op, own in _alarmed(run, alarms, None):
        rung = [] if op.blocks else [alarm for alarm in own if _rings(run, index, alarm).any()]
        if rung:
            return rung[0], run.position.inside(index).path
        for number, these in _inside(run, index, own, None, large=True) if op.blocks else ():
            found = first_alarm(run.enter(index, number), these)
            if found:
                return found
    return None


def follow(search: Search, run: BlockRun, alarms: Sequence[Alarm], until: Path | None, large: bool) -> Tags:
    """Follows back what first rang each alarm, no later than `until`, and returns the tags of the inputs.

    To hear the alarms in a loop, it must be compiled again. For a large one, that is done only if `large`.
    """
    seeds: dict[int, Tags] = {}

    def seed(index: int, tags: Tags) -> None:
        seeds[index] = list(map(merge_tags, seeds.get(index, [None] * len(tags)), tags))

    for index, op, own in _alarmed(run, alarms, until):
        position, rest = run.position.inside(index), until[1:] if until and until[0] == index else None
        for number, these in _inside(run, index, own, rest, large) if op.blocks else ():
            limit = rest[1:] if rest and rest[0] == number else None
            tags = follow(search, run.enter(index, number), these, limit, large)
            if any(tag is not None for tag in tags):
                seed(index, search.out_of(op, run.operands(index), number, tags, position))
        for alarm in () if op.blocks else own:
            where = _rings(run, index, alarm)
            if where.any():
                x, tag = run.operands(index)[op.ins.index(alarm.var)], search.events.start(0, where)
                tag = np.asarray(tag & ~FORWARD) if op.site.backward else tag
                tag = search.events.extend("decision", op, position, [], x, tag, where)
                seed(index, [tag if var is alarm.var else None for var in op.ins])
    untagged = [None] * len(run.block.outs)
    return search.block(run.block, run.ins, untagged, run.position, run.recording, seeds)


def _alarmed(
    run: BlockRun, alarms: Sequence[Alarm], until: Path | None
) -> Iterator[tuple[int, Op, list[Alarm]]]:
    """The operations of the block that hold any of the alarms, each with its index and those alarms."""
    by_op: dict[Op, list[Alarm]] = {}
    for alarm in alarms:
        by_op.setdefault(alarm.op, []).append(alarm)
    for index, op in enumerate(run.block.ops[: until[0] + 1] if until else run.block.ops):
        own = [alarm for inner in op.walk() for alarm in by_op.get(inner, ())]
        if own:
            yield index, op, own


def _rings(run: BlockRun, index: int, alarm: Alarm) -> np.ndarray:
    op, (operands, results) = alarm.op, run.recording.kept[index]
    return np.asarray(alarm.test([*operands, *results][[*op.ins, *op.outs].index(alarm.var)]))


def _inside(
    run: BlockRun, index: int, alarms: list[Alarm], until: Path | None, large: bool
) -> list[tuple[int, list[Alarm]]]:
    """The iterations or branches of the operation at `index` to enter, each with the alarms to listen for."""
    op = run.block.ops[index]
    if not isinstance(op, Loop):
        return [(int(number), alarms) for number in np.unique(run.operands(index)[0])]
    if op.is_large and not large:
        return [(until[0], alarms)] if until else []
    first = first_rings(run.runner, op, run.operands(index), alarms)
    numbers = sorted(number for number in set(first.values()) if not until or number <= until[0])
    return [(number, [alarm for alarm in first if first[alarm] == number]) for number in numbers]
