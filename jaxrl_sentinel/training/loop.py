"""The one training loop. It knows steps and states, and nothing of any algorithm or environment."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from jaxrl_sentinel.algorithms.state import State, Update
from jaxrl_sentinel.errors import NoLegalAction, TrainingStalled, UsageError
from jaxrl_sentinel.training.faults import detection
from jaxrl_sentinel.training.faults.detection import Attempt
from jaxrl_sentinel.training.faults.incidents import Incident, TrainingFault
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


class _Abandoned(Exception):
    pass


def run(
    job: Job, folder: RunFolder, state: State | None, diagnoses: Diagnoses, sink: Sink
) -> tuple[State, Row]:
    """Trains from `state`, or from the start. Returns the final state and the row of its evaluation."""
    loop = _Loop(job, folder, state, diagnoses, sink)
    with contextlib.closing(job), contextlib.closing(loop.health):
        try:
            with job.processes.watched():
                loop.train()
        except NoLegalAction as error:  # there is nothing to replay, so it has no incident
            loop.recorder.status("fault")
            raise TrainingFault(str(error), diagnosis=str(error)) from None
        except TrainingStalled as stall:
            loop.recorder.abandon(stall)
            if not stall.abrupt:
                loop.save("stalled")
            elif job.processes.count == 1 and hasattr(loop, "state") and not buffers.is_in_use(loop.state):
                with contextlib.suppress(TrainingStalled, buffers.Lost):  # saving may need the stuck devices
                    watchdog.watched(lambda: loop.save("stalled"), watchdog.PATIENCE, "the learner", "saving")
            raise
        loop.health.finish()
    return buffers.given_back(loop.state, buffers.of(job.template)), loop.history.latest("eval/episodes")


class _Loop:
    """Every process takes the same path through it, because it decides only by what all of them know."""

    def __init__(
        self, job: Job, folder: RunFolder, state: State | None, diagnoses: Diagnoses, sink: Sink
    ) -> None:
        self.job, self.sink, self.resumed, self.diagnoses = job, sink, state, diagnoses
        self.done = int(state.counters.updates) if state else 0
        self.schedule = Schedule.of(job.settings)
        self.history = History(folder.rows_up_to(int(state.counters.env_steps) if state else 0))
        walltime = self.history.latest("training/walltime").get("training/walltime", 0.0)
        self.meter = Meter(job.algorithm, walltime)
        self.recorder = Recorder(job, folder, self.history, sink)
        self.stopper = job.processes.stopper(job.mesh, job.watchdog)
        self.attempts, self.recovery = (
            Attempts(job, self.stopper),
            Recovery(job, folder, self.recorder, diagnoses, sink),
        )
        self.previous: Attempt | None = None
        self.health = Monitor(
            job, sink, (each["topic"] for each in folder.read_summary().get("warnings", []))
        )

    def train(self) -> None:
        with self.stopper.holding_signals(self.warm_up):
            try:
                self.train_until_stopped()
            except (Halted, TrainingStalled):
                raise
            except NoLegalAction:
                if self.stopper.saves_after_an_error:
                    self.save("fault")
                raise
            except BaseException:  # a failing `progress_fn`, say, need not cost the progress
                if self.stopper.saves_after_an_error:
                    with contextlib.suppress(buffers.Lost):  # the last checkpoint is then the one to resume
                        self.save("interrupted")
                raise
            self.stopper.finish()
            self.save("finished" if self.done >= self.schedule.total and self.evaluated else "interrupted")

    @property
    def evaluated(self) -> bool:
        return self.history.latest("eval/episodes").get("updates") == self.done

    def warm_up(self) -> None:
        with self.job.processes.together():  # so that no process takes another's compiling for a stall
            if self.resumed:
                self.state: State = self.job.lend(self.resumed)
            else:
                with self.health.checking_logic():
                    self.state = self.job.lend(self.job.begin())
            self.resumed = None  # which frees its memory after the first update
            if self.done < self.schedule.total:
                self.job.prepare(self.state)
        if not self.done:
            self.health.check_simulator()
        if self.schedule.evaluates(self.done) and not self.evaluated:
            self.report()
        elif not self.done:
            self.offer_policy()

    def train_until_stopped(self) -> None:
        """After a signal, an update that keeps the run waiting is given up. Resuming makes it again."""
        self.job.watchdog.while_waiting = self.abandon_on_a_signal
        try:
            while self.done < self.schedule.total and not self.stopper.reason:
                self.train_until(self.schedule.next_pause(self.done))
        except _Abandoned:
            pass
        finally:
            self.job.watchdog.while_waiting = lambda: None

    def train_until(self, pause: int) -> None:
        self.sink.phase("training")
        self.meter.start_clock()
        for attempt in self.attempts.starting_from(self.state, pause - self.done):
            if not self.accept(attempt) or self.stopper.must_stop(attempt.polled):
                return
        if self.schedule.saves(self.done) and self.done < self.schedule.total:
            self.save("interrupted")  # which is what the summary should say if the process dies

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
        self.state, self.done, self.previous = attempt.result, self.done + 1, attempt
        self.report()
        return True

    def roll_back_or_halt(self, incident: Incident) -> None:
        buffers.move_to_host(self.state)
        self.state = self.job.lend(self.recovery.roll_back_or_halt(incident))

    def report(self) -> None:
        if not self.schedule.logs(self.done):
            return
        row: Row = counted(self.state.counters) | self.meter.take() | self.job.measurements()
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
