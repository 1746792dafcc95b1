"""`check_gradient` runs the checks in turn. A wrong derivative comes first, then a cut, and then a kink."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.sentinel.gradient import advice, cuts, faults, origin
from jaxrl_sentinel.sentinel.gradient.derivatives import Forward, Mode, Reverse, Stepwise, Traced
from jaxrl_sentinel.sentinel.gradient.differences import Differences, Method
from jaxrl_sentinel.sentinel.gradient.faults import Fault, Search
from jaxrl_sentinel.sentinel.gradient.frozen import Suspects
from jaxrl_sentinel.sentinel.gradient.problem import Problem
from jaxrl_sentinel.sentinel.gradient.report import GradientReport, Growth, Jump
from jaxrl_sentinel.sentinel.locate import locate
from jaxrl_sentinel.sentinel.replay import operations
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import replaying, tool_name
from jaxrl_sentinel.sentinel.replay.program import Loop, Op
from jaxrl_sentinel.sentinel.report import Place


def check_gradient(fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> GradientReport:
    """Checks that the derivative which JAX gives is the slope of `fn`, and names the line where it is not.

    The slope is measured by differences in float64, in a few random directions, so the cost does not grow
    with the number of parameters. Reverse mode is checked, and forward mode where it exists. What
    `stop_gradient` stops counts as a constant.

    Args:
        fn: The function itself, and not its gradient. It may return any pytree, and `jax.jit` must be able
            to trace it.
        *args: Positional arguments for `fn`. Every float array among them is varied; to hold one fixed,
            close over it. Python floats are varied only if there is no float array.
        **kwargs: Keyword arguments for `fn`, which are varied likewise.

    Returns:
        A report to print, or to read with `to_dict()`. Its `verdict` is `"agrees"`; `"wrong"` if the function
        is smooth and JAX gives another slope; `"kink"` if the slopes to the left and right differ; or `"cut"`
        if an argument reaches the output only through operations with no slope. `origin` names the operation.

    Raises:
        TypeError: `fn` cannot be traced or differentiated, is given no floats, or returns none.
        ValueError: No element of the output is finite.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> def guarded_sine(x):
        ...     return jnp.where(x == 0, 0.0, jnp.sin(x))
        >>> report = js.check_gradient(guarded_sine, jnp.zeros(()))
        >>> report.verdict, report.derivative, round(report.right, 3)
        ('wrong', 0.0, 1.0)
        >>> report.origin.frames[0].code
        'return jnp.where(x == 0, 0.0, jnp.sin(x))'
    """
    with replaying("check_gradient"):
        return Check(Problem(Call.of(fn, args, kwargs))).report()


class Check:
    def __init__(self, problem: Problem, modes: Sequence[type[Traced]] = (Reverse, Forward)) -> None:
        self._problem, self._kinds = problem, modes
        self._checked: list[Mode] = []
        self._differences = Differences(problem)
        self._growth: Growth | None = None

    def report(self) -> GradientReport:
        found = (self._wrong() if self._problem.varied else None) or self._cut() or self._kink()
        found = found or self._agrees()
        modes = found.modes or tuple(mode.name for mode in self._checked)
        return dataclasses.replace(found, modes=modes, growth=self._growth)

    @functools.cached_property
    def _search(self) -> Search:
        search = Search(self._differences, Method())
        if not search.probes[0].counts.any():
            raise ValueError(f"{tool_name()} needs a finite output. To find what broke it, use js.locate.")
        return search

    def _modes(self) -> Iterator[Traced]:
        """Those that exist. The next is traced only if it is needed."""
        errors = []
        for kind in self._kinds:
            try:
                mode = kind(self._problem)
            except Exception as error:
                errors.append(error)
            else:
                self._checked.append(mode)
                yield mode
        if len(errors) == len(self._kinds):
            reason = str(errors[0]).strip().partition("\n")[0]
            raise TypeError(f"JAX cannot differentiate the function: {reason}") from errors[0]

    def _wrong(self) -> GradientReport | None:
        for mode in self._modes():
            fault = self._search.wrong(mode)
            if fault and self._problem.unsure_stops:
                fault = self._with_other_stops(fault)
            found = (fault and self._explained(fault, self._differences)) or self._nonfinite(mode)
            if found:
                return found
        if self._stepwise is None:
            return None
        differences, search = self._stepwise
        fault = search.wrong(self._checked[-1])
        return self._explained(fault, differences) if fault else None

    def _with_other_stops(self, fault: Fault) -> Fault | None:
        """Of the two readings of the unsure `stop_gradient`s, the one nearer to JAX's derivative holds."""
        other = Search(self._differences, Method(unsure_stops=not fault.method.unsure_stops))
        smaller = other.wrong(fault.mode)
        if smaller is not None and smaller.size >= fault.size:
            return fault
        self._search = other
        return smaller

    @functools.cached_property
    def _stepwise(self) -> tuple[Differences, Search] | None:
        """If a loop makes the differences useless, those that keep its growth in check."""
        has_loop = any(isinstance(op, Loop) for op in self._problem.program.walk())
        if not (has_loop and any(probe.is_unclear.any() for probe in self._search.probes)):
            return None
        differences, method = (
            Differences(self._problem, self._suspects(self._checked[0])),
            self._search.method._replace(stepwise=True),
        )
        search = Search(differences, method)
        notes = differences.run(method, search.probes[0].direction, differences.steps(method)[-1], None)[1]
        if notes["log_growth"] <= 0:
            return None
        self._growth = Growth(float(np.exp(notes["log_growth"] / notes["steps"])), int(notes["steps"]))
        self._checked.append(Stepwise())
        return differences, search

    def _nonfinite(self, mode: Traced) -> GradientReport | None:
        """If the derivative is not finite, `locate` knows where it broke."""
        probe = self._search.probes[0]
        weights = probe.counts.astype(float)
        derivative = mode.along(probe.direction, weights, probe.slopes).value
        if np.isfinite(derivative) or self._stepwise:
            return None
        diagnosis = locate(mode.narrow, *mode.narrow_arguments(mode.seeds(probe.direction, weights)))
        return GradientReport(
            "kink" if probe.is_kinked.any() else "wrong",
            diagnosis.origin,
            remedy=diagnosis.remedy,
            note=f"JAX's derivative is {derivative}, in {mode.name} mode, though the function is finite.",
        )

    @functools.cached_property
    def _cuts(self) -> list[cuts.Cut]:
        return list(cuts.in_arguments(self._problem))

    def _cut(self) -> GradientReport | None:
        problem = self._problem
        for cut in (cut for cut in self._cuts if not cut.is_label):
            if cut.argument not in problem.varied or self._has_no_derivative(cut.argument):
                places = Place(list(problem.given)[cut.argument]), Place(problem.outputs.paths[cut.output])
                return cut_report(cut.op, *places)
        return None

    def _has_no_derivative(self, argument: int) -> bool:
        """A custom rule may give a slope to a function that is computed without one, from bits or a table."""
        probe = self._search.probes[0]
        leaf = list(self._problem.inputs.leaves())[self._problem.varied.index(argument)]
        direction = np.zeros_like(probe.direction)
        direction[leaf] = probe.direction[leaf]
        return bool(self._checked[0].along(direction, probe.weights, probe.slopes).value == 0)

    def _kink(self) -> GradientReport | None:
        if not self._problem.varied:
            return None
        differences, search = self._stepwise or (self._differences, self._search)
        fault = next(search.kinks(self._checked[-1 if self._stepwise else 0]), None)
        return self._explained(fault, differences) if fault else None

    def _agrees(self) -> GradientReport:
        if not self._problem.varied:
            return GradientReport("agrees", note="No argument changes the output, so both are zero.")
        probes = (self._stepwise[1] if self._stepwise else self._search).probes
        unclear = np.all([probe.is_unclear for probe in probes], axis=0)
        pairs = zip(self._problem.outputs.paths, self._problem.outputs.leaves(), strict=True)
        unchecked = tuple(path for path, leaf in pairs if unclear[leaf].sum() * 2 > unclear[leaf].size)
        labels = [list(self._problem.given)[cut.argument] for cut in self._cuts if cut.is_label]
        note = _LABELS.format(", ".join(labels)) if labels else None
        remedy = advice.CHAOS if self._growth else None
        return GradientReport("agrees", unchecked=unchecked, remedy=remedy, note=note)

    def _suspects(self, mode: Mode, thorough: bool = False) -> Suspects:
        return Suspects(self._problem.program, self._problem.varied_marks, mode.name == "reverse", thorough)

    def _explained(self, fault: Fault, differences: Differences) -> GradientReport | None:
        problem, fault = self._problem, faults.narrowed(fault, differences)
        found = origin.find(problem, fault, differences.suspects or self._suspects(fault.mode))
        if found is None and fault.needs_a_cause:
            return None
        found = found or origin.find(problem, fault, self._suspects(fault.mode, thorough=True))
        inputs, outputs = np.flatnonzero(fault.direction), np.flatnonzero(fault.weights)
        # As the derivative of one element with respect to another, if it could be narrowed that far.
        move = fault.direction[inputs[0]] if len(inputs) == 1 else 1
        unit = move * (fault.weights[outputs[0]] if len(outputs) == 1 else 1)
        left, right = (fault.summed.left[-1, 0], fault.summed.right[-1, 0])[:: 1 if move > 0 else -1]
        remedy, jump = advice.for_kink if fault.kind == "kink" else advice.for_wrong, None
        if fault.kind == "kink" and fault.summed.jump[0]:
            # What the smallest step changes is the jump alone, to the digits that are shown.
            step = fault.slopes.steps[-1] * abs(move / unit)
            sides = (-left * np.sign(unit) * step, right * np.sign(unit) * step)
            largest = max(map(abs, sides))
            remedy, jump = (
                advice.for_jump,
                Jump(*(float(x) if abs(x) > 1e-3 * largest else 0.0 for x in sides)),
            )
        return GradientReport(
            fault.kind,
            found and found.operation,
            Place(*problem.inputs.place(inputs)),
            Place(*problem.outputs.place(outputs)),
            derivative=float(fault.derivative / unit),
            left=float(left / unit),
            right=float(right / unit),
            modes=tuple(mode.name for mode in self._checked[: self._checked.index(fault.mode) + 1]),
            jump=jump,
            remedy=remedy(found.op) if found else advice.UNEXPLAINED,
            note=_RESCALED if fault.method.stepwise else _SEVERAL if len(inputs) + len(outputs) > 2 else None,
        )


_LABELS = "These arguments have no slope, and hold whole numbers, so they were taken for flags or labels: {}."
_RESCALED = "With the growth divided out, only the ratio of these numbers has a meaning."
_SEVERAL = "The fault shows only in several elements together, so the numbers are for a random mix of them."


def cut_report(op: Op, argument: Place, output: Place) -> GradientReport:
    return GradientReport("cut", operations.unseen(op), argument, output, remedy=advice.for_cut(op))
