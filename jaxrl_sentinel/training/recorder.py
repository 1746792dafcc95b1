"""Writes a run's checkpoints, incidents and summary. Every process calls; process 0 writes."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.errors import TrainingStalled
from jaxrl_sentinel.training import cluster, incidents, store
from jaxrl_sentinel.training.faults import Fault
from jaxrl_sentinel.training.incidents import Incident
from jaxrl_sentinel.training.job import Job
from jaxrl_sentinel.training.metrics import MetricsLog, counted
from jaxrl_sentinel.training.run_folder import RunFolder, Status


class Recorder:
    def __init__(self, job: Job, folder: RunFolder, log: MetricsLog) -> None:
        self._job, self._folder, self._log = job, folder, log

    def checkpoint(self, status: Status, state: State, **counts: int) -> None:
        """Audit the state first. `counts` replace the state's own in the summary."""
        leaves, facts = store.flatten(state), counted(state.counters) | counts
        facts["eval/episode_reward"] = self._log.latest("eval/episodes").get("eval/episode_reward")
        facts["state_digest"] = store.digest(store.flatten(state.replicated))
        if bottleneck := self._job.bottleneck():
            facts["bottleneck"] = bottleneck

        def write() -> None:
            self._folder.checkpoints.save(facts["env_steps"], leaves)
            self._folder.update_summary(status, facts)

        self._write(write)

    def status(self, status: Status) -> None:
        self._write(lambda: self._folder.update_summary(status, {}))

    def incident(self, fault: Fault) -> Incident:
        report, trees = incidents.describe(fault, self._job.mesh), incidents.evidence(fault)
        return Incident(Path(self._write(lambda: str(Incident.record(self._folder, report, trees).path))))

    def abandon(self, stall: TrainingStalled) -> None:
        """Asks nothing of the devices or of the other processes."""
        path = self._folder.path / ("stacks.txt" if cluster.leads() else f"stacks-{jax.process_index()}.txt")
        with contextlib.suppress(OSError):  # the stall is what must be reported
            path.write_text(stall.stacks, encoding="utf-8")
            stall.add_note(f"Every thread's stack is in {path}")
            if cluster.leads():
                self._folder.update_summary("stalled", {})
        stall.add_note(
            f"To continue from the last checkpoint, run: jaxrl-sentinel resume {self._folder.path}"
        )

    def _write(self, action: Callable[[], Any]) -> Any:
        return cluster.lead(self._folder.writing()(action))
