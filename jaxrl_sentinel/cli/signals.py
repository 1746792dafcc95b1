"""Ends the command promptly on a signal, even in a call that Python cannot interrupt, such as a compile."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from jaxrl_sentinel.training.processes import stopping

_SECONDS_TO_TIDY_UP = 1.0
_SHOW_CURSOR = "\x1b[?25h"


class Stopped(KeyboardInterrupt):
    """Its argument is the number of the signal, which is handled as Ctrl-C is."""


@contextlib.contextmanager
def as_interrupts() -> Iterator[None]:
    numbers: list[int] = []

    def interrupt(number: int, _: object) -> NoReturn:
        numbers.append(number)
        raise Stopped(numbers[0])  # one that comes while the command is ending does not change its status

    previous = {
        number: signal.signal(number, interrupt) for number in stopping.handlers() if number != signal.SIGINT
    }
    try:
        yield
    finally:
        stopping.install(previous)


def enforce() -> None:
    """For the rest of the process. A run that is saving gets all the time it needs, until a second signal."""
    if os.name != "posix":
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    originals = stopping.handlers()

    def detach() -> None:
        """A forked child's signals are its own."""
        signal.set_wakeup_fd(-1)
        stopping.install(originals)

    def watch() -> None:
        user, is_saving = stopping.Insistence(), False
        while True:
            number = os.read(reader, 1)[0]
            if number in stopping.SIGNALS:
                is_saving |= stopping.holding.is_set()
                if user.insists(number) or not is_saving:
                    time.sleep(_SECONDS_TO_TIDY_UP)
                    leave(128 + number)

    os.register_at_fork(after_in_child=detach)
    # Not a `Background`, which would import JAX before a signal could be heard.
    threading.Thread(target=watch, name="the signal watcher", daemon=True).start()


def leave(status: int) -> NoReturn:
    """A normal exit waits for threads and child processes, and for JAX's devices and peers."""
    for process in multiprocessing.active_children():
        process.kill()
    if sys.stderr.isatty():
        sys.stderr.write(_SHOW_CURSOR)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
