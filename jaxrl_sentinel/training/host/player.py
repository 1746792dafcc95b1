"""A thread that owns a pool of environments, and is closed with it whatever state they are in."""

import abc
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from jaxrl_sentinel.envs.host.pool import Pool
from jaxrl_sentinel.training.liveness import STARTING, Worker

STEPPING, INFERRING = "stepping the environments", "running the policy"
_TIME_TO_CLOSE = 3.0


class Player(abc.ABC):
    def __init__(self, name: str, open_pool: Callable[[], Pool]) -> None:
        self.closing = threading.Event()
        self._open_pool = open_pool
        self._pool: Pool | None = None
        self.worker = Worker(name, self._produce)

    @abc.abstractmethod
    def play(self, pool: Pool, worker: Worker) -> Iterator[Any]:
        """Yields results. It must return soon after `closing` is set."""

    def close(self) -> None:
        self.closing.set()
        if not self.worker.join(_TIME_TO_CLOSE) and self._pool is not None:
            self._pool.kill()
            self.worker.join(0.5)

    def _produce(self, worker: Worker) -> Iterator[Any]:
        worker.doing(STARTING)
        self._pool = self._open_pool()
        try:
            yield from self.play(self._pool, worker)
        except BaseException:
            self._pool.kill()  # closing politely could wait on the others, and hide the error
            raise
        with contextlib.suppress(Exception):  # the results are in, and nobody is left to tell
            self._pool.close()
