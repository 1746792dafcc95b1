"""Checks and times the trainer on the GPUs, TPUs or CPUs that are present, and prints a table.

Only one process can hold a TPU, and JAX takes most of a GPU's memory. So this process never starts JAX, and
each part runs in a process of its own, which has ended before the next begins.
"""

import contextlib
import dataclasses
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Literal

import tyro

from checkup.rows import HEAD, Row
from speed.turns import Contestant, Entry, Reading, alone

Part = Literal["doctor", "faults", "learning", "sentinel", "speed"]
_FEWEST_TURNS, _MOST_TURNS = 3, 200


@dataclasses.dataclass(frozen=True)
class Session:
    """What a part runs with."""

    small: bool
    deadline: float
    log: IO[str]

    def process(self, function: str, **arguments: str) -> contextlib.AbstractContextManager[Contestant]:
        entry = Entry(function, arguments | {"small": self.small})
        return alone(entry, self.deadline - time.monotonic(), self.log)


def rows_of(module: str) -> Callable[[Session], Iterator[Row]]:
    def rows(session: Session) -> Iterator[Row]:
        with session.process("checkup.rows:send", part=module) as process:
            reading = process.read()
            while reading["row"]:
                yield Row(*reading["row"])
                reading = process.turn()

    return rows


def speed(session: Session) -> Iterator[Row]:
    ours = _timed("checkup.timing:our_ppo", session)
    detail = f"{ours['rate']:,.0f} steps a second on {ours['env']}"
    yield Row("speed: our PPO", "ok", detail, ours["devices"], ours["since_launch"])
    brax = _timed("checkup.timing:brax_ppo", session)
    if "skipped" in brax:
        yield Row("speed: Brax's PPO", "skipped", brax["skipped"])
        return
    detail = f"{brax['rate']:,.0f} steps a second, so ours is {ours['rate'] / brax['rate']:.2f} times as fast"
    yield Row("speed: Brax's PPO", "ok", detail, brax["devices"], brax["since_launch"])


def _timed(function: str, session: Session) -> Reading:
    """The last reading of a trainer, with the median of its rates."""
    with session.process(function) as trainer:
        if "skipped" in (first := trainer.read()):
            return first
        trainer.turn()  # Brax may compile again for its second call
        turns, end = [], time.monotonic() + (2 if session.small else 10)
        while len(turns) < _FEWEST_TURNS or (len(turns) < _MOST_TURNS and time.monotonic() < end):
            turns.append(trainer.turn())
    return turns[-1] | {"rate": statistics.median(turn["rate"] for turn in turns)}


PARTS: dict[Part, tuple[Callable[[Session], Iterator[Row]], float]] = {
    "doctor": (rows_of("doctor"), 0.1),
    "faults": (rows_of("faults"), 0.2),
    "learning": (rows_of("learning"), 0.15),
    "sentinel": (rows_of("timing"), 0.25),
    "speed": (speed, 0.3),
}
"""Each with the share of the time that it is expected to need."""


def run(names: tuple[Part, ...], small: bool, seconds: float, log: IO[str]) -> Iterator[Row]:
    """A part may overrun, but must leave the later ones half of their shares."""
    end = time.monotonic() + seconds
    for number, name in enumerate(names):
        began, kept = time.monotonic(), seconds * sum(PARTS[later][1] for later in names[number + 1 :]) / 2
        session = Session(small, end - kept, log)
        try:
            yield from PARTS[name][0](session)
        except (RuntimeError, BrokenPipeError):  # its process has ended
            yield Row(name, "FAILED", _why_it_ended(session), seconds=time.monotonic() - began)


def _why_it_ended(session: Session) -> str:
    if time.monotonic() >= session.deadline:
        return "It ran out of time. Raise --minutes, or run this part alone with --only."
    last = Path(session.log.name).read_text(errors="replace").strip().rpartition("\n")[2]
    return f"Its process died. The log ends: {last[:300]}"


def main(only: tuple[Part, ...] = (), small: bool = False, minutes: float = 9.5) -> None:
    """Prints each row as it is known. The exit status is 1 if any failed.

    Args:
        only: the parts to run. By default, all.
        small: use toy sizes and compile quickly, to see that the command works. The speeds then mean nothing.
        minutes: the time limit. A part that would overrun it is stopped.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a notebook may hold the GPU too
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if small:
        os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
    began, counts = time.monotonic(), Counter[str]()
    print(HEAD, flush=True)
    with tempfile.NamedTemporaryFile("w", prefix="accelerator-", suffix=".log", delete=False) as log:
        for row in run(only or tuple(PARTS), small, 60 * minutes, log):
            print(row, flush=True)
            counts[row.status] += 1
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(f"\n{totals}, in {time.monotonic() - began:.0f} s. What the parts printed is in {log.name}")
    sys.exit(1 if counts["FAILED"] else 0)


if __name__ == "__main__":
    tyro.cli(main)
