"""Runs the search, and turns what it found into a diagnosis."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl_sentinel.sentinel.locate import text
from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis, Element
from jaxrl_sentinel.sentinel.locate.explain.fusion import smallest_piece
from jaxrl_sentinel.sentinel.locate.explain.growth import find_growth
from jaxrl_sentinel.sentinel.locate.explain.precision import try_precision
from jaxrl_sentinel.sentinel.locate.explain.probes import find_probes, holds_probe
from jaxrl_sentinel.sentinel.locate.explain.remedies import advise
from jaxrl_sentinel.sentinel.locate.nonfinite import (
    any_nonfinite,
    gave_nonfinite,
    nans,
    nonfinite,
    prefer_nonfinite,
)
from jaxrl_sentinel.sentinel.locate.search.backward import Search
from jaxrl_sentinel.sentinel.locate.search.events import Event
from jaxrl_sentinel.sentinel.locate.tracing import NonFiniteBuilder, trace
from jaxrl_sentinel.sentinel.replay import jaxprs
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, first_index
from jaxrl_sentinel.sentinel.replay.block_run import BlockRun, Position
from jaxrl_sentinel.sentinel.replay.build import host_inputs
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.devices import to_host
from jaxrl_sentinel.sentinel.replay.program import Op
from jaxrl_sentinel.sentinel.replay.progress import report_progress
from jaxrl_sentinel.sentinel.replay.runner import Runner
from jaxrl_sentinel.sentinel.replay.source import primitives_of_expression


def diagnose(call: Call, outputs: dict[str, Any]) -> Diagnosis:
    """Explains the outputs that `call` gave."""
    failed = {path: x for path, leaf in outputs.items() if any_nonfinite(x := _to_host(leaf))}
    if not failed:
        return Diagnosis("clean", note=None if outputs else "The function returned no floating-point values.")
    analysis = _Analysis(call, failed)
    diagnosis = analysis.diagnosis()
    if diagnosis.verdict != "clean":
        ins, faulty = list(analysis.arguments.values()), analysis.faulty()
        vars(diagnosis)["_experiment"] = functools.partial(try_precision, analysis.top.block, ins, faulty)
    return diagnosis


class _Analysis:
    """Traces, replays and searches one failed call."""

    def __init__(self, call: Call, failed: dict[str, np.ndarray]) -> None:
        report_progress("tracing the function")
        self.failed = failed
        self.closed, self.given = trace(call, list(failed))
        program = NonFiniteBuilder.build(self.closed)
        ins = host_inputs(program, self.given, prefer_nonfinite)
        self.arguments = dict(zip(self.given, ins, strict=True))

        report_progress(f"replaying {program.size:,} operations")
        self.runner = Runner()
        self.top = BlockRun.of(self.runner, program, ins, _is_needed)

        report_progress("following the bad values back")
        self.search = Search(self.runner)
        tags = [self.search.events.start(number, nonfinite(x)) for number, x in enumerate(failed.values())]
        pulled = self.search.block(program, ins, tags, Position(), self.top.recording)
        self.reached = {
            path: tag for path, tag in zip(self.arguments, pulled, strict=True) if tag is not None
        }

    def diagnosis(self) -> Diagnosis:
        """Chooses the verdict. The findings are tried in order of priority."""
        search = self.search
        if diagnosis := self._blame_argument(nans):
            return diagnosis
        if search.origin is not None:
            return self._located(search.origin)
        if search.mismatch is not None:
            piece = smallest_piece(self.runner, search.mismatch)
            return Diagnosis("unreproduced", output=self._output(0), piece=piece)
        if diagnosis := self._blame_argument(nonfinite):
            return diagnosis
        if search.singularity is not None:
            return self._located(search.singularity)
        if not search.infinities:
            return Diagnosis("unreproduced", output=self._output(0), note="The replay lost track of it.")
        site, tag = next(reversed(search.infinities.items()))
        where = text.written_at(site.frames())
        note = f"The infinity is a constant, {where}, and so is taken to be deliberate."
        return Diagnosis("clean", output=self._output(search.events.output(tag)), note=note)

    def faulty(self) -> list[np.ndarray]:
        """The output elements that must become finite for the fault to be gone."""
        # Deliberate infinities stay as they are.
        outputs = self.failed.values()
        test = nans if self.search.infinities and any(nans(x).any() for x in outputs) else nonfinite
        return list(map(test, outputs))

    def _blame_argument(self, test: Callable[[np.ndarray], np.ndarray]) -> Diagnosis | None:
        for path, tags in self.reached.items():
            x = self.arguments[path]
            if (where := (tags > 0) & test(x)).any():
                output = self._output(self.search.events.output(int(tags[first_index(where)])))
                given = _to_host(self.given[path])[first_index(where)]
                note = f"It is {given:.7g}, which is too large for {x.dtype}." if np.isfinite(given) else None
                return Diagnosis("input", input=_element(path, x, where), output=output, note=note)
        return None

    def _located(self, origin: Event) -> Diagnosis:
        later = list(self.search.events.follow(origin.tag))
        firsts = {
            event.kind: event for event in reversed(later) if event.kind in ("inf_to_nan", "collective")
        }
        chain = sorted(firsts.values(), key=lambda event: event.position.path)
        growth = find_growth(self.top, origin)
        site = origin.op.site
        staged = primitives_of_expression(site, jaxprs.split(self.closed)[0]) | site.jax_functions()
        cause, remedy = advise(origin, later, staged, growth)
        return Diagnosis(
            "located",
            origin=origin.operation(),
            output=self._output(self.search.events.output(origin.tag)),
            chain=tuple(event.operation() for event in chain),
            probes=find_probes(self.top, origin, later),
            growth=growth,
            cause=cause,
            remedy=remedy,
            note=self._source_of_infinity(origin) if origin.kind == "inf_to_nan" else None,
        )

    def _source_of_infinity(self, inf_to_nan: Event) -> str | None:
        def leads_here(tag: int) -> bool:
            return any(event.position == inf_to_nan.position for event in self.search.events.follow(tag))

        for path, tags in self.reached.items():
            if any(map(leads_here, np.unique(tags[tags > 0]).tolist())):
                return f"The infinity came in with {path}."
        for site, tag in self.search.infinities.items():
            if leads_here(tag):
                return f"The infinity is a constant, {text.written_at(site.frames())}."
        return None

    def _output(self, number: int) -> Element:
        path, x = list(self.failed.items())[number]
        return _element(path, x, nans(x) if nans(x).any() else nonfinite(x))


def _to_host(x: Any) -> np.ndarray:
    return to_host(x, prefer_nonfinite)


def _is_needed(op: Op, results: Arrays) -> bool:
    return gave_nonfinite(op, results) or holds_probe(op)


def _element(path: str, x: np.ndarray, where: np.ndarray) -> Element:
    return Element(path, first_index(where), x[first_index(where)].item(), int(where.sum()))
