"""Finds the probes on either side of a fault."""

import itertools

import numpy as np

from jaxrl_sentinel.sentinel.locate.diagnosis import Probes, Reading
from jaxrl_sentinel.sentinel.locate.nonfinite import nonfinite
from jaxrl_sentinel.sentinel.locate.search.events import FORWARD, Event
from jaxrl_sentinel.sentinel.replay.arrays import magnitude
from jaxrl_sentinel.sentinel.replay.program import Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.runner import BlockRun, LoopRun


def holds_probe(op: Op) -> bool:
    return any(inner.name == "probe" for inner in op.walk()) if op.blocks else op.name == "probe"


def find_probes(top: BlockRun, origin: Event, later: list[Event]) -> Probes | None:
    """`later` is what happened to the value after `origin`. `top` must have kept each `holds_probe` op."""
    if not any(map(holds_probe, top.block.ops)):
        return None
    upstream = list(itertools.takewhile(lambda event: event.kind != "probe", later))
    after = None
    if len(upstream) < len(later):
        *_, (run, index) = top.follow(later[len(upstream)].position.path)
        after = _reading(run, index)
    # A non-finite derivative is often computed in the forward pass. Start from where it meets a cotangent.
    if not (origin.tag & FORWARD or origin.op.site.backward):
        origin = next((event for event in upstream if event.op.site.backward), origin)
    before = _upstream_of(top, origin.position.path)
    return Probes(before, after) if before or after else None


def _upstream_of(top: BlockRun, path: tuple[int, ...]) -> Reading | None:
    """The most recent probe among the ancestors of the operation at `path`."""
    runs = list(top.follow(path))
    run, index = runs.pop()
    ancestors = set(run.block.ops[index].ins)
    while True:
        reading = _latest(run, index, ancestors)
        if reading or not runs:
            return reading
        inner, (run, index) = run, runs.pop()
        op, number = run.block.ops[index], inner.position.path[-1]
        if isinstance(op, Loop) and number > 0 and holds_probe(op):
            carried = zip(op.split(op.body.ins)[1], op.body.outs, strict=False)
            ancestors |= {out for var, out in carried if var in ancestors}
            previous = run.enter(index, number - 1)
            reading = _latest(previous, len(op.body.ops), ancestors & set(op.body.outs))
            if reading:
                return reading
        passed = zip(reversed(inner.block.ins), reversed(op.ins), strict=False)
        ancestors = {actual for formal, actual in passed if formal in ancestors}


def _latest(run: BlockRun, stop: int, ancestors: set[Var]) -> Reading | None:
    """Searches a block backwards from `stop`, adding to `ancestors` on the way."""
    for index, op in reversed(list(enumerate(run.block.ops[:stop]))):
        if ancestors.isdisjoint(op.outs):
            continue
        if op.name == "probe":
            return _reading(run, index)
        if holds_probe(op):
            ins = run.operands(index)
            last = LoopRun(run.runner, op, ins).length - 1 if isinstance(op, Loop) else int(ins[0].flat[0])
            if last >= 0:
                inner = run.enter(index, last)
                outs = {var for var, out in zip(inner.block.outs, op.outs, strict=True) if out in ancestors}
                reading = _latest(inner, len(inner.block.ops), outs)
                if reading:
                    return reading
        ancestors.update(op.ins)
    return None


def _reading(run: BlockRun, index: int) -> Reading:
    """What passed the probe at `index`, together with the other leaves of the same tree."""
    ops, params = run.block.ops, run.block.ops[index].params

    def is_sibling(i: int) -> bool:
        return ops[i].name == "probe" and ops[i].params == params

    onwards, earlier = range(index, len(ops)), range(index - 1, -1, -1)
    leaves = [
        run.operands(i)[0] for side in (onwards, earlier) for i in itertools.takewhile(is_sibling, side)
    ]
    return Reading(
        name=params["name"],
        role=params["role"],
        steps=run.position.steps,
        magnitude=float(max(map(magnitude, leaves))),
        nonfinite=int(np.sum([nonfinite(leaf).sum() for leaf in leaves])),
    )
