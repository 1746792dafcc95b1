"""Gets programs ready to run in as little time as possible."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxrl_sentinel.sentinel.replay.precision import quick_options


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

    def compile(self, *names: str) -> None:
        """Side by side, since one compilation leaves cores idle. Name the longest first."""
        if not (missing := [name for name in names if name not in self._compiled]):
            return
        with ThreadPoolExecutor(thread_name_prefix="the compiler") as pool, collector_paused():
            started = {
                name: pool.submit(self.traced(name).lower().compile, self._options(name)) for name in missing
            }
        self._compiled |= {name: future.result() for name, future in started.items()}

    def _options(self, name: str) -> dict[str, Any] | None:
        return (quick_options() or None) if name in self._run_once else None
