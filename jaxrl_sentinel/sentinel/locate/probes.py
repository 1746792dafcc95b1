"""Finds the probes on either side of a fault."""

import itertools

import numpy as np

from jaxrl_sentinel.sentinel.locate.arrays import bad, magnitude
from jaxrl_sentinel.sentinel.locate.descent import Level, descend
from jaxrl_sentinel.sentinel.locate.diagnosis import Probes, Reading
from jaxrl_sentinel.sentinel.locate.program import Loop, Op, Var
from jaxrl_sentinel.sentinel.locate.replay import Replay, Tape
from jaxrl_sentinel.sentinel.locate.trail import FORWARD, Event


def holds_probe(op: Op) -> bool:
    return any(inner.name == "probe" for inner in op.walk()) if op.blocks else op.name == "probe"


def find_probes(replay: Replay, top: Level, origin: Event, trail: list[Event]) -> Probes | None:
    """`trail` is what happened to the bad value after `origin`. `top` was opened keeping `holds_probe`."""
    if not any(map(holds_probe, top.block.ops)):
        return None
    upstream = list(itertools.takewhile(lambda event: event.kind != "probe", trail))
    after = None
    if len(upstream) < len(trail):
        *_, (level, position) = descend(replay, top, trail[len(upstream)].place.moment, holds_probe)
        after = _reading(level, position)
    # A bad derivative factor is often computed on the way forward. It does harm where it meets a cotangent.
    if not (origin.tag & FORWARD or origin.op.site.backward):
        origin = next((event for event in upstream if event.op.site.backward), origin)
    before = _upstream_of(replay, top, origin.place.moment)
    return Probes(before, after) if before or after else None


def _upstream_of(replay: Replay, top: Level, moment: tuple[int, ...]) -> Reading | None:
    """The most recent probe among the ancestors of the operation at `moment`."""
    levels = list(descend(replay, top, moment, holds_probe))
    level, position = levels.pop()
    ancestors = set(level.block.ops[position].ins)
    while not (reading := _latest(replay, level, position, ancestors)) and levels:
        inner, (level, position) = level, levels.pop()
        op, number = level.block.ops[position], inner.place.moment[-1]
        if isinstance(op, Loop) and number > 0 and holds_probe(op):
            carried = zip(op.split(op.body.ins)[1], op.body.outs, strict=False)
            ancestors |= {out for var, out in carried if var in ancestors}
            previous = level.enter(replay, position, number - 1, holds_probe)
            if reading := _latest(replay, previous, len(op.body.ops), ancestors & set(op.body.outs)):
                break
        passed = zip(reversed(inner.block.ins), reversed(op.ins), strict=False)
        ancestors = {actual for formal, actual in passed if formal in ancestors}
    return reading


def _latest(replay: Replay, level: Level, stop: int, ancestors: set[Var]) -> Reading | None:
    """Searches a block backwards from `stop`, adding to `ancestors` on the way."""
    for position, op in reversed(list(enumerate(level.block.ops[:stop]))):
        if ancestors.isdisjoint(op.outs):
            continue
        if op.name == "probe":
            return _reading(level, position)
        if holds_probe(op):
            ins = level.operands(position)
            last = Tape(replay, op, ins).length - 1 if isinstance(op, Loop) else int(ins[0].flat[0])
            if last >= 0:
                inner = level.enter(replay, position, last, holds_probe)
                outs = {var for var, out in zip(inner.block.outs, op.outs, strict=True) if out in ancestors}
                if reading := _latest(replay, inner, len(inner.block.ops), outs):
                    return reading
        ancestors.update(op.ins)
    return None


def _reading(level: Level, position: int) -> Reading:
    """What passed the probe at `position`, together with the other leaves of the same tree."""
    ops, params = level.block.ops, level.block.ops[position].params

    def is_sibling(i: int) -> bool:
        return ops[i].name == "probe" and ops[i].params == params

    later, earlier = range(position, len(ops)), range(position - 1, -1, -1)
    leaves = [
        level.operands(i)[0] for side in (later, earlier) for i in itertools.takewhile(is_sibling, side)
    ]
    return Reading(
        name=params["name"],
        role=params["role"],
        steps=level.place.steps,
        magnitude=float(max(map(magnitude, leaves))),
        nonfinite=int(np.sum([bad(leaf).sum() for leaf in leaves])),
    )
