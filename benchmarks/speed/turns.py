"""Contestants each have a process, and take turns: while one is timed, the others are blocked on a pipe."""

import contextlib
import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

Reading = dict[str, Any]
Report = Callable[..., None]
"""What a contestant calls with its figures at the end of a turn. It returns when the next turn begins."""
NO_CACHE = {"JAX_ENABLE_COMPILATION_CACHE": "false"}


class Entry(NamedTuple):
    function: str
    """`module:name` in this package, or `package.module:name`. It gets a `Report` and the arguments."""
    arguments: Mapping[str, Any]
    environment: Mapping[str, str] = {}


class Contestant:
    def __init__(self, entry: Entry, scratch: str, log: IO[str] | None = None) -> None:
        self._name, self._launched = entry.function, time.perf_counter()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "speed.turns", entry.function, json.dumps(entry.arguments)],
            cwd=Path(__file__).parents[1],
            env={**os.environ, "TMPDIR": scratch, **entry.environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )

    def read(self) -> Reading:
        """The figures of the turn under way, with the seconds `since_launch` and the peak of memory."""
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self._name} ended with status {self._process.wait()}. Its output is above.")
        return json.loads(line) | {"since_launch": time.perf_counter() - self._launched}

    def turn(self) -> Reading:
        print(file=self._process.stdin, flush=True)
        return self.read()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.communicate()


@contextlib.contextmanager
def launched(*entries: Entry) -> Iterator[list[Contestant]]:
    """Each begins its first turn, which includes compiling, at once."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Contestant(entry, scratch))) for entry in entries]


@contextlib.contextmanager
def alone(entry: Entry, seconds: float, log: IO[str]) -> Iterator[Contestant]:
    """It is killed after `seconds`. When the block ends its process is gone, so the devices are free."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Contestant(entry, scratch, log)) as one:
        timer = threading.Timer(seconds, one.kill)
        timer.start()
        try:
            yield one
        finally:
            timer.cancel()


def interleave(entries: Sequence[Entry], seconds: float, most: int) -> list[list[Reading]]:
    """Rounds of turns for about `seconds`, but at least five. Every other round is in reverse order."""
    with launched(*entries) as contestants:
        for contestant in contestants:
            contestant.read()
        for contestant in contestants:  # Brax may compile again for its second call
            contestant.turn()
        readings, end = {contestant: [] for contestant in contestants}, time.perf_counter() + seconds
        while (done := len(readings[contestants[0]])) < 5 or (done < most and time.perf_counter() < end):
            for contestant in reversed(contestants) if done % 2 else contestants:
                readings[contestant].append(contestant.turn())
    return list(readings.values())


def resident_peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _peak_mb() -> float:
    """Of the accelerators or, with none, of the process."""
    devices = sys.modules["jax"].local_devices() if "jax" in sys.modules else []
    on_devices = sum((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in devices)
    return on_devices / 1e6 or resident_peak_mb()


def _compete(function: str, arguments: str) -> None:
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print stays out of the pipe

    def report(**figures: Any) -> None:
        print(json.dumps(figures | {"peak_mb": _peak_mb()}), file=pipe, flush=True)
        if not sys.stdin.readline():
            os._exit(0)

    module, name = function.split(":")
    found = importlib.import_module(module if "." in module else f"speed.{module}")
    getattr(found, name)(report, **json.loads(arguments))


if __name__ == "__main__":
    _compete(*sys.argv[1:])
