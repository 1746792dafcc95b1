"""Gathers all that is known about an origin: its cause, the other origins, and whether the remedy works.

`Suspects` blames a non-finite value that did its harm as a condition, a mask or an index.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jaxrl_sentinel.sentinel.locate import trials
from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis, Element, Growth
from jaxrl_sentinel.sentinel.locate.growth import find_growth
from jaxrl_sentinel.sentinel.locate.members import mapped_axes
from jaxrl_sentinel.sentinel.locate.nonfinite import made_finite, nans
from jaxrl_sentinel.sentinel.locate.probes import find_probes
from jaxrl_sentinel.sentinel.locate.remedies import Advice, advise
from jaxrl_sentinel.sentinel.locate.search import decisions
from jaxrl_sentinel.sentinel.locate.search.backward import Search
from jaxrl_sentinel.sentinel.locate.search.events import Event
from jaxrl_sentinel.sentinel.locate.tracing import Traced
from jaxrl_sentinel.sentinel.replay.alarms import Alarm
from jaxrl_sentinel.sentinel.replay.context import report_progress
from jaxrl_sentinel.sentinel.replay.operations import Operation

_ROUNDS = 6


def located(
    traced: Traced, search: Search, origins: Sequence[Event], growth: Growth | None = None
) -> Diagnosis:
    """The diagnosis for these origins, which `search` found. The first is the one to blame."""
    origin, later = origins[0], list(search.events.follow(origins[0].tag))
    firsts = {event.kind: event for event in reversed(later) if event.kind in ("inf_to_nan", "collective")}
    chain = sorted(firsts.values(), key=lambda event: event.position.path)
    advice, first = _advised(traced, search, origin, growth)
    return Diagnosis(
        "located",
        origin=first,
        origins=(first, *(_advised(traced, search, other)[1] for other in origins[1:])),
        chain=tuple(event.operation() for event in chain),
        probes=find_probes(traced.top, origin, later),
        growth=growth,
        cause=advice.cause,
        remedy=advice.remedy,
        note=advice.note,
        guard_hides=advice.guard_hides,
    )


def with_remedy_tried(diagnosis: Diagnosis, traced: Traced, origins: Sequence[Event]) -> Diagnosis:
    """Mends the origins and searches again, since one fault can hide another, until none is left."""
    if diagnosis.cause in ("overflow", "float16_overflow", "float16_factor") or origins[0].kind == "constant":
        return diagnosis  # the huge operands would remain, and overflow elsewhere
    known, operations, gone = list(origins), diagnosis.origins, None
    for _ in range(_ROUNDS):
        program = trials.mended(traced.program, known)
        if not trials.is_affordable(traced.program, program):
            break
        report_progress("trying the remedy")
        trial = traced.changed(program)
        search, _ = trial.follow(trial.top.recording.outs)
        gone = None if search.origin is None and search.mismatch else search.origin is None
        lines = {event.line for event in known}
        new = [event for event in search.origins if event.line not in lines]
        if not new:
            break
        known += new
        operations += tuple(_advised(trial, search, event)[1] for event in new)
    tried = all(map(trials.is_the_remedy, known))
    return dataclasses.replace(diagnosis, origins=operations, cured=gone if tried else None)


def _advised(
    traced: Traced, search: Search, origin: Event, growth: Growth | None = None
) -> tuple[Advice, Operation]:
    advice = advise(traced, origin, list(search.events.follow(origin.tag)), growth)
    axes = mapped_axes(traced.program, search, origin)
    return advice, dataclasses.replace(origin.operation(), remedy=advice.remedy, axes=axes)


Suspect = Event | int
"""An origin, or the number of an argument."""


class Suspects:
    """The origins and arguments whose values rang these alarms. `until` and `large` are `follow`'s."""

    def __init__(
        self, traced: Traced, alarms: Sequence[Alarm], until: decisions.Path | None = None, large: bool = True
    ) -> None:
        self._traced, self._search = traced, traced.new_search()
        self._tags = decisions.follow(self._search, traced.top, alarms, until, large) if alarms else []
        self._reached = {i: np.asarray(tag > 0) for i, tag in enumerate(self._tags) if tag is not None}
        traced.enter_custom_rules([origin.op.site for origin in self._search.origins])
        with_nans = [i for i, where in self._reached.items() if (where & nans(traced.ins[i])).any()]
        # An infinite argument may be a deliberate bound, so it comes last.
        self.all: list[Suspect] = [*with_nans, *self._search.origins]
        self.all += [i for i in self._reached if i not in with_nans]

    def guilty(
        self, helps: Callable[[Traced], bool], suspects: Sequence[Suspect], only_guards: bool = False
    ) -> list[Suspect]:
        """The fewest that must be mended before `helps` accepts the replay, or none if even all fail.

        A guarded value may fail in the same way. So a result of 1 is tried too, unless `only_guards`.
        """
        ways = [True] if only_guards else [True, False]

        def suffice(some: Sequence[Suspect]) -> bool:
            report_progress("trying without a suspect value")
            return bool(some) and any(helps(self.mended(some, guards)) for guards in ways)

        needed = list(suspects)
        if not suffice(needed):
            return []
        for suspect in reversed(suspects):
            others = [other for other in needed if other is not suspect]
            if suffice(others):
                needed = others
        return needed

    def mended(self, suspects: Sequence[Suspect], guards: bool = True) -> Traced:
        traced, origins = self._traced, [suspect for suspect in suspects if isinstance(suspect, Event)]
        numbers = {suspect for suspect in suspects if isinstance(suspect, int)}
        ins = [made_finite(x) if i in numbers else x for i, x in enumerate(traced.ins)]
        return traced.changed(trials.mended(traced.program, origins, guards, bool(numbers)), ins)

    def decision(self, suspect: Suspect) -> Event:
        """Where the suspect's value rang an alarm."""
        tag = (
            suspect.tag
            if isinstance(suspect, Event)
            else np.asarray(self._tags[suspect])[self._where(suspect)][0]
        )
        return next(event for event in self._search.events.follow(int(tag)) if event.kind == "decision")

    def _where(self, argument: int) -> np.ndarray:
        reached = self._reached[argument]
        with_nans = reached & nans(self._traced.ins[argument])
        return with_nans if with_nans.any() else reached

    def blame(self, suspects: Sequence[Suspect], consequence: str) -> Diagnosis:
        """`consequence` ends the sentence that says how the first of them did its harm."""
        first, traced, decision = suspects[0], self._traced, self.decision(suspects[0])
        if isinstance(first, int):
            element = Element.of(list(traced.given)[first], traced.ins[first], self._where(first))
            diagnosis = Diagnosis("input", input=element)
        else:
            growth = find_growth(traced.top, first)
            origins = [first] if growth else [each for each in suspects if isinstance(each, Event)]
            diagnosis = located(traced, self._search, origins, growth)
        at = next((f" at {frame.position}" for frame in decision.op.site.frames()), "")
        note = f"The value went into `{decision.op.name}`{at}, {consequence} {diagnosis.note or ''}".strip()
        return dataclasses.replace(diagnosis, note=note)

    def blame_guilty(
        self, guilty: Sequence[Suspect], consequence: str, is_cured: Callable[[Traced], bool]
    ) -> Diagnosis:
        """Likewise, and says whether the remedy works, if it is what the trial applied."""
        diagnosis = self.blame(guilty, consequence)
        if not diagnosis.growth and all(
            isinstance(suspect, Event) and trials.is_the_remedy(suspect) for suspect in guilty
        ):
            return dataclasses.replace(diagnosis, cured=is_cured(self.mended(guilty)))
        return diagnosis
