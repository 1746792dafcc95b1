"""The one training loop. It knows steps and states, and nothing of any algorithm or environment."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.errors import TrainingStalled, UsageError
from jaxrl_sentinel.sentinel import processes
from jaxrl_sentinel.sentinel.audit import audit
from jaxrl_sentinel.sentinel.audit_report import AuditReport
from jaxrl_sentinel.training import cluster, faults, interrupts, liveness
from jaxrl_sentinel.training.faults import Attempt, Fault
from jaxrl_sentinel.training.incidents import Incident
from jaxrl_sentinel.training.job import Job
from jaxrl_sentinel.training.metrics import SET_ASIDE, Meter, MetricsLog, Row, counted
from jaxrl_sentinel.training.observer import Observer
from jaxrl_sentinel.training.recorder import Recorder
from jaxrl_sentinel.training.run_folder import RunFolder, Status
from jaxrl_sentinel.training.schedule import Schedule

RECURRENCE = 100
"""A divergence within this many updates of a rollback has recurred."""
_CANNOT_WRITE = 1000
"""A reason to stop that the processes share as they do a signal's number."""


class _Abandoned(Exception):
    pass


@dataclasses.dataclass
class Halted(Exception):
    fault: Fault
    incident: Incident


def run(job: Job, folder: RunFolder, state: State, observer: Observer) -> tuple[State, Row]:
    """Trains from `state` to the end. Returns the final state and the row of its evaluation."""
    log = MetricsLog(folder, int(state.counters.env_steps), writes=cluster.leads())
    with contextlib.closing(log), contextlib.closing(job):
        loop = _Loop(job, Recorder(job, folder, log), log, observer, state)
        try:
            with liveness.peers_watched():
                loop.train()
        except TrainingStalled as stall:
            loop.recorder.abandon(stall)
            if not stall.abrupt:
                loop.save("stalled")
            raise
        return loop.state, log.latest("eval/episodes")


class _Loop:
    """Every process takes the same path through it, because it decides only by what all of them know."""

    def __init__(
        self, job: Job, recorder: Recorder, log: MetricsLog, observer: Observer, state: State
    ) -> None:
        self.job, self.recorder, self.log, self.observer = job, recorder, log, observer
        self.schedule = Schedule.of(job.settings)
        walltime = log.latest("training/walltime").get("training/walltime", 0.0)
        self.meter = Meter(job.algorithm.steps_per_update, walltime)
        self.state, self.done = state, int(state.counters.updates)
        self.previous: Attempt | None = None
        self.rolled_back: int | None = None
        self.warned: set[str] = set()
        self.stop = interrupts.Request()
        self.write_error: UsageError | None = None

    def train(self) -> None:
        if not cluster.several():  # with nothing to save yet and nobody to tell, a signal may end it at once
            self.warm_up()
        with interrupts.deferred(self.stop):
            if cluster.several():
                self.warm_up()
            try:
                while self.done < self.schedule.total and not self.stop.agreed:
                    self.train_until(self.schedule.next_pause(self.done))
            except (Halted, TrainingStalled):
                raise
            except BaseException:  # a failing `progress_fn`, say, need not cost the progress
                if not (self.stop.received or cluster.several()):  # but a second signal means "now"
                    self.save("interrupted")
                raise
            self.collectively(self.raise_any_write_error, "stopping")
            self.save("finished" if self.done >= self.schedule.total and self.evaluated else "interrupted")

    @property
    def evaluated(self) -> bool:
        return self.log.latest("eval/episodes").get("updates") == self.done

    def collectively(self, action: Callable[[], Any], activity: str) -> Any:
        """For work in which the processes wait for each other, and which takes them different times."""
        return self.job.watch(action, activity, patient=True) if cluster.several() else action()

    def raise_any_write_error(self) -> None:
        with cluster.together():
            if self.write_error is not None:
                raise self.write_error

    def warm_up(self) -> None:
        with cluster.together():  # so that no process takes another's compiling for a stall
            if self.done < self.schedule.total:
                self.job.prepare(self.state)
        if self.schedule.evaluates(self.done) and not self.evaluated:
            self.report()

    def train_until(self, pause: int) -> None:
        self.observer.phase("training")
        self.meter.start_clock()
        for attempt in self.attempts(pause - self.done):
            if not self.accept(attempt):
                return
            self.stop.agreed = int(attempt.signal) if cluster.several() else self.stop.received
            if self.stop.agreed:
                return
        if self.schedule.saves(self.done) and self.done < self.schedule.total:
            self.save("interrupted")  # which is what the summary should say if the process dies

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
        batch, signal = self.job.feed(state), self.stop.received
        if cluster.several():
            if self.previous is None:  # environments may take each process its own time to start
                self.collectively(lambda: processes.share(None), "starting")
            mine = _CANNOT_WRITE if self.write_error else signal
            signal = self.job.watch(lambda: cluster.poll(mine, self.job.mesh), "starting an update")
        if not self.job.settings.run.debug_nans:
            return Attempt(state, batch, *self.job.step(state, batch), signal)
        try:
            with jax.debug_nans(True):
                outputs = self.job.step(state, batch)
        except TrainingStalled:
            raise
        except Exception:  # a compiled function trips with a private type; any other error will recur below
            outputs = None
        # Each process sees only its own shards.
        if any(self.collectively(lambda: processes.share(outputs is None), "checking")) or outputs is None:
            return Attempt(state, batch, *self.job.step(state, batch), signal, tripped=True)
        return Attempt(state, batch, *outputs, signal)

    def accept(self, attempt: Attempt) -> bool:
        """False if the run was rolled back, and the update has to be made again."""
        update = attempt.update
        if self.job.looks_ahead:
            self.job.wait_for(update.residue, f"computing update {self.done + 1}")
        on_host = jax.device_get(update._replace(learner=None))._replace(learner=update.learner)
        attempt = attempt._replace(update=on_host)
        for topic, warning in self.job.algorithm.warnings(on_host.metrics).items():
            if topic not in self.warned:
                self.warned.add(topic)
                self.observer.warn(f"In update {self.done + 1}: {warning}")
        for fault in faults.judge(attempt, self.done + 1, self.previous, self.job.settings.run):
            if fault.halts:
                self.roll_back_or_halt(fault)
                return False
            self.note(fault)
        self.meter.add(on_host)
        self.state, self.done, self.previous = attempt.result, self.done + 1, attempt
        self.report()
        return True

    def report(self) -> None:
        if not self.schedule.logs(self.done):
            return
        row = counted(self.state.counters) | self.meter.take() | self.job.measurements()
        if self.schedule.evaluates(self.done):
            self.observer.phase("evaluating")
            try:
                row |= self.job.evaluate(self.state, self.abandon_on_a_signal)
            except _Abandoned:  # resuming makes this evaluation again
                return
            self.collectively(lambda: processes.share(None), "evaluating")
        try:
            self.log.write(row)
        except UsageError as error:
            if not cluster.several():
                raise
            self.write_error = error  # the others learn of it with the next update
        self.observer.row(row)

    def abandon_on_a_signal(self) -> None:
        if self.stop.received and not cluster.several():
            raise _Abandoned

    def save(self, status: Status) -> None:
        while (report := self.audit(self.state)).verdict != "healthy":
            self.roll_back_or_halt(faults.corrupted(report, self.state, self.done + 1, self.previous))
        self.collectively(lambda: self.recorder.checkpoint(status, self.state), "saving a checkpoint")

    def audit(self, state: State) -> AuditReport:
        return self.collectively(lambda: audit(state.replicated, stacked=False), "auditing the replicas")

    def note(self, fault: Fault) -> None:
        path = self.recorder.incident(fault).path
        self.observer.warn(f"{fault.message} To find the cause, run: jaxrl-sentinel explain {path}")

    def roll_back_or_halt(self, fault: Fault) -> None:
        run, replay = self.job.settings.run, fault.replay
        if replay is None or self.audit(replay.state).verdict != "healthy":
            self.halt(
                dataclasses.replace(fault, replay=None)
            )  # memory that failed once may have failed twice
        if fault.kind != "diverged" or run.on_fault == "halt" or run.debug_nans:
            self.halt(fault)
        if self.rolled_back is not None and fault.update <= self.rolled_back + RECURRENCE:
            again = f"{fault.message} This recurs after the rollback at update {self.rolled_back}."
            self.halt(dataclasses.replace(fault, message=again))
        going_on = f"{fault.message} Rolled back to the last state that the replicas agreed on."
        self.note(dataclasses.replace(fault, message=going_on, halts=False))
        self.rolled_back = fault.update
        if replay is self.previous:  # the damage came after that update, which was sound
            self.state, _ = self.job.step(replay.state, replay.batch)

    def halt(self, fault: Fault) -> NoReturn:
        incident = self.recorder.incident(fault)
        if fault.replay is None:
            self.recorder.status("fault")
        else:
            tried = counted(fault.replay.result.counters)
            self.recorder.checkpoint(
                "fault", fault.replay.state, **{n: tried[n] for n in SET_ASIDE if n in tried}
            )
        raise Halted(fault, incident)
