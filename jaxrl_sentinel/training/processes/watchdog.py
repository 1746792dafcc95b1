"""Work that might never end runs on a thread of its own, so that the main thread can give up on it."""

import math
import sys
import threading
import time
import traceback
from collections.abc import Callable

from jaxrl_sentinel.background import Background, Result, doing
from jaxrl_sentinel.errors import TrainingStalled

STARTING = "starting the environments"
PATIENCE = 120.0
"""Seconds that starting processes, importing a simulator and saving get, however short the timeout."""
_TIMES_THE_LONGEST = 30


def wait(
    work: Background,
    waiter: str,
    timeout: float | None,
    meanwhile: Callable[[], object] | None = None,
    arrived: Callable[[float], bool] | None = None,
) -> None:
    """As `work.waiting(arrived)`, but it raises `TrainingStalled` if the work stands still for `timeout`."""
    for still in work.waiting(arrived):
        if meanwhile is not None:
            meanwhile()
        if timeout is not None and still > max(timeout, PATIENCE if work.activity == STARTING else 0):
            frame = work.frame()
            place = "".join(traceback.format_stack(frame, limit=1)).rstrip() if frame else ""
            raise stalled(
                f"Training has stalled. No progress for {still:.0f} s: {waiter} is waiting for "
                f"{work.name}, which is {work.activity}.\n{place}"
            )


def watched(
    action: Callable[[], Result],
    timeout: float | None,
    name: str,
    activity: str,
    meanwhile: Callable[[], object] | None = None,
) -> Result:
    """`action()`, unless it takes longer than `timeout`. Its own errors are raised as they are."""
    if timeout is None:
        return action()

    def act() -> Result:
        doing(activity)
        return action()

    work = Background(name, act, daemon=True)
    try:
        wait(work, "the trainer", timeout, meanwhile)
    except TrainingStalled as stall:
        stall.abrupt = True
        raise
    return work.result()


class Watchdog:
    """Gives up on the devices after `timeout` seconds without progress. With None, it waits for ever."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self.suspects: str | None = None
        """What to add to the message of a stall."""
        self.while_waiting: Callable[[], object] = lambda: None
        """Called now and then. It may raise, to give up on the work."""
        self.has_timed_an_update = False
        self._expected: tuple[float, float, float] | None = None
        self._longest = 0.0

    def expect(self, patience: float, update: float, uneven: float) -> None:
        """In place of a timeout, the most seconds that an update and uneven work should take."""
        self._expected = patience, update, uneven

    def watch(
        self,
        action: Callable[[], Result],
        activity: str,
        meanwhile: Callable[[], object] | None = None,
        uneven: bool = False,
    ) -> Result:
        """For whatever waits on the devices. Work is `uneven` if each process takes its own time over it."""

        def poll() -> None:
            self.while_waiting()
            if meanwhile is not None:
                meanwhile()

        began = time.perf_counter()
        try:
            return watched(action, self._timeout(uneven), "the learner", activity, poll)
        except TrainingStalled as stall:
            if self.suspects:
                stall.add_note(f"{self.suspects}\nIf the environment is only slow, raise --stall-timeout.")
            raise
        finally:
            self._longest = max(self._longest, 0 if uneven else time.perf_counter() - began)

    def _timeout(self, uneven: bool) -> float | None:
        if self._expected is None:
            return self.timeout
        patience, update, other = self._expected
        measured = _TIMES_THE_LONGEST * self._longest if self.has_timed_an_update else math.inf
        return patience + (other if uneven else min(update, measured))

    def with_others(self, action: Callable[[], Result], activity: str) -> Result:
        """For work that can stall only by waiting for another process."""
        return action()


def stalled(message: str) -> TrainingStalled:
    stall, frames = TrainingStalled(message), sys._current_frames()
    stall.stacks = "\n".join(
        f"Thread {thread.name!r}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threading.enumerate()
        if thread.ident in frames
    )
    return stall
