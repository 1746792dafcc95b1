"""Gets programs ready to run in as little time as possible."""

import functools
from collections.abc import Callable, Mapping

import jax

from jaxrl_sentinel.background import Background
from jaxrl_sentinel.sentinel.replay.compiling import quick_options


class Programs:
    """Each is traced and compiled once, by name. `tracers` give what `jax.jit(f).trace` does.

    On a CPU, those that `run_once` are optimised less, so that they compile sooner.
    """

    def __init__(
        self, tracers: Mapping[str, Callable[[], jax.stages.Traced]], run_once: tuple[str, ...]
    ) -> None:
        self._tracers, self._run_once = tracers, run_once
        self._traced: dict[str, jax.stages.Traced] = {}
        self._compiled: dict[str, jax.stages.Compiled] = {}

    def __getitem__(self, name: str) -> jax.stages.Compiled:
        self.compile(name)
        return self._compiled[name]

    def traced(self, name: str) -> jax.stages.Traced:
        if name not in self._traced:
            self._traced[name] = self._tracers[name]()
        return self._traced[name]

    def compile(self, *names: str, meanwhile: Callable[[], object] | None = None) -> None:
        """Side by side, since one compilation leaves cores idle. Name the longest first.

        It calls `meanwhile` now and then, which may raise to give up waiting.
        """
        if not (missing := [name for name in names if name not in self._compiled]):
            return
        try:
            started = {name: self._start(name) for name in missing}
            for work in started.values():
                for _ in work.waiting():
                    if meanwhile is not None:
                        meanwhile()
        except KeyboardInterrupt as stop:
            stop.add_note("XLA cannot stop a compilation, so Python will wait for it before it exits.")
            raise
        self._compiled |= {name: work.result() for name, work in started.items()}

    def release(self) -> None:
        """Each program holds hundreds of memory mappings, and Linux allows a process 65,530.

        A sweep would reach that limit if it waited for the garbage collector to find its earlier jobs.
        """
        self._traced.clear()
        self._compiled.clear()

    def _start(self, name: str) -> Background[jax.stages.Compiled]:
        options = (quick_options() or None) if name in self._run_once else None
        return Background("the compiler", functools.partial(self.traced(name).lower().compile, options))
