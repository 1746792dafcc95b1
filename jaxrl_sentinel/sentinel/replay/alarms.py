"""Finds the first iteration of a compiled loop in which a value passes a test."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.sentinel.replay.arrays import ArrayFunction, Arrays
from jaxrl_sentinel.sentinel.replay.program import Block, Branch, Loop, Op, Var
from jaxrl_sentinel.sentinel.replay.runner import LoopRun, Runner


class Alarm(NamedTuple):
    """It rings when an element of `var`, which is an operand or a result of `op`, passes `test`."""

    op: Op
    var: Var
    test: ArrayFunction


def first_rings(runner: Runner, loop: Loop, ins: Arrays, alarms: Sequence[Alarm]) -> dict[Alarm, int]:
    """For each of these alarms that rings within the loop, the first iteration in which it does."""
    wired = _wired(loop, alarms)
    assert isinstance(wired, Loop)
    silent = np.asarray(wired.ins[loop.n_consts].value)
    run = LoopRun(runner, wired, [*ins[: loop.n_consts], silent, *ins[loop.n_consts :]])
    found: dict[Alarm, int] = {}
    for start, stop, stacks in run.chunks(run.init, 0, np.inf if loop.is_while else loop.length):
        rung = np.asarray(stacks[0].reshape(stop - start, -1, len(alarms)).any(1))
        for number in np.flatnonzero(rung[-1]).tolist():
            found.setdefault(alarms[number], start + int(rung[:, number].argmax()))
    return found


def _wired(op: Op, alarms: Sequence[Alarm]) -> Op:
    """The loop or cond with one more result, which comes first and says which alarms have rung."""
    shape = (*(size for _, size in op.axes), len(alarms))
    before, result = Var(shape, np.dtype(bool)), Var(shape, np.dtype(bool))
    silent = Var(shape, np.dtype(bool), value=np.zeros(shape, bool))
    if isinstance(op, Branch):
        branches = [_wired_block(op, block, block.ins, silent, alarms) for block in op.branches]
        return dataclasses.replace(op, branches=branches, outs=[result, *op.outs])
    assert isinstance(op, Loop)
    formal = [*op.body.ins[: op.n_consts], before, *op.body.ins[op.n_consts :]]
    return dataclasses.replace(
        op,
        body=_wired_block(op, op.body, formal, before, alarms),
        ins=[*op.ins[: op.n_consts], silent, *op.ins[op.n_consts :]],
        outs=[result, *op.outs],
        n_carry=op.n_carry + 1,
    )


def _wired_block(owner: Op, block: Block, ins: list[Var], before: Var, alarms: Sequence[Alarm]) -> Block:
    watched, here = {alarm.op for alarm in alarms}, set(block.ops)
    ops = [_wired(op, alarms) if op.blocks and not watched.isdisjoint(op.walk()) else op for op in block.ops]
    own = [alarm for alarm in alarms if alarm.op in here]
    inner = [op.outs[0] for op in ops if op not in here]

    def rung(so_far: jax.Array, *values: jax.Array) -> list[jax.Array]:
        rings = {alarm: alarm.test(x).any() for alarm, x in zip(own, values, strict=False)}
        so_far |= jnp.stack([rings.get(alarm, jnp.array(False)) for alarm in alarms])
        for flags in values[len(own) :]:
            so_far |= flags.reshape(-1, len(alarms)).any(0)
        return [so_far]

    after = Var(before.shape, before.dtype)
    read = [before, *(alarm.var for alarm in own), *inner]
    ops.append(Op(name="alarms", function=rung, ins=read, outs=[after], site=owner.site, axes=owner.axes))
    return Block(ins, ops, [after, *block.outs])
