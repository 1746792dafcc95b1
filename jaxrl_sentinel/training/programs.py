"""Gets programs ready to run in as little time as possible."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import Any

from jaxrl_sentinel.sentinel.replay.compiling import quick_options
from jaxrl_sentinel.sentinel.replay.threads import in_background

_POLL = 0.1
_uncollected: "weakref.WeakSet[Programs]" = weakref.WeakSet()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Imports and tracing make millions of objects that stay, and Python would scan them again and again."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            if not gc.get_freeze_count():  # this files them all as old, unscanned
                gc.freeze()
                gc.unfreeze()
            gc.enable()


class Programs:
    """Each is traced and compiled once, by name. `tracers` give what `jax.jit(f).trace` does.

    On a CPU, those that `run_once` are optimised less, so that they compile sooner.
    """

    def __init__(self, tracers: Mapping[str, Callable[[], Any]], run_once: tuple[str, ...]) -> None:
        # Only a full collection frees an earlier run's programs, and `collector_paused` puts those off.
        # Each holds hundreds of memory mappings, so a sweep would soon reach Linux's limit of 65,530.
        if len(_uncollected) > 1:
            gc.collect()
        _uncollected.add(self)
        self._tracers, self._run_once = tracers, run_once
        self._traced: dict[str, Any] = {}
        self._compiled: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        self.compile(name)
        return self._compiled[name]

    def traced(self, name: str) -> Any:
        if name not in self._traced:
            with collector_paused():
                self._traced[name] = self._tracers[name]()
        return self._traced[name]

    def compile(self, *names: str, meanwhile: Callable[[], Any] | None = None) -> None:
        """Side by side, since one compilation leaves cores idle. Name the longest first.

        It calls `meanwhile` now and then, which may raise to give up waiting.
        """
        if not (missing := [name for name in names if name not in self._compiled]):
            return
        with collector_paused():
            try:
                started = {name: self._start(name) for name in missing}
                while futures.wait(started.values(), _POLL).not_done:
                    if meanwhile is not None:
                        meanwhile()
            except KeyboardInterrupt as stop:
                stop.add_note("XLA cannot stop a compilation, so Python will wait for it before it exits.")
                raise
        self._compiled |= {name: future.result() for name, future in started.items()}

    def _start(self, name: str) -> futures.Future[Any]:
        options = (quick_options() or None) if name in self._run_once else None
        return in_background("the compiler", self.traced(name).lower().compile, options)[0]
