"""Calls a job's step again and again, without judging the results."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxrl_sentinel.algorithms.state import State, Update
from jaxrl_sentinel.errors import TrainingStalled
from jaxrl_sentinel.training.faults.detection import Attempt
from jaxrl_sentinel.training.job import Job
from jaxrl_sentinel.training.processes.stopping import Stopper


class Attempts:
    def __init__(self, job: Job, stopper: Stopper) -> None:
        self._job, self._stopper = job, stopper

    def starting_from(self, state: State, count: int) -> Iterator[Attempt]:
        """Each comes with its update on the host. The next is already running, if the job looks ahead."""
        pending = self._start(state)
        for _ in range(count - 1):
            ahead = self._start(pending.result) if self._job.looks_ahead else None
            yield self._finish(pending)
            pending = ahead or self._start(pending.result)
        yield self._finish(pending)

    def _start(self, state: State) -> Attempt:
        attempt = self._step(state)
        # These travel as soon as they exist, so the host finds them there when it looks.
        for leaf in jax.tree.leaves((_record(attempt.update), attempt.result.counters)):
            leaf.copy_to_host_async()
        return attempt

    def _step(self, state: State) -> Attempt:
        batch, polled = self._job.feed(state), self._stopper.poll()
        if not self._job.settings.run.debug_nans:
            return Attempt(state, batch, *self._job.step(state, batch), polled)
        try:
            with jax.debug_nans(True):
                outputs = self._job.step(state, batch)
        except TrainingStalled:
            raise
        except Exception:  # a compiled function trips with a private type; any other error will recur below
            outputs = None
        # Each process sees only its own shards.
        share = self._job.processes.share
        tripped = any(self._job.watchdog.with_others(lambda: share(outputs is None), "checking an update"))
        if tripped or outputs is None:
            outputs = self._job.step(state, batch)
        return Attempt(state, batch, *outputs, polled, tripped)

    def _finish(self, attempt: Attempt) -> Attempt:
        update = attempt.update
        if self._job.looks_ahead:
            self._job.wait_for(update.nonfinite_sum, "computing an update")
        on_host = jax.tree.map(np.asarray, _record(update))
        return attempt._replace(update=on_host._replace(learner=update.learner))


def _record(update: Update) -> Update:
    """The part that the host reads. The learner stays on the devices."""
    return update._replace(learner=None)
