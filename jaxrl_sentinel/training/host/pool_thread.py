"""A thread that owns a pool of environments, and is closed with it whatever state they are in."""

import abc
import contextlib
import multiprocessing
import threading
from collections.abc import Callable, Iterator
from typing import Any

from jaxrl_sentinel.envs.host.children import is_pool_process
from jaxrl_sentinel.envs.host.pool import Pool
from jaxrl_sentinel.training.processes.watchdog import STARTING, Worker

STEPPING, INFERRING = "stepping the environments", "running the policy"
_TIME_TO_CLOSE, _TIME_TO_CLOSE_AFTER_A_STALL = 30.0, 2.0


class PoolThread(abc.ABC):
    def __init__(self, name: str, open_pool: Callable[[], Pool]) -> None:
        self.closing = threading.Event()
        self._open_pool, self._time_to_close = open_pool, _TIME_TO_CLOSE
        self._pool: Pool | None = None
        self._others = set(multiprocessing.active_children())
        self._worker = Worker(name, self._produce)

    @abc.abstractmethod
    def play(self, pool: Pool, worker: Worker) -> Iterator[Any]:
        """Yields results. It must return soon after `closing` is set."""

    def take(self, timeout: float | None, meanwhile: Callable[[], Any] | None = None) -> Any:
        try:
            return self._worker.take(timeout, "the learner", meanwhile)
        except BaseException:
            self._time_to_close = _TIME_TO_CLOSE_AFTER_A_STALL
            raise

    def close(self) -> None:
        self.closing.set()
        if not self._worker.join(self._time_to_close) and self._pool is not None:
            killer = threading.Thread(
                target=self._pool.kill, name="the closer", daemon=True
            )  # it may hang too
            killer.start()
            killer.join(self._time_to_close)
            self._worker.join(0.5)
        if self._pool is None:  # it never opened, but may have started its processes
            for process in set(multiprocessing.active_children()) - self._others:
                if is_pool_process(process):
                    process.kill()
                    process.join()

    def _produce(self, worker: Worker) -> Iterator[Any]:
        worker.doing(STARTING)
        self._pool = self._open_pool()
        try:
            worker.doing("resetting the environments")
            yield from self.play(self._pool, worker)
        except Exception as error:
            worker.fail(error)  # before closing, which may hang
        with contextlib.suppress(Exception):  # nobody is left to tell
            self._pool.close()
