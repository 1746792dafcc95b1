"""The one training loop. It knows steps and states, and nothing of any algorithm or environment."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NoReturn

import jax

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.errors import TrainingStalled
from jaxrl_sentinel.sentinel.audit import audit
from jaxrl_sentinel.training import faults, interrupts, store
from jaxrl_sentinel.training.faults import Attempt, Fault
from jaxrl_sentinel.training.incidents import Incident, TrainingFault
from jaxrl_sentinel.training.job import Job
from jaxrl_sentinel.training.metrics import SET_ASIDE, Meter, MetricsLog, Row, counted
from jaxrl_sentinel.training.observer import Observer
from jaxrl_sentinel.training.run_folder import RunFolder, Status
from jaxrl_sentinel.training.schedule import Schedule


def run(job: Job, folder: RunFolder, state: State, observer: Observer) -> tuple[State, Row]:
    """Trains from `state` to the end. Returns the final state and the row of its evaluation."""
    with (
        contextlib.closing(MetricsLog(folder, int(state.counters.env_steps))) as log,
        contextlib.closing(job),
    ):
        loop = _Loop(job, folder, log, observer, state)
        try:
            loop.train()
        except TrainingStalled as stall:
            loop.give_up(stall)
            raise
        return loop.state, log.latest("eval/episodes")


class _Loop:
    def __init__(
        self, job: Job, folder: RunFolder, log: MetricsLog, observer: Observer, state: State
    ) -> None:
        self.job, self.folder, self.log, self.observer = job, folder, log, observer
        self.schedule = Schedule.of(job.settings)
        walltime = log.latest("training/walltime").get("training/walltime", 0.0)
        self.meter = Meter(job.algorithm.steps_per_update, walltime)
        self.state, self.done = state, int(state.counters.updates)
        self.previous: Attempt | None = None
        self.warned: set[str] = set()

    def train(self) -> None:
        if self.done < self.schedule.total:
            self.job.prepare(self.state)
        if (
            self.schedule.evaluates(self.done)
            and self.log.latest("eval/episodes").get("updates") != self.done
        ):
            self.report()
        with interrupts.deferred() as stop:
            try:
                while self.done < self.schedule.total and not stop.is_set():
                    self.observer.phase("training")
                    self.meter.start_clock()
                    for attempt in self.attempts(self.schedule.next_pause(self.done) - self.done):
                        self.accept(attempt)
                        if stop.is_set():
                            break
                    if self.schedule.saves(self.done) and self.done < self.schedule.total:
                        self.save("interrupted")  # which is what the summary should say if the process dies
            except (TrainingFault, TrainingStalled):
                raise
            except BaseException:  # a failing `progress_fn`, say, need not cost the progress
                if not stop.is_set():  # but a second signal means "now"
                    self.save("interrupted")
                raise
            self.save("finished" if self.done >= self.schedule.total else "interrupted")

    def attempts(self, count: int) -> Iterator[Attempt]:
        """Keeps one update ahead of the caller, so that the devices never wait for the host."""
        if not self.job.looks_ahead:
            yield from (self.attempt(self.state) for _ in range(count))
            return
        pending = self.attempt(self.state)
        for _ in range(count - 1):
            ahead = self.attempt(pending.result)
            yield pending
            pending = ahead
        yield pending

    def attempt(self, state: State) -> Attempt:
        batch = self.job.feed(state)
        if not self.job.settings.run.debug_nans:
            return Attempt(state, batch, *self.job.step(state, batch))
        try:
            with jax.debug_nans(True):
                return Attempt(state, batch, *self.job.step(state, batch))
        except Exception:  # a compiled function trips with a private type; any other error will recur here
            return Attempt(state, batch, *self.job.step(state, batch), tripped=True)

    def accept(self, attempt: Attempt) -> None:
        update = attempt.update
        if self.job.looks_ahead:
            self.job.wait_for(update.residue, f"computing update {self.done + 1}")
        on_host = jax.device_get(update._replace(learner=None))._replace(learner=update.learner)
        attempt = attempt._replace(update=on_host)
        self.meter.add(on_host)
        for topic, warning in self.job.algorithm.warnings(on_host.metrics).items():
            if topic not in self.warned:
                self.warned.add(topic)
                self.observer.warn(f"In update {self.done + 1}: {warning}")
        for fault in faults.judge(attempt, self.done + 1, self.previous, self.job.settings.run):
            if fault.halts:
                self.halt(fault)
            incident = Incident.record(self.folder, fault, self.job.mesh)
            self.observer.warn(
                f"{fault.message} To find the line, run: jaxrl-sentinel explain {incident.path}"
            )
        self.state, self.done, self.previous = attempt.result, self.done + 1, attempt
        self.report()

    def report(self) -> None:
        if not self.schedule.logs(self.done):
            return
        row = counted(self.state.counters) | self.meter.take() | self.job.measurements()
        if self.schedule.evaluates(self.done):
            self.observer.phase("evaluating")
            row |= self.job.evaluate(self.state)
        self.log.write(row)
        self.observer.row(row)

    def save(self, status: Status) -> None:
        report = audit(self.state.replicated, stacked=False)
        if report.verdict != "healthy":
            self.halt(faults.corrupted(report, self.state, self.done + 1, self.previous))
        self.folder.checkpoints.save(self.state)
        self.summarize(status, self.state)

    def give_up(self, stall: TrainingStalled) -> None:
        self.folder.stacks.write_text(stall.stacks, encoding="utf-8")
        if stall.devices:
            self.folder.update_summary("stalled", {})
        else:
            self.save("stalled")

    def halt(self, fault: Fault) -> NoReturn:
        if fault.replay is not None and audit(fault.replay.state.replicated, False).verdict != "healthy":
            fault = dataclasses.replace(fault, replay=None)  # memory that failed once may have failed twice
        incident = Incident.record(self.folder, fault, self.job.mesh)
        if fault.replay is None:
            self.folder.update_summary("fault", {})
        else:
            self.folder.checkpoints.save(fault.replay.state)
            tried = counted(fault.replay.result.counters)
            self.summarize("fault", fault.replay.state, **{n: tried[n] for n in SET_ASIDE if n in tried})
        raise TrainingFault(str(fault), incident.path)

    def summarize(self, status: Status, state: State, **counts: int) -> None:
        facts = counted(state.counters) | counts
        facts["eval/episode_reward"] = self.log.latest("eval/episodes").get("eval/episode_reward")
        facts["state_digest"] = store.digest(store.flatten(state.replicated))
        if bottleneck := self.job.bottleneck():
            facts["bottleneck"] = bottleneck
        self.folder.update_summary(status, facts)
