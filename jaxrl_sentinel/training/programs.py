"""Gets programs ready to run in as little time as possible."""

from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any

from jaxrl_sentinel.sentinel.replay.compiling import quick_options
from jaxrl_sentinel.sentinel.replay.threads import in_background

_POLL = 0.1


class Programs:
    """Each is traced and compiled once, by name. `tracers` give what `jax.jit(f).trace` does.

    On a CPU, those that `run_once` are optimised less, so that they compile sooner.
    """

    def __init__(self, tracers: Mapping[str, Callable[[], Any]], run_once: tuple[str, ...]) -> None:
        self._tracers, self._run_once = tracers, run_once
        self._traced: dict[str, Any] = {}
        self._compiled: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        self.compile(name)
        return self._compiled[name]

    def traced(self, name: str) -> Any:
        if name not in self._traced:
            self._traced[name] = self._tracers[name]()
        return self._traced[name]

    def compile(self, *names: str, meanwhile: Callable[[], Any] | None = None) -> None:
        """Side by side, since one compilation leaves cores idle. Name the longest first.

        It calls `meanwhile` now and then, which may raise to give up waiting.
        """
        if not (missing := [name for name in names if name not in self._compiled]):
            return
        try:
            started = {name: self._start(name) for name in missing}
            while futures.wait(started.values(), _POLL).not_done:
                if meanwhile is not None:
                    meanwhile()
        except KeyboardInterrupt as stop:
            stop.add_note("XLA cannot stop a compilation, so Python will wait for it before it exits.")
            raise
        self._compiled |= {name: future.result() for name, future in started.items()}

    def release(self) -> None:
        """Each program holds hundreds of memory mappings, and Linux allows a process 65,530.

        A sweep would reach that limit if it waited for the garbage collector to find its earlier jobs.
        """
        self._traced.clear()
        self._compiled.clear()

    def _start(self, name: str) -> futures.Future[Any]:
        options = (quick_options() or None) if name in self._run_once else None
        return in_background("the compiler", self.traced(name).lower().compile, options)[0]
