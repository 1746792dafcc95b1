"""Gathers all that is known about an origin: its cause, the other origins, and whether the remedy works."""

import dataclasses
from collections.abc import Sequence

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.sentinel.locate import trials
from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis, Growth
from jaxrl_sentinel.sentinel.locate.explain.probes import find_probes
from jaxrl_sentinel.sentinel.locate.explain.remedies import advise
from jaxrl_sentinel.sentinel.locate.search.backward import Search
from jaxrl_sentinel.sentinel.locate.search.events import Event
from jaxrl_sentinel.sentinel.locate.tracing import Traced
from jaxrl_sentinel.sentinel.replay.operations import Operation
from jaxrl_sentinel.sentinel.replay.progress import report_progress
from jaxrl_sentinel.sentinel.replay.source import primitives_of_expression

_ROUNDS = 6


def located(
    traced: Traced, search: Search, origins: Sequence[Event], growth: Growth | None = None
) -> Diagnosis:
    """The diagnosis for these origins, which `search` found. The first is the one to blame."""
    origin, later = origins[0], list(search.events.follow(origins[0].tag))
    firsts = {event.kind: event for event in reversed(later) if event.kind in ("inf_to_nan", "collective")}
    chain = sorted(firsts.values(), key=lambda event: event.position.path)
    cause, first = _advised(traced, search, origin, growth)
    return Diagnosis(
        "located",
        origin=first,
        origins=(first, *(_advised(traced, search, other)[1] for other in origins[1:])),
        chain=tuple(event.operation() for event in chain),
        probes=find_probes(traced.top, origin, later),
        growth=growth,
        cause=cause,
        remedy=first.remedy,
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
        operations += tuple(_advised(traced, search, event)[1] for event in new)
    tried = all(map(trials.is_the_remedy, known))
    return dataclasses.replace(diagnosis, origins=operations, cured=gone if tried else None)


def _advised(
    traced: Traced, search: Search, origin: Event, growth: Growth | None = None
) -> tuple[str | None, Operation]:
    site = origin.op.site
    staged = primitives_of_expression(site, jaxprs.split(traced.closed)[0]) | site.jax_functions()
    cause, remedy = advise(origin, list(search.events.follow(origin.tag)), staged, growth)
    return cause, dataclasses.replace(origin.operation(), remedy=remedy)
