"""Makes the updates that the loop then judges: for one run, or for several seeds in one program."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import SupportsInt

import jax
import numpy as np

from jaxrl_sentinel.algorithms.state import Counters, State, Update
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.errors import TrainingStalled
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.jobs.stacked import StackedJob
from jaxrl_sentinel.training.processes.stopping import Stopper

Step = Callable[[State, PyTree], tuple[State, Update]]


class Attempt:
    """One call of the step. Holding on to its input is what lets the host look late."""

    def __init__(
        self,
        state: State,
        batch: PyTree,
        result: State,
        update: Update,
        polled: SupportsInt | None = None,
        tripped: bool = False,
    ) -> None:
        self.state, self.batch, self.result, self.update = state, batch, result, update
        self.counters: Counters = result.counters
        self.polled = polled
        """What `Stopper.poll` gave as the update started."""
        self.tripped = tripped
        """`jax.debug_nans` raised."""

    @property
    def proposed(self) -> PyTree:
        """The learner, whether or not it was applied."""
        return self.update.learner

    @property
    def before_and_after(self) -> tuple[State, State]:
        """`state` and `result`, for a reader that needs no replay buffer."""
        return self.state, self.result


class _OfOneSeed(Attempt):
    """Its states are taken out of the stack only if they are asked for, which after most updates is never."""

    def __init__(self, job: StackedJob, whole: Attempt) -> None:
        self._job, self._whole = job, whole
        self.batch, self.polled, self.tripped = None, whole.polled, False
        self.update, self.counters = jax.tree.map(
            lambda x: np.asarray(x)[job.row, ...], (_record(whole.update), whole.counters)
        )

    @functools.cached_property
    def state(self) -> State:  # type: ignore[override]
        return self._job.own(self._whole.state)

    @functools.cached_property
    def result(self) -> State:  # type: ignore[override]
        return self._job.own(self._whole.result)

    @property
    def proposed(self) -> PyTree:
        return self._job.own_learner(self._whole.proposed)

    @property
    def before_and_after(self) -> tuple[State, State]:
        return self._job.own_but_buffer(self._whole.state), self._job.own_but_buffer(self._whole.result)


def in_step(
    jobs: Sequence[Job], states: Sequence[State], count: int, stopper: Stopper
) -> Iterator[list[Attempt]]:
    """`count` times, an attempt for each job. If there are several, they share a stacked program."""
    seeds = [job for job in jobs if isinstance(job, StackedJob)]
    if not seeds:
        (job,), (state,) = jobs, states
        return ([attempt] for attempt in _Attempts(job, job.step, stopper).starting_from(state, count))
    stack = seeds[0].stacked({job.row: state for job, state in zip(seeds, states, strict=True)})
    wholes = _Attempts(seeds[0], seeds[0].step_all, stopper).starting_from(stack, count)
    return ([_OfOneSeed(job, whole) for job in seeds] for whole in wholes)


class _Attempts:
    def __init__(self, job: Job, step: Step, stopper: Stopper) -> None:
        self._job, self._step, self._stopper = job, step, stopper

    def starting_from(self, state: State, count: int) -> Iterator[Attempt]:
        """Each comes with its update on the host. The next is already running, if the job looks ahead."""
        pending = self._start(state)
        for _ in range(count - 1):
            ahead = self._start(pending.result) if self._job.looks_ahead else None
            yield self._finish(pending)
            pending = ahead or self._start(pending.result)
        yield self._finish(pending)

    def _start(self, state: State) -> Attempt:
        attempt = self._attempt(state)
        # These travel as soon as they exist, so the host finds them there when it looks.
        for leaf in jax.tree.leaves((_record(attempt.update), attempt.counters)):
            leaf.copy_to_host_async()
        return attempt

    def _attempt(self, state: State) -> Attempt:
        batch, polled = self._job.feed(state), self._stopper.poll()
        if not self._job.settings.run.debug_nans:
            return Attempt(state, batch, *self._step(state, batch), polled)
        try:
            with jax.debug_nans(True):
                outputs = self._step(state, batch)
        except TrainingStalled:
            raise
        except Exception:  # a compiled function trips with a private type; any other error will recur below
            outputs = None
        # Each process sees only its own shards.
        share = self._job.processes.share
        tripped = any(self._job.watchdog.with_others(lambda: share(outputs is None), "checking an update"))
        if tripped or outputs is None:
            outputs = self._step(state, batch)
        return Attempt(state, batch, *outputs, polled, tripped)

    def _finish(self, attempt: Attempt) -> Attempt:
        update = attempt.update
        if self._job.looks_ahead:
            self._job.wait_for(update.nonfinite_sum, "computing an update")
        on_host, attempt.counters = jax.tree.map(np.asarray, (_record(update), attempt.counters))
        attempt.update = on_host._replace(learner=update.learner)
        return attempt


def _record(update: Update) -> Update:
    """The part that the host reads. The learner stays on the devices."""
    return update._replace(learner=None)
