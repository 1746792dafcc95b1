import itertools
import threading
from concurrent.futures import CancelledError

import jax
import pytest

from jaxrl_sentinel.background import Background, doing


def test_work_has_the_callers_jax_contexts_and_hands_back_its_error():
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        work = Background("test", lambda: dict(jax.config.values))
    assert (work.result()["jax_enable_x64"], work.result()["jax_default_matmul_precision"]) == (
        True,
        "highest",
    )
    with pytest.raises(ZeroDivisionError):
        Background("test", lambda: 1 / 0).result()


def test_cancelled_work_stops_at_its_next_stage_or_never_starts():
    started, gate, reached = threading.Event(), threading.Event(), []

    def two_stages():
        started.set()
        gate.wait()
        doing("the second")
        reached.append("second")

    first = Background("first", two_stages)
    second, third = (Background(name, lambda name=name: reached.append(name), after=first) for name in "ab")
    started.wait()
    first.cancel()
    second.cancel()
    assert not third.has_ended(0.05)
    gate.set()
    third.result()
    for work in (first, second):
        with pytest.raises(CancelledError):
            work.result()
    assert reached == ["b"]


def test_the_time_that_work_stands_still_starts_again_with_each_stage():
    turn, moved = threading.Semaphore(0), threading.Semaphore(0)

    def stages():
        for stage in "ab":
            doing(stage)
            moved.release()
            turn.acquire()

    work = Background("test", stages)
    moved.acquire()
    polls = work.waiting()
    assert list(itertools.islice(polls, 2)) == pytest.approx([0.1, 0.2])
    turn.release()
    moved.acquire()
    assert (next(polls), work.activity) == (0, "b")
    turn.release()
    work.result()
    assert list(polls) == []
