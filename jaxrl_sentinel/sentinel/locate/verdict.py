"""Runs the search, and turns what it found into a diagnosis."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from jax.typing import ArrayLike

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.leaves import holds_floats, is_array
from jaxrl_sentinel.sentinel.locate import trials
from jaxrl_sentinel.sentinel.locate.blame import Suspects, located, with_remedy_tried
from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis, Element
from jaxrl_sentinel.sentinel.locate.fusion import explain_fusion
from jaxrl_sentinel.sentinel.locate.growth import find_growth
from jaxrl_sentinel.sentinel.locate.nonfinite import any_nonfinite, nans, nonfinite, prefer_nonfinite
from jaxrl_sentinel.sentinel.locate.remedies import REMEDIES
from jaxrl_sentinel.sentinel.locate.search import decisions
from jaxrl_sentinel.sentinel.locate.search.backward import PRODUCTS
from jaxrl_sentinel.sentinel.locate.search.events import FORWARD, Event
from jaxrl_sentinel.sentinel.locate.tracing import Traced
from jaxrl_sentinel.sentinel.locate.trials import try_precision
from jaxrl_sentinel.sentinel.replay.alarms import Alarm
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, first_index
from jaxrl_sentinel.sentinel.replay.build import first_error, identity
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.devices import to_host
from jaxrl_sentinel.sentinel.replay.program import Op
from jaxrl_sentinel.sentinel.replay.source import Site
from jaxrl_sentinel.sentinel.replay.wraps import Wraps

_MOST_TRIED = 5000  # operations, in a program that is run again to look for a mask or an integer that wraps
_ROUNDING = "The infinity appears only in the compiled program, so a rounding error is behind it."
_BECAME = "and became an ordinary condition or index."


def diagnose(call: Call, outputs: dict[str, ArrayLike]) -> Diagnosis:
    """Explains the outputs that `call` gave."""
    on_host = ((path, to_host(leaf, prefer_nonfinite)) for path, leaf in outputs.items())
    failed = {path: x for path, x in on_host if any_nonfinite(x)}
    if not failed:
        return Diagnosis("clean", note=None if outputs else "The function returned no floating-point values.")
    problem = f"{next(iter(failed))} is not finite, but locate cannot trace the function to find out why."
    return Analysis(Traced(call, list(failed), problem), failed).diagnosis()


def diagnose_error(call: Call) -> Diagnosis | None:
    """Explains why a callback or a check in `call` raised. None if no non-finite value is behind that."""
    traced = _traced_whole(call, checks=True)
    if traced is None:
        return None

    def first_raise(replay: Traced) -> tuple[Alarm, decisions.Path] | None:
        checks = [Alarm(op, op.outs[-1], identity) for op in replay.program.walk() if op.is_check]
        return decisions.first_alarm(replay.top, checks) if checks else None

    def goes_through(trial: Traced) -> bool:
        return first_raise(trial) is None

    raised = first_raise(traced)
    if raised is None:
        return None
    (check, _, _), path = raised
    error, tests = first_error(check), (decisions.is_nan, decisions.is_infinite)
    before_checks = decisions.every_decision(traced.program.pruned_to([]))
    suspects = Suspects(traced, decisions.alarms_on(before_checks, *tests), path)
    guilty = suspects.guilty(goes_through, suspects.all)
    if guilty:
        diagnosis = suspects.blame_guilty(guilty, "and led to the error.", goes_through)
        return dataclasses.replace(diagnosis, error=error)
    given = Suspects(traced, decisions.alarms_on([check], *tests), path)
    if given.all:
        return dataclasses.replace(given.blame(given.all, "which raised the error."), error=error)
    origins = [suspect for suspect in suspects.all if isinstance(suspect, Event)]
    if not origins:
        return None
    doubt = "before the error. With it mended, the replay still raises, so look for another cause too."
    return dataclasses.replace(suspects.blame(origins, doubt), error=error)


def diagnose_loops(call: Call) -> Diagnosis | None:
    """For a call whose outputs look sound: explains a NaN that ended a while loop early, if there was one."""
    traced = _traced_whole(call, checks=False)
    if traced is None or all(
        eqn.primitive.name != "while" for eqn in jaxprs.equations(jaxprs.split(traced.closed)[0])
    ):
        return None

    def changes_the_result(trial: Traced) -> bool:
        pairs = list(zip(trial.top.recording.outs, traced.top.recording.outs, strict=True))
        if any(nans(new).any() for new, _ in pairs):  # the trial's loop gave up
            return False
        return not all(
            np.allclose(new.astype(complex), old.astype(complex), 1e-3, 1e-6) for new, old in pairs
        )

    conditions = decisions.loop_conditions(traced.program)
    suspects = Suspects(traced, decisions.alarms_on(list(conditions), decisions.is_nan))
    rang = [(suspect, suspects.decision(suspect)) for suspect in suspects.all]
    ending = [suspect for suspect, at in rang if decisions.ended_its_loop(traced.top, at, conditions[at.op])]
    guilty = suspects.guilty(changes_the_result, ending, only_guards=True)
    if guilty:
        return suspects.blame(
            guilty, "which says when a while loop ends. The outputs look sound, but are wrong."
        )
    return None


def _traced_whole(call: Call, checks: bool) -> Traced | None:
    """With every array of the result, since an integer may be what a check or a loop is needed for."""
    try:
        whole = dataclasses.replace(call, is_output=lambda leaf: is_array(leaf) or holds_floats(leaf))
        return Traced(whole, None, checks=checks)
    except TypeError:
        return None


def _written_at(site: Site) -> str:
    frames = site.frames()
    return f"written at {frames[0].position}" if frames else "which the function closes over"


class Analysis:
    """Searches a replay for the cause of its `outputs`, which are by path."""

    def __init__(self, traced: Traced, outputs: dict[str, np.ndarray]) -> None:
        self.traced, self.outputs = traced, outputs
        self.search, pulled = traced.follow(list(outputs.values()))
        self.arguments = dict(zip(traced.given, traced.ins, strict=True))
        self.reached = {path: tag for path, tag in zip(traced.given, pulled, strict=True) if tag is not None}

    def diagnosis(self) -> Diagnosis:
        diagnosis = self._choose()
        if diagnosis.verdict != "clean":
            traced = self.traced
            vars(diagnosis)["_experiment"] = functools.partial(
                try_precision, traced.program, traced.ins, self._faulty()
            )
        return diagnosis

    def _choose(self) -> Diagnosis:
        """The findings are tried in order of priority."""
        search = self.search
        diagnosis = self._blame_argument(nans)
        if diagnosis:
            return self._with_mask_explained(diagnosis)
        if search.origin is not None:
            return self._located(search.origins)
        if search.mismatch is not None:
            return dataclasses.replace(
                explain_fusion(self.traced.runner, search.mismatch), output=self._output()
            )
        diagnosis = self._behind_padding() or self._blame_argument(nonfinite)
        if diagnosis:
            return diagnosis
        if search.singularity is not None:
            return self._located([search.singularity])
        if not search.infinities:
            return Diagnosis("unreproduced", output=self._output(), note="The replay lost track of it.")
        site, tag = next(reversed(search.infinities.items()))
        note = f"The infinity is a constant, {_written_at(site)}, and so is taken to be deliberate."
        return Diagnosis("clean", output=self._output(tag), note=note)

    def _faulty(self) -> list[np.ndarray]:
        """The output elements that must become finite for the fault to be gone."""
        # Deliberate infinities stay as they are.
        outputs = self.outputs.values()
        test = nans if self.search.infinities and any(nans(x).any() for x in outputs) else nonfinite
        return list(map(test, outputs))

    def _repairs(self, trial: Traced) -> list[np.ndarray]:
        """For each faulty output element, whether it is finite in the trial."""
        return [
            ~nonfinite(out)[mask] for out, mask in zip(trial.top.recording.outs, self._faulty(), strict=True)
        ]

    def _helps(self, trial: Traced) -> bool:
        return any(map(np.any, self._repairs(trial)))

    def _blame_argument(self, test: Callable[[np.ndarray], np.ndarray]) -> Diagnosis | None:
        for path, tags in self.reached.items():
            x = self.arguments[path]
            where = (tags > 0) & test(x)
            if where.any():
                output = self._output(int(tags[first_index(where)]))
                given = to_host(self.traced.given[path], prefer_nonfinite)[first_index(where)]
                note = f"It is {given:.7g}, which is too large for {x.dtype}." if np.isfinite(given) else None
                return Diagnosis("input", input=Element.of(path, x, where), output=output, note=note)
        return None

    def _with_mask_explained(self, diagnosis: Diagnosis) -> Diagnosis:
        """Adds a line and a remedy, if the argument's NaNs do harm only where they are multiplied by zero."""
        assert diagnosis.input is not None
        path, program = diagnosis.input.path, self.traced.program
        tags = self.reached[path][nans(self.arguments[path])]
        links = (link for link in self.search.events.links if isinstance(link, Event))
        events = sorted(links, key=lambda event: event.position.path)
        spoils_value = bool((tags & FORWARD).any())
        masks = [event for event in events if event.kind == "mask"]
        meetings = masks if spoils_value else [*masks, *(x for x in events if x.kind == "derivative")]
        if not meetings or program.size > _MOST_TRIED:
            return diagnosis
        sites = {event.op.site.expression() for event in masks}

        def is_filled(op: Op) -> bool:
            if op.name in ("eq", "ge", "gt", "le", "lt"):  # the zero that `relu` gives a NaN is no mask
                return op.ins[0] is not op.ins[1]
            return op.name in PRODUCTS and (op.site.backward or op.site.expression() in sites)

        # A factor that meets only zeros can have any finite value.
        one, other = (self.traced.changed(trials.without_nans(program, is_filled, x)) for x in (1, 2))
        outs = zip(one.top.recording.outs, other.top.recording.outs, strict=True)
        if not all(map(np.all, self._repairs(one))) or not all(np.array_equal(a, b) for a, b in outs):
            return diagnosis
        cause = "multiplied_mask" if masks else "masked_input"
        origin = dataclasses.replace(meetings[0].operation(), remedy=REMEDIES[cause])
        return dataclasses.replace(
            diagnosis, origin=origin, origins=(origin,), cause=cause, remedy=origin.remedy
        )

    def _wrap_behind(self, origin: Event) -> Diagnosis | None:
        """The integer without whose wrapping `origin` would not have failed, if there is one."""
        program = self.traced.program
        is_slope_of_root = not origin.tag & FORWARD and [x.value for x in origin.operands] == [0.5, 0]
        if origin.kind == "compiled" or is_slope_of_root or program.size > _MOST_TRIED:
            return None

        def unmended(outs: Arrays) -> np.ndarray:
            return np.concatenate([nonfinite(x)[mask] for x, mask in zip(outs, self._faulty(), strict=True)])

        wraps = Wraps(program, self.traced.ins, before=origin.op)
        if not wraps:
            return None
        left = unmended(wraps.outputs(wrapping=False)).sum()
        wrap = wraps.first(lambda outs: unmended(outs).sum() > left)
        if wrap is None:
            return None
        blamed = dataclasses.replace(wrap.operation, remedy=wrap.remedy)
        return Diagnosis(
            "located",
            origin=blamed,
            origins=(blamed,),
            chain=(origin.operation(),),
            cause="integer_wrap",
            remedy=wrap.remedy,
            note=f"With 64-bit integers, {'part of ' if left else ''}the fault is gone.",
        )

    def _located(self, origins: list[Event]) -> Diagnosis:
        traced, origin = self.traced, origins[0]
        traced.enter_custom_rules([event.op.site for event in origins])
        wrapped = self._wrap_behind(origin)
        growth = None if wrapped else find_growth(traced.top, origin)
        if wrapped:
            diagnosis = wrapped
        elif growth is not None:  # which overflows on many lines at once
            diagnosis = located(traced, self.search, [origin], growth)
        else:
            earlier = self._behind(origins)
            diagnosis = earlier or with_remedy_tried(located(traced, self.search, origins), traced, origins)
        note, argument = diagnosis.note, None
        if origin.kind == "compiled":
            note = _ROUNDING
        elif origin.kind == "inf_to_nan" and not note:
            note, argument = self._source_of_infinity(origin)
        return dataclasses.replace(
            diagnosis, output=self._output(origin.tag), note=note, infinite_argument=argument
        )

    def _behind(self, origins: list[Event]) -> Diagnosis | None:
        """The earlier NaN without which the first of these would not have failed, if there is one."""
        origin, program = origins[0], self.traced.program
        is_padding = origin.kind == "constant"  # which is written first, and left in place by a later NaN
        alarms = decisions.alarms_on(decisions.unguarded_decisions(program), decisions.is_nan)
        suspects = Suspects(self.traced, alarms, None if is_padding else origin.position.path, is_padding)
        lines = {event.line for event in origins}
        others = [each for each in suspects.all if not isinstance(each, Event) or each.line not in lines]
        if not others or not trials.is_affordable(program, suspects.mended(others).program):
            return None
        guilty = suspects.guilty(self._helps, others)
        if not guilty:
            return None
        consequence = f"{_BECAME} That led to the later fault, which is gone without it."
        diagnosis = suspects.blame_guilty(
            guilty, consequence, lambda trial: all(map(np.all, self._repairs(trial)))
        )
        return dataclasses.replace(diagnosis, chain=(*diagnosis.chain, origin.operation()))

    def _behind_padding(self) -> Diagnosis | None:
        """The NaN without which the output would hold fewer of its deliberate infinities, if there is one."""
        alarms = decisions.alarms_on(decisions.every_decision(self.traced.program), decisions.is_nan)
        suspects = Suspects(self.traced, alarms)
        guilty = suspects.guilty(self._helps, suspects.all)
        if not guilty:
            return None
        if not decisions.concerns_a_loop(self.traced.program, suspects.decision(guilty[0])):
            chosen = suspects.blame(
                guilty, "which chose an infinite constant. That is taken to be deliberate."
            )
            made = (
                f" made at {chosen.origin.frames[0].position}"
                if chosen.origin and chosen.origin.frames
                else ""
            )
            return Diagnosis("clean", output=self._output(), note=f"There is a NaN{made}. {chosen.note}")
        consequence = f"{_BECAME} That left infinities in the output, as when a loop ends early."
        return dataclasses.replace(
            suspects.blame_guilty(guilty, consequence, self._helps), output=self._output()
        )

    def _source_of_infinity(self, inf_to_nan: Event) -> tuple[str | None, str | None]:
        """A note that says where it came from, and the argument if it came in with one."""

        def leads_here(tag: int) -> bool:
            return any(event.position == inf_to_nan.position for event in self.search.events.follow(tag))

        for path, tags in self.reached.items():
            if any(map(leads_here, np.unique(tags[tags > 0]).tolist())):
                return f"The infinity came in with {path}.", path
        for site, tag in self.search.infinities.items():
            if leads_here(tag):
                return f"The infinity is a constant, {_written_at(site)}.", None
        return (_ROUNDING if self.search.mismatch is not None else None), None

    def _output(self, tag: int | None = None) -> Element:
        """The output that `tag` leads to, or else the first that is not finite."""
        named = list(self.outputs.items())
        first = next(number for number, (_, x) in enumerate(named) if any_nonfinite(x))
        path, x = named[first if tag is None else self.search.events.output(tag)]
        return Element.of(path, x, nans(x) if nans(x).any() else nonfinite(x))
