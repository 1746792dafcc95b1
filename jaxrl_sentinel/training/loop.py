"""The one training loop. It knows steps and states, and nothing of any algorithm or environment."""

import contextlib

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.errors import TrainingStalled, UsageError
from jaxrl_sentinel.sentinel import processes
from jaxrl_sentinel.training import cluster, faults, interrupts, liveness
from jaxrl_sentinel.training.attempts import Attempts
from jaxrl_sentinel.training.faults import Attempt
from jaxrl_sentinel.training.job import Job
from jaxrl_sentinel.training.metrics import Meter, MetricsLog, Row, counted
from jaxrl_sentinel.training.observer import Observer
from jaxrl_sentinel.training.recorder import Recorder
from jaxrl_sentinel.training.recovery import Halted, Recovery
from jaxrl_sentinel.training.run_folder import RunFolder, Status
from jaxrl_sentinel.training.schedule import Schedule

_CANNOT_WRITE = 1000
"""A reason to stop that the processes share as they do a signal's number."""


class _Abandoned(Exception):
    pass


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
        self.attempts, self.recovery = Attempts(job, self.reason_to_stop), Recovery(job, recorder, observer)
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
            self.job.collectively(self.raise_any_write_error, "stopping")
            self.save("finished" if self.done >= self.schedule.total and self.evaluated else "interrupted")

    @property
    def evaluated(self) -> bool:
        return self.log.latest("eval/episodes").get("updates") == self.done

    def reason_to_stop(self) -> int:
        return _CANNOT_WRITE if self.write_error else self.stop.received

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
        for attempt in self.attempts.starting_from(self.state, pause - self.done):
            if not self.accept(attempt):
                return
            self.stop.agreed = int(attempt.reason_to_stop) if cluster.several() else self.stop.received
            if self.stop.agreed:
                return
        if self.schedule.saves(self.done) and self.done < self.schedule.total:
            self.save("interrupted")  # which is what the summary should say if the process dies

    def accept(self, attempt: Attempt) -> bool:
        """False if the run was rolled back, and the update has to be made again."""
        for topic, warning in self.job.algorithm.warnings(attempt.update.metrics).items():
            if topic not in self.warned:
                self.warned.add(topic)
                self.observer.warn(f"In update {self.done + 1}: {warning}")
        for fault in faults.judge(attempt, self.done + 1, self.previous, self.job.settings.run):
            if fault.halts:
                self.state = self.recovery.roll_back_or_halt(fault)
                return False
            self.recovery.note(fault)
        self.meter.add(attempt.update)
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
            self.job.collectively(lambda: processes.share(None), "evaluating")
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
        while (report := self.job.audit(self.state)).verdict != "healthy":
            self.state = self.recovery.roll_back_or_halt(
                faults.corrupted(report, self.state, self.done + 1, self.previous)
            )
        self.job.collectively(lambda: self.recorder.checkpoint(status, self.state), "saving a checkpoint")
