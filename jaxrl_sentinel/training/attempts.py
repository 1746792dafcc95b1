"""Calls a job's step again and again, without judging the results."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxrl_sentinel.algorithms.state import State, Update
from jaxrl_sentinel.errors import TrainingStalled
from jaxrl_sentinel.sentinel import processes
from jaxrl_sentinel.training import cluster
from jaxrl_sentinel.training.faults import Attempt
from jaxrl_sentinel.training.job import Job


class Attempts:
    def __init__(self, job: Job, reason_to_stop: Callable[[], int]) -> None:
        self._job, self._reason_to_stop, self._started = job, reason_to_stop, False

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
        batch, reason = self._job.feed(state), self._poll()
        if not self._job.settings.run.debug_nans:
            return Attempt(state, batch, *self._job.step(state, batch), reason)
        try:
            with jax.debug_nans(True):
                outputs = self._job.step(state, batch)
        except TrainingStalled:
            raise
        except Exception:  # a compiled function trips with a private type; any other error will recur below
            outputs = None
        # Each process sees only its own shards.
        tripped = any(self._job.collectively(lambda: processes.share(outputs is None), "checking an update"))
        if tripped or outputs is None:
            outputs = self._job.step(state, batch)
        return Attempt(state, batch, *outputs, reason, tripped)

    def _finish(self, attempt: Attempt) -> Attempt:
        update = attempt.update
        if self._job.looks_ahead:
            self._job.wait_for(update.residue, "computing an update")
        return attempt._replace(update=jax.device_get(_record(update))._replace(learner=update.learner))

    def _poll(self) -> Any:
        if not cluster.several():
            return 0
        if not self._started:  # each process's environments take their own time to start
            self._job.collectively(lambda: processes.share(None), "starting")
            self._started = True
        return self._job.watch(
            lambda: cluster.poll(self._reason_to_stop(), self._job.mesh), "starting an update"
        )


def _record(update: Update) -> Update:
    """The part that the host reads. The learner stays on the devices."""
    return update._replace(learner=None)
