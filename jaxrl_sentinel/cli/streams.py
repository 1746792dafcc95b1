"""Standard output and error: losing either never ends a run, and only results reach a program that reads."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from jaxrl_sentinel.errors import UsageError


class _Forgiving:
    """Drops what cannot be written, as when a terminal has hung up or a pipe has closed."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self.stream.flush()


_results: list[TextIO] = []


def make_forgiving() -> None:
    """For the rest of the process. A closed descriptor is filled, or the next file opened would take it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name, number in (("stdout", 1), ("stderr", 2)):
        setattr(sys, name, _Forgiving(getattr(sys, name) or os.fdopen(number, "w", closefd=False)))


@contextlib.contextmanager
def only_results(for_good: bool) -> Iterator[None]:
    """Whatever else is printed goes to standard error.

    With `for_good`, that includes native code and subprocesses, up to the end of the process.
    """
    sys.stdout.flush()
    _results.append(os.fdopen(os.dup(1), "w") if for_good else sys.stdout)
    if for_good:
        os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        results = _results.pop()
        if for_good:
            with contextlib.suppress(OSError):
                results.close()


def print_result(text: str) -> None:
    stream = _results[-1] if _results else sys.stdout
    try:
        print(text, file=stream.stream if isinstance(stream, _Forgiving) else stream, flush=True)
    except BrokenPipeError:  # the reader has had enough
        pass
    except OSError as error:
        raise UsageError(f"Cannot write the result to standard output: {error.strerror}.") from error
