"""Work that might never end runs on a thread of its own, so that the main thread can give up on it."""

import collections
import math
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxrl_sentinel.errors import TrainingStalled

STARTING = "starting the environments"
PATIENCE = 120.0
"""Seconds that starting processes, importing a simulator and saving get, however short the timeout."""
_POLL, _TIMES_THE_LONGEST = 0.1, 30
_FAILED = object()


class Worker:
    """Runs `produce(worker)`, which says what it is `doing`, and hands over what it yields.

    The thread is a daemon, so one that is stuck does not keep the process alive.
    """

    def __init__(self, name: str, produce: Callable[["Worker"], Iterable[Any]]) -> None:
        self._activity, self._since = "starting", time.perf_counter()
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(produce,), name=name, daemon=True)
        self._thread.start()

    def doing(self, activity: str) -> None:
        """Each call counts as progress."""
        now = time.perf_counter()
        self._seconds[self._activity] += now - self._since
        self._activity, self._since = activity, now

    def spent(self) -> dict[str, float]:
        """Seconds by activity, since the last call. For the worker's own thread."""
        self.doing(self._activity)
        seconds, self._seconds = self._seconds, collections.defaultdict(float)
        return seconds

    def take(self, timeout: float | None, waiter: str, meanwhile: Callable[[], Any] | None = None) -> Any:
        """The next result. Raises `TrainingStalled` if the worker raised, or stands still for `timeout`."""
        began, name, polls = time.perf_counter(), self._thread.name, 0
        while self._error is None:
            try:
                if (result := self._results.get(timeout=_POLL)) is not _FAILED:
                    return result
            except queue.Empty:
                if meanwhile is not None:
                    meanwhile()
                # Counting the polls leaves out any time for which the whole process was suspended.
                polls, began = (1, self._since) if self._since > began else (polls + 1, began)
                still, activity = polls * _POLL, self._activity
                if timeout is not None and still > max(timeout, PATIENCE * (activity == STARTING)):
                    raise stalled(
                        f"Training has stalled. No progress for {still:.0f} s: {waiter} is waiting for "
                        f"{name}, which is {activity}.\n{self._whereabouts()}"
                    ) from None
        trace = "".join(traceback.format_exception(self._error)).rstrip()
        raise stalled(f"{name.capitalize()} failed while {self._activity}.\n{trace}") from self._error

    def fail(self, error: BaseException) -> None:
        """Hands an error over at once. For the worker's own thread, which may then go on to clean up."""
        self._error = error
        self._results.put(_FAILED)

    def join(self, timeout: float) -> bool:
        """Whether the thread has ended."""
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self, produce: Callable[["Worker"], Iterable[Any]]) -> None:
        try:
            with jax.debug_nans(False), jax.debug_infs(False):  # each thread has its own
                for result in produce(self):
                    self._results.put(result)
        except BaseException as error:
            self.fail(error)

    def _whereabouts(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0)
        return "".join(traceback.format_stack(frame, limit=1)).rstrip() if frame else ""


def watched(
    action: Callable[[], Any],
    timeout: float | None,
    name: str,
    activity: str,
    meanwhile: Callable[[], Any] | None = None,
) -> Any:
    """`action()`, unless it takes longer than `timeout`. Its own errors are raised as they are."""
    if timeout is None:
        return action()
    x64, debug_nans = (jax.config.values[flag] for flag in ("jax_enable_x64", "jax_debug_nans"))

    def produce(worker: Worker) -> Iterable[Any]:
        worker.doing(activity)
        with jax.enable_x64(x64), jax.debug_nans(debug_nans):
            result = action()
        yield result

    try:
        return Worker(name, produce).take(timeout, "the trainer", meanwhile)
    except TrainingStalled as stall:
        if stall.__cause__ is not None:
            raise stall.__cause__ from None
        stall.abrupt = True
        raise


class Watchdog:
    """Gives up on the devices after `timeout` seconds without progress. With None, it waits for ever."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self.suspects: str | None = None
        """What to add to the message of a stall."""
        self.while_waiting: Callable[[], Any] = lambda: None
        """Called now and then. It may raise, to give up on the work."""
        self.has_timed_an_update = False
        self._expected: tuple[float, float, float] | None = None
        self._longest = 0.0

    def expect(self, patience: float, update: float, uneven: float) -> None:
        """In place of a timeout, the most seconds that an update and uneven work should take."""
        self._expected = patience, update, uneven

    def watch(
        self,
        action: Callable[[], Any],
        activity: str,
        meanwhile: Callable[[], Any] | None = None,
        uneven: bool = False,
    ) -> Any:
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

    def with_others(self, action: Callable[[], Any], activity: str) -> Any:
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
