"""Work on another thread: it can be waited for, cancelled, and given up on when it stands still."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from types import FrameType
from typing import Generic, TypeVar

import jax

from jaxrl_sentinel import upstream

Result = TypeVar("Result")

_POLL = 0.1
_current: contextvars.ContextVar["Background | None"] = contextvars.ContextVar("background", default=None)


class Background(Generic[Result]):
    """Starts `work()` under the caller's JAX contexts, which otherwise hold for one thread.

    Args:
        name: of the thread, for a message about a stall.
        work: it may call `doing` as it goes.
        after: other work that must end first.
        daemon: only for work that may never end. Python waits for any other before it exits, since a thread
            that left XLA later would abort the process.
    """

    def __init__(
        self, name: str, work: Callable[[], Result], after: "Background | None" = None, daemon: bool = False
    ) -> None:
        self.name, self.activity, self.is_cancelled = name, "starting", False
        self._stages = 0
        self._future: Future[Result] = Future()
        self._ended = threading.Event()
        arguments = self._run, work, after, _jax_contexts()
        self.thread = threading.Thread(None, contextvars.copy_context().run, name, arguments, daemon=daemon)
        self.thread.start()

    def has_ended(self, within: float = 0) -> bool:
        return self._ended.wait(within)

    def result(self) -> Result:
        """Waits for what the work returns, or raises what it raised."""
        return self._future.result()

    def cancel(self) -> None:
        """The work stops at its next `doing`, with `CancelledError`."""
        self.is_cancelled = True

    def waiting(
        self, arrived: Callable[[float], bool] | None = None, progress: Callable[[], object] | None = None
    ) -> Iterator[float]:
        """Ten times a second until the work has ended, yields the seconds for which it has stood still.

        Those are counted in polls, which leaves out any time for which the whole process was suspended.

        Args:
            arrived: something else to wait for. It waits up to the seconds that it is given.
            progress: the work has moved if this gives another value. By default, each `doing` counts.
        """
        arrived, progress = arrived or self.has_ended, progress or (lambda: self._stages)
        still, before = 0.0, progress()
        while not arrived(_POLL):
            now = progress()
            still, before = still + _POLL if now == before else 0.0, now
            yield still

    def frame(self) -> FrameType | None:
        """Where the work is."""
        return sys._current_frames().get(self.thread.ident or 0)

    def _run(
        self,
        work: Callable[[], Result],
        after: "Background | None",
        contexts: contextlib.AbstractContextManager[None],
    ) -> None:
        _current.set(self)
        try:
            if after is not None:
                after.thread.join()
            with contexts:
                doing("starting")
                self._future.set_result(work())
        except BaseException as error:
            self._future.set_exception(error)
        self._ended.set()


def doing(activity: str) -> None:
    """For background work to say that it has moved on. On any other thread, this does nothing."""
    work = _current.get()
    if work is None:
        return
    if work.is_cancelled:
        raise CancelledError
    work.activity = activity
    work._stages += 1


def _jax_contexts() -> contextlib.AbstractContextManager[None]:
    """Those that this thread is in, for another to enter."""
    options, meshes = dict(jax.config.values), upstream.mesh_contexts()

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, value in jax.config.values.items():
                if options.get(name, value) != value and hasattr(jax, name.removeprefix("jax_")):
                    stack.enter_context(getattr(jax, name.removeprefix("jax_"))(options[name]))
            for enter in meshes:
                stack.enter_context(enter())
            yield

    return entered()
