"""`locate`: runs the search, and turns what it found into a diagnosis."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl_sentinel.sentinel.locate import text
from jaxrl_sentinel.sentinel.locate.arrays import any_bad, bad, first, nans
from jaxrl_sentinel.sentinel.locate.build import build
from jaxrl_sentinel.sentinel.locate.call import Call, undisturbed
from jaxrl_sentinel.sentinel.locate.descent import Level
from jaxrl_sentinel.sentinel.locate.devices import to_host
from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis, Element
from jaxrl_sentinel.sentinel.locate.growth import find_growth
from jaxrl_sentinel.sentinel.locate.precision import try_precision
from jaxrl_sentinel.sentinel.locate.probes import find_probes, holds_probe
from jaxrl_sentinel.sentinel.locate.progress import announce
from jaxrl_sentinel.sentinel.locate.remedies import advise
from jaxrl_sentinel.sentinel.locate.replay import Replay
from jaxrl_sentinel.sentinel.locate.search import Search
from jaxrl_sentinel.sentinel.locate.shrink import smallest_piece
from jaxrl_sentinel.sentinel.locate.source import staged_with
from jaxrl_sentinel.sentinel.locate.trail import Event, Place
from jaxrl_sentinel.sentinel.replay import jaxprs


def locate(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Diagnosis:
    """Find out why `fn(*args, **kwargs)` is not finite.

    The origin is the earliest operation that made a NaN or an infinity which reaches an output; one that is
    masked on the way is never blamed. `fn` may be any function that `jax.jit` could trace, under any
    transformations. It is run once and traced once, on copies of the arguments, and then replayed in parts.

    The verdict is "located", "input" when an argument is to blame, "clean" when nothing is, or "unreproduced"
    when the compiled function fails and the replay does not.
    """
    with undisturbed():
        call = Call.of(fn, args, kwargs)
        announce("running the function")
        return diagnose(call, call.run())


def diagnose(call: Call, outputs: dict[str, Any]) -> Diagnosis:
    """Explains the outputs that `call` gave."""
    failed = {path: x for path, leaf in outputs.items() if any_bad(x := to_host(leaf))}
    if not failed:
        return Diagnosis("clean", note=None if outputs else "The function returned no floating-point values.")
    inquiry = _Inquiry(call, failed)
    diagnosis = inquiry.conclusion()
    if diagnosis.verdict != "clean":
        ins, faulty = list(inquiry.arguments.values()), inquiry.faulty()
        vars(diagnosis)["_experiment"] = functools.partial(try_precision, inquiry.top.block, ins, faulty)
    return diagnosis


class _Inquiry:
    def __init__(self, call: Call, failed: dict[str, np.ndarray]) -> None:
        announce("tracing the function")
        self.failed = failed
        self.closed, self.given = call.trace(list(failed))
        program = build(*jaxprs.prune(self.closed))
        traced = zip(self.given.items(), program.ins, strict=True)
        self.arguments = {path: np.asarray(to_host(leaf), var.dtype) for (path, leaf), var in traced}

        announce(f"replaying {program.size:,} operations")
        ins, self.replay = list(self.arguments.values()), Replay()
        self.top = Level(program, ins, self.replay.open(program, ins, holds_probe), Place())

        announce("following the bad values back")
        self.search = Search(self.replay)
        tags = [self.search.trail.start(number, bad(x)) for number, x in enumerate(failed.values())]
        pulled = self.search.block(program, ins, tags, Place(), self.top.opened)
        self.reached = {
            path: tag for path, tag in zip(self.arguments, pulled, strict=True) if tag is not None
        }

    def conclusion(self) -> Diagnosis:
        """The verdict that the weightiest finding supports."""
        search = self.search
        if diagnosis := self._blame_argument(nans):
            return diagnosis
        if search.origin is not None:
            return self._located(search.origin)
        if search.mismatch is not None:
            piece = smallest_piece(self.replay, search.mismatch)
            return Diagnosis("unreproduced", output=self._output(0), piece=piece)
        if diagnosis := self._blame_argument(bad):
            return diagnosis
        if search.singularity is not None:
            return self._located(search.singularity)
        if not search.infinities:
            return Diagnosis("unreproduced", output=self._output(0), note="The replay lost track of it.")
        site, tag = next(reversed(search.infinities.items()))
        note = (
            f"The infinity is a constant, {text.written_at(site.frames())}, and so is taken to be deliberate."
        )
        return Diagnosis("clean", output=self._output(search.trail.output(tag)), note=note)

    def faulty(self) -> list[np.ndarray]:
        """The output elements that a cure must make finite. Deliberate infinities stay as they are."""
        outputs = self.failed.values()
        test = nans if self.search.infinities and any(nans(x).any() for x in outputs) else bad
        return list(map(test, outputs))

    def _blame_argument(self, test: Callable[[np.ndarray], np.ndarray]) -> Diagnosis | None:
        for path, tags in self.reached.items():
            x = self.arguments[path]
            if (where := (tags > 0) & test(x)).any():
                output = self._output(self.search.trail.output(int(tags[first(where)])))
                given = to_host(self.given[path])[first(where)]
                note = f"It is {given:.7g}, which is too large for {x.dtype}." if np.isfinite(given) else None
                return Diagnosis("input", input=_element(path, x, where), output=output, note=note)
        return None

    def _located(self, origin: Event) -> Diagnosis:
        trail = list(self.search.trail.follow(origin.tag))
        firsts = {
            event.kind: event for event in reversed(trail) if event.kind in ("conversion", "collective")
        }
        growth = find_growth(self.replay, self.top, origin)
        staged = staged_with(origin.op.site, jaxprs.split(self.closed)[0]) | origin.op.site.jax_functions()
        cause, remedy = advise(origin, trail, staged, growth)
        return Diagnosis(
            "located",
            origin=origin.operation(),
            output=self._output(self.search.trail.output(origin.tag)),
            chain=tuple(event.operation() for event in sorted(firsts.values(), key=lambda e: e.place.moment)),
            probes=find_probes(self.replay, self.top, origin, trail),
            growth=growth,
            cause=cause,
            remedy=remedy,
            note=self._source_of_infinity(origin) if origin.kind == "conversion" else None,
        )

    def _source_of_infinity(self, conversion: Event) -> str | None:
        def leads_here(tag: int) -> bool:
            return any(event.place == conversion.place for event in self.search.trail.follow(tag))

        for path, tags in self.reached.items():
            if any(map(leads_here, np.unique(tags[tags > 0]).tolist())):
                return f"The infinity came in with {path}."
        for site, tag in self.search.infinities.items():
            if leads_here(tag):
                return f"The infinity is a constant, {text.written_at(site.frames())}."
        return None

    def _output(self, number: int) -> Element:
        path, x = list(self.failed.items())[number]
        return _element(path, x, nans(x) if nans(x).any() else bad(x))


def _element(path: str, x: np.ndarray, where: np.ndarray) -> Element:
    return Element(path, first(where), x[first(where)].item(), int(where.sum()))
