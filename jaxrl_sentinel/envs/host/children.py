"""A pool's processes leave signals to the trainer, which saves and then ends them.

Ctrl-C, a hang-up and a scheduler's SIGTERM, reach every process of a job at once.
"""

import contextlib
import signal
from collections.abc import Iterator
from multiprocessing import current_process, resource_tracker
from multiprocessing.process import BaseProcess

_STOPS = {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}


def is_pool_process(process: BaseProcess) -> bool:
    return process.name.startswith("Worker<AsyncVectorEnv>")


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """On this thread, and so in the processes that it spawns, until they call `ignore_signals`."""
    resource_tracker.ensure_running()  # starting it would unblock them
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def ignore_signals() -> None:
    """With a handler and not `SIG_IGN`, which a simulator that the environment starts would inherit."""
    if is_pool_process(current_process()):
        for number in _STOPS:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
