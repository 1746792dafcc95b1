"""Bisects for the operation, loop step and element that must be free for a fault to show."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxrl_sentinel.sentinel.gradient.differences import RATIO, Differences
from jaxrl_sentinel.sentinel.gradient.faults import Fault
from jaxrl_sentinel.sentinel.gradient.frozen import Suspects
from jaxrl_sentinel.sentinel.gradient.problem import Problem
from jaxrl_sentinel.sentinel.gradient.program import Rule, all_ops
from jaxrl_sentinel.sentinel.replay.context import report_progress
from jaxrl_sentinel.sentinel.replay.operations import Operation
from jaxrl_sentinel.sentinel.replay.program import Op
from jaxrl_sentinel.sentinel.replay.swaps import Choice, Record, first

# Freezing must change the slope by this share of the fault. A backward rule is frozen only roughly.
_SHARE = 0.02


class Origin(NamedTuple):
    op: Op
    operation: Operation


class _Culprit(NamedTuple):
    suspects: Suspects
    choice: Choice
    needed: range  # of the choice's suspects

    @property
    def op(self) -> Op:
        return self.choice.suspects[self.needed[0]]


def find(problem: Problem, fault: Fault, suspects: Suspects) -> Origin | None:
    report_progress("bisecting for the operation")
    culprit = _among(problem, fault, suspects, suspects.ops)
    if culprit is None:
        return None
    # A rule that differentiates its own primal, as a solver's does, only passes on a fault from inside.
    while isinstance(culprit.op, Rule) and _holds_other_lines(culprit.op):
        rule = culprit.op
        suspects, inside = culprit.suspects.opening(rule), set(all_ops(rule.primal))
        inner = _among(problem, fault, suspects, [op for op in suspects.ops if op in inside])
        if inner is None:
            break
        culprit = inner
    return Origin(culprit.op, _first_run(problem, fault, culprit))


def _among(problem: Problem, fault: Fault, suspects: Suspects, ops: list[Op]) -> _Culprit | None:
    if not ops:
        return None
    choice = Choice(ops)
    differences = Differences(problem, suspects, choice)
    free, frozen = (_sides(differences, fault, choice.keeping(0, n)) for n in (len(ops), 0))
    effect = _distance(free, frozen)
    if not effect > _SHARE * _size(fault):
        return None

    def shows_the_fault(setting: np.ndarray) -> bool:
        return _distance(_sides(differences, fault, setting), free) <= min(effect, _size(fault)) / 2

    return _Culprit(suspects, choice, choice.smallest_range(shows_the_fault))


def _first_run(problem: Problem, fault: Fault, culprit: _Culprit) -> Operation:
    report_progress("bisecting for the step")
    focus = culprit.choice.focused(culprit.needed, culprit.needed[0])
    differences = Differences(problem, culprit.suspects, focus)

    def record(position: int) -> Record:
        setting = focus.keeping(0, 0, position)
        return differences.run(fault.method, fault.direction, fault.slopes.steps[-1], setting)[1]["record"]

    def sides(stop: int) -> np.ndarray:
        return _sides(differences, fault, focus.keeping(0, stop))

    total = max(int(record(0).runs), 1) * focus.size
    frozen, free = sides(0), sides(total)
    least = (3e-3 if fault.method.stepwise else 1e-4) * min(_distance(free, frozen), _size(fault))
    position = first(lambda stop: _distance(sides(stop), frozen) > least, 0, total) - 1
    found = record(position)
    operation = focus.seen(found, position, found.usual)
    phase = "backward" if isinstance(focus.op, Rule) and fault.mode.name == "reverse" else operation.phase
    return dataclasses.replace(operation, phase=phase)


def _sides(differences: Differences, fault: Fault, setting: np.ndarray) -> np.ndarray:
    """The slopes to the left and right, without the curvature, which freezing takes from any operation."""
    slopes = differences.slopes(fault.method, fault.direction, fault.slopes.steps[-2:], setting)
    summed = slopes.weighted(fault.weights)
    sides = np.hstack([summed.left, summed.right])
    if fault.method.stepwise:  # their scale then varies, so they are given as shares
        derivative = fault.mode.along(fault.direction, fault.weights, slopes).value[:, None]
        largest = np.maximum(np.abs(sides).max(1, keepdims=True), np.abs(derivative))
        sides = (sides - derivative) / np.where(largest > 0, largest, 1)
    return (RATIO * sides[1] - sides[0]) / (RATIO - 1)


def _size(fault: Fault) -> float:
    """In the units of `_sides`."""
    if not fault.method.stepwise:
        return fault.size
    return fault.size / max(
        abs(fault.summed.left[-1, 0]), abs(fault.summed.right[-1, 0]), abs(fault.derivative)
    )


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max())


def _holds_other_lines(rule: Rule) -> bool:
    return any(op.site.expression() != rule.site.expression() for op in all_ops(rule.primal))
