"""The one training loop. It knows steps and states, and nothing of any algorithm or environment.

It advances one run, or several seeds that share a program. A fault ends only the run that had it.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.errors import NoLegalAction, TrainingStalled, UsageError
from jaxrl_sentinel.training import attempts
from jaxrl_sentinel.training.attempts import Attempt
from jaxrl_sentinel.training.faults import detection
from jaxrl_sentinel.training.faults.incidents import Incident
from jaxrl_sentinel.training.faults.recovery import Diagnoses, Halted, Recovery
from jaxrl_sentinel.training.health.monitor import Monitor
from jaxrl_sentinel.training.jobs import buffers
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.metrics import History, Meter, counted
from jaxrl_sentinel.training.processes import watchdog
from jaxrl_sentinel.training.processes.stopping import Stopper
from jaxrl_sentinel.training.settings.schedule import Schedule
from jaxrl_sentinel.training.sinks.base import Row, Sink
from jaxrl_sentinel.training.storage.recorder import Recorder
from jaxrl_sentinel.training.storage.run_folder import RunFolder, Status

_MOST_TIME_SAVING = 0.1


class _Abandoned(Exception):
    pass


def train(runs: Sequence["Run"], rations_saving: bool) -> None:
    """Until each run has finished, or has a `fault`."""
    loop = _Loop(runs, rations_saving)
    with contextlib.ExitStack() as stack:
        for run in runs:
            stack.enter_context(contextlib.closing(run.job))
            stack.enter_context(contextlib.closing(run.health))
        try:
            with loop.job.processes.watched():
                loop.train()
        except TrainingStalled as stall:
            loop.give_up(stall)
            raise
        for run in loop.sound:
            run.health.finish()


class _Loop:
    """Every process takes the same path through it, because it decides only by what all of them know."""

    def __init__(self, runs: Sequence["Run"], rations_saving: bool) -> None:
        self.runs, self.job, self.stopper = runs, runs[0].job, runs[0].stopper
        self.rations_saving, self.no_saving_until = rations_saving, 0.0

    @property
    def sound(self) -> list["Run"]:
        return [run for run in self.runs if run.fault is None]

    @property
    def unfinished(self) -> list["Run"]:
        return [run for run in self.sound if run.done < run.schedule.total]

    def train(self) -> None:
        with self.stopper.holding_signals(lambda: self.for_each(self.runs, Run.warm_up)):
            try:
                self.train_until_stopped()
            except TrainingStalled:
                raise
            except BaseException:  # a failing `progress_fn`, say, need not cost the progress
                if self.stopper.saves_after_an_error:
                    with contextlib.suppress(buffers.Lost):  # the last checkpoint is then the one to resume
                        self.for_each(self.sound, lambda run: run.save("interrupted"))
                raise
            self.stopper.finish()
            self.for_each(self.sound, lambda run: run.save("finished" if run.is_finished else "interrupted"))

    def train_until_stopped(self) -> None:
        """After a signal, an update that keeps the run waiting is given up. Resuming makes it again."""
        self.job.watchdog.while_waiting = self.runs[0].abandon_on_a_signal
        try:
            while self.unfinished and not self.stopper.reason:
                runs = self.unfinished
                with runs[0].ending_at_a_fault():  # of an actor on the host, which feeds only one run
                    self.train_until_a_pause(runs)
        except _Abandoned:
            pass
        finally:
            self.job.watchdog.while_waiting = lambda: None

    def train_until_a_pause(self, runs: Sequence["Run"]) -> None:
        """That is, until one of the runs is to be evaluated or saved, or cannot go on from its update."""
        count = min(run.schedule.next_pause(run.done) - run.done for run in runs)
        jobs, states = [run.job for run in runs], [run.state for run in runs]
        for run in runs:
            run.sink.phase("training")
            run.meter.start_clock()
        for each in attempts.in_step(jobs, states, count, self.stopper):
            accepted = []
            for run, attempt in zip(runs, each, strict=True):
                with run.ending_at_a_fault():
                    if run.accept(attempt):
                        accepted.append(run)
            self.for_each(accepted, Run.report)
            if self.stopper.must_stop(each[0].polled):
                return
            self.save_if_due(accepted)
            if len(accepted) < len(runs) or any(run.fault for run in runs):
                return

    def save_if_due(self, runs: Sequence["Run"]) -> None:
        """Many seeds of a small task can take longer to save than to train, so it may be rationed."""
        due = [run for run in runs if run.schedule.saves(run.done) and run.done < run.schedule.total]
        began = time.monotonic()
        if due and not (self.rations_saving and began < self.no_saving_until):
            # "interrupted" is what the summary should say if the process dies.
            self.for_each(due, lambda run: run.save("interrupted"))
            self.no_saving_until = began + (time.monotonic() - began) / _MOST_TIME_SAVING

    def for_each(self, runs: Sequence["Run"], action: Callable[["Run"], None]) -> None:
        for run in runs:
            if run.fault is None:
                with run.ending_at_a_fault():
                    action(run)

    def give_up(self, stall: TrainingStalled) -> None:
        def save() -> None:
            self.for_each([run for run in self.sound if run.can_be_saved], lambda run: run.save("stalled"))

        for run in self.sound:
            run.recorder.abandon(stall)
        if not stall.abrupt:
            self.for_each(self.sound, lambda run: run.save("stalled"))
        elif self.job.processes.count == 1:
            with contextlib.suppress(TrainingStalled, buffers.Lost):  # saving may need the stuck devices
                watchdog.watched(save, watchdog.PATIENCE, "the learner", "saving")


class Run:
    """One run's progress, and what is done after each of its updates. It continues from `resumed`, if any."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        resumed: State | None,
        diagnoses: Diagnoses,
        sink: Sink,
        stopper: Stopper,
    ) -> None:
        self.job, self.sink, self.diagnoses, self.stopper = job, sink, diagnoses, stopper
        self.done = int(resumed.counters.updates) if resumed else 0
        self.fault: Halted | NoLegalAction | None = None
        self.schedule = Schedule.of(job.settings)
        self.history = History(folder.rows_up_to(int(resumed.counters.env_steps) if resumed else 0))
        walltime = self.history.latest("training/walltime").get("training/walltime", 0.0)
        self.meter = Meter(job.algorithm, walltime)
        self.recorder = Recorder(job, folder, self.history, sink)
        self.recovery = Recovery(job, folder, self.recorder, diagnoses, sink)
        warned = (each["topic"] for each in folder.read_summary().get("warnings", []))
        self.health = Monitor(job, sink, warned)
        self.previous: Attempt | None = None
        self._start = resumed and job.lend(resumed)  # or the state to which the run was rolled back

    @property
    def state(self) -> State:
        if self._start is not None:
            return self._start
        assert self.previous is not None
        return self.previous.result

    @property
    def can_be_saved(self) -> bool:
        """Without waiting for an update."""
        return bool(self._start or self.previous) and not buffers.is_in_use(self.state)

    @property
    def is_evaluated(self) -> bool:
        return self.history.latest("eval/episodes").get("updates") == self.done

    @property
    def is_finished(self) -> bool:
        return self.done >= self.schedule.total and self.is_evaluated

    @contextlib.contextmanager
    def ending_at_a_fault(self) -> Iterator[None]:
        try:
            try:
                yield
            except NoLegalAction as error:  # there is nothing to replay, so it has no incident
                self.fault = error
                if self.stopper.saves_after_an_error:
                    self.save("fault")
                self.recorder.status("fault")
        except Halted as halted:
            self.fault = halted

    def warm_up(self) -> None:
        with self.job.processes.together():  # so that no process takes another's compiling for a stall
            if self._start is None:
                with self.health.checking_logic():
                    self._start = self.job.lend(self.job.begin())
            if self.done < self.schedule.total:
                self.job.prepare(self.state)
        if not self.done:
            self.health.check_simulator()
        if self.schedule.evaluates(self.done) and not self.is_evaluated:
            self.report()
        elif not self.done:
            self.offer_policy()

    def accept(self, attempt: Attempt) -> bool:
        """False if the run was rolled back, and the update has to be made again."""
        no_choice = attempt.update.tally.no_choice
        if no_choice is not None and no_choice.tolist()[0] >= 0:
            raise NoLegalAction(*no_choice.tolist())
        self.health.after_update(attempt.update, self.done + 1)
        for incident in detection.judge(attempt, self.done + 1, self.previous, self.job):
            if incident.halted:
                self.roll_back_or_halt(incident)
                return False
            self.recovery.note(incident)
        self.diagnoses.after_update(attempt)
        self.meter.add(attempt.update)
        self._start, self.done, self.previous = None, self.done + 1, attempt
        return True

    def roll_back_or_halt(self, incident: Incident) -> None:
        buffers.move_to_host(self.state)
        self._start = self.job.lend(self.recovery.roll_back_or_halt(incident))

    def report(self) -> None:
        if not self.schedule.logs(self.done):
            return
        counters = (self.previous or self.state).counters
        row: Row = counted(counters) | self.meter.take() | self.job.measurements()
        if self.schedule.evaluates(self.done):
            self.offer_policy()
            try:
                row |= self.evaluate()
            except _Abandoned:  # resuming makes this evaluation again
                return
        self.history.rows.append(row)
        if "eval/episodes" in row:
            self.health.after_evaluation(self.history.rows, self.done)
        try:
            self.sink.write(row["env_steps"], row)
        except UsageError as error:
            self.stopper.cannot_write(error)

    def evaluate(self) -> Row:
        if not self.job.settings.run.run_evals:
            return {"eval/episodes": 0, "eval/nonfinite_episodes": 0}
        self.sink.phase("evaluating")
        scores = self.job.evaluate(self.state, self.abandon_on_a_signal)
        self.job.watchdog.with_others(lambda: self.job.processes.share(None), "evaluating")
        return scores

    def offer_policy(self) -> None:
        self.sink.policy(int(self.state.counters.env_steps), self.job.policy(self.state))

    def abandon_on_a_signal(self) -> None:
        if self.stopper.abandons_work:
            raise _Abandoned

    def save(self, status: Status) -> None:
        if buffers.is_in_use(self.state):  # by the next update, which may hang
            self.job.watchdog.watch(lambda: buffers.wait_for(self.state), "computing an update")
        while (report := self.job.audit(self.state)).verdict != "healthy":
            self.roll_back_or_halt(
                detection.corrupted(report, self.state, self.done + 1, self.previous, self.job)
            )
        self.job.watchdog.with_others(
            lambda: self.recorder.checkpoint(status, buffers.whole(self.state)), "saving a checkpoint"
        )
