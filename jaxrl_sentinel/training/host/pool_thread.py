"""A thread that owns a pool of environments, and is closed with it whatever state they are in."""

import abc
import collections
import multiprocessing
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Generic

import jax

from jaxrl_sentinel import background
from jaxrl_sentinel.background import Background, Result
from jaxrl_sentinel.envs.host.children import is_pool_process
from jaxrl_sentinel.envs.host.pool import Pool
from jaxrl_sentinel.training.processes import watchdog
from jaxrl_sentinel.training.processes.watchdog import STARTING

STEPPING, INFERRING = "stepping the environments", "running the policy"
_TIME_TO_CLOSE, _TIME_TO_CLOSE_AFTER_A_STALL = 30.0, 2.0


class PoolThread(abc.ABC, Generic[Result]):
    """The thread is a daemon, so one that is stuck does not keep the process alive."""

    def __init__(self, name: str, open_pool: Callable[[], Pool]) -> None:
        self._open_pool, self._time_to_close = open_pool, _TIME_TO_CLOSE
        self._pool: Pool | None = None
        self._others = set(multiprocessing.active_children())
        self._results: collections.deque[Result] = collections.deque()
        self._given = threading.Semaphore(0)
        self._error: BaseException | None = None
        self._activity, self._since = STARTING, time.perf_counter()
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._work = Background(name, self._produce, daemon=True)

    @abc.abstractmethod
    def play(self, pool: Pool) -> Iterator[Result]:
        """Yields results. It must often say what it is `doing`, which is where closing stops it."""

    def doing(self, activity: str) -> None:
        now = time.perf_counter()
        self._seconds[self._activity] += now - self._since
        self._activity, self._since = activity, now
        background.doing(activity)

    def spent(self) -> dict[str, float]:
        """Seconds by activity, since the last call. For `play`."""
        self.doing(self._activity)
        seconds, self._seconds = self._seconds, collections.defaultdict(float)
        return seconds

    def take(self, timeout: float | None, meanwhile: Callable[[], object] | None = None) -> Result:
        """The next result. Raises `TrainingStalled` if `play` raised, or stands still for `timeout`."""

        def arrived(within: float) -> bool:
            return self._error is not None or self._given.acquire(timeout=within)

        try:
            watchdog.wait(self._work, "the learner", timeout, meanwhile, arrived)
            if self._error is not None:
                trace = "".join(traceback.format_exception(self._error)).rstrip()
                failure = f"{self._work.name.capitalize()} failed while {self._activity}.\n{trace}"
                raise watchdog.stalled(failure) from self._error
        except BaseException:
            self._time_to_close = _TIME_TO_CLOSE_AFTER_A_STALL
            raise
        return self._results.popleft()

    def close(self) -> None:
        self._work.cancel()
        if not self._work.has_ended(self._time_to_close) and self._pool is not None:
            closer = Background("the closer", self._pool.kill, daemon=True)  # it may hang too
            closer.has_ended(self._time_to_close)
            self._work.has_ended(0.5)
        if self._pool is None:  # it never opened, but may have started its processes
            for process in set(multiprocessing.active_children()) - self._others:
                if is_pool_process(process):
                    process.kill()
                    process.join()

    def _produce(self) -> None:
        try:
            with jax.debug_nans(False), jax.debug_infs(False):
                self.doing(STARTING)
                self._pool = self._open_pool()
                self.doing("resetting the environments")
                for result in self.play(self._pool):
                    self._results.append(result)
                    self._given.release()
        except BaseException as error:  # handed over before closing, which may hang
            self._error = error
            self._given.release()
        if self._pool is not None:
            self._pool.close()
