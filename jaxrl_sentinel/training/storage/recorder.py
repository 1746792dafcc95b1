"""Writes a run's checkpoints and summary. Every process calls; process 0 writes."""

import contextlib
from collections.abc import Callable

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.background import Result
from jaxrl_sentinel.errors import TrainingStalled
from jaxrl_sentinel.training import evaluation
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.metrics import History, counted
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage import durable, store, witness
from jaxrl_sentinel.training.storage.run_folder import RunFolder, Status


class Recorder:
    def __init__(self, job: Job, folder: RunFolder, history: History, sink: Sink) -> None:
        self._job, self._folder, self._history, self._sink = job, folder, history, sink

    def checkpoint(self, status: Status, state: State, **counts: int) -> None:
        """Audit the state first. `counts` replace the state's own in the summary."""
        leaves, facts = store.flatten(state), counted(state.counters) | counts
        # After a stall the devices may be stuck.
        testimony = None if status == "stalled" else self._job.witness.testimony(state.learner)
        evaluated = self._history.latest("eval/episodes")
        facts["eval/episode_reward"] = evaluated.get("eval/episode_reward")
        facts[evaluation.SHARE] = evaluation.nonfinite_share(evaluated)
        facts["state_digest"] = store.digest(store.flatten(state.replicated))
        bottleneck = self._job.bottleneck()
        if bottleneck:
            facts["bottleneck"] = bottleneck

        def write() -> None:
            if self._folder.metrics.exists():
                durable.sync(self._folder.metrics)
            path = self._folder.checkpoints.save(facts["env_steps"], leaves)
            if testimony is not None:
                durable.write_atomically(path / witness.FILE, testimony)
            self._folder.update_summary(status, facts)

        self._write(write)

    def status(self, status: Status) -> None:
        self._write(lambda: self._folder.update_summary(status, {}))

    def abandon(self, stall: TrainingStalled) -> None:
        """Asks nothing of the devices or of the other processes."""
        processes = self._job.processes
        path = self._folder.path / ("stacks.txt" if processes.is_first else f"stacks-{processes.index}.txt")
        whole = self._folder.path.parent if self._job.seeds_at_once > 1 else self._folder.path
        advice = f"To continue from the last checkpoint, run: jaxrl-sentinel resume {whole}"
        is_told = advice in getattr(stall, "__notes__", ())  # by another seed
        with contextlib.suppress(OSError):  # the stall is what must be reported
            path.write_text(stall.stacks, encoding="utf-8")
            if not is_told:
                stall.add_note(f"Every thread's stack is in {path}")
            if processes.is_first:
                self._folder.update_summary("stalled", {})
        if not is_told:
            stall.add_note(advice)

    def _write(self, action: Callable[[], Result]) -> Result:
        return self._job.processes.on_first(self._folder.writing()(action))
