"""What is done about a fault: it is noted, rolled back, or it halts the run."""

import dataclasses
from typing import NoReturn

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.training.faults.automatic import Diagnoses
from jaxrl_sentinel.training.faults.detection import Fault
from jaxrl_sentinel.training.faults.explain import how_to_ask
from jaxrl_sentinel.training.faults.incidents import Incident
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.metrics import SET_ASIDE, counted
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage.recorder import Recorder

RECURRENCE = 100
"""A divergence within this many updates of a rollback has recurred."""


@dataclasses.dataclass
class Halted(Exception):
    fault: Fault
    incident: Incident


class Recovery:
    def __init__(self, job: Job, recorder: Recorder, diagnoses: Diagnoses, sink: Sink) -> None:
        self._job, self._recorder, self._diagnoses, self._sink = job, recorder, diagnoses, sink
        self._rolled_back: int | None = None

    def note(self, fault: Fault) -> None:
        incident = self._recorder.incident(fault)
        comes = self._diagnoses.take_up(fault, incident)
        advice = f"The cause will be printed, and saved in {incident.path}" if comes else how_to_ask(incident)
        self._sink.warning(fault.kind, f"{fault.message} {advice}")

    def roll_back_or_halt(self, fault: Fault) -> State:
        """The state from which to make the faulty update again."""
        run, replay = self._job.settings.run, fault.replay
        # Memory that failed once may have failed twice.
        if replay is None or self._job.audit(replay.state).verdict != "healthy":
            self._halt(dataclasses.replace(fault, replay=None))
        if fault.kind != "diverged" or run.on_fault == "halt" or run.debug_nans:
            self._halt(fault)
        if self._rolled_back is not None and fault.update <= self._rolled_back + RECURRENCE:
            again = f"{fault.message} This recurs after the rollback at update {self._rolled_back}."
            self._halt(dataclasses.replace(fault, message=again))
        going_on = f"{fault.message} Rolled back to the last state that the replicas agreed on."
        self.note(dataclasses.replace(fault, message=going_on, halts=False))
        self._rolled_back = fault.update
        if int(replay.state.counters.updates) == fault.update - 1:
            return replay.state
        return self._job.step(replay.state, replay.batch)[0]  # a sound update, whose result was damaged later

    def _halt(self, fault: Fault) -> NoReturn:
        incident = self._recorder.incident(fault)
        if fault.replay is None:
            self._recorder.status("fault")
        else:
            tried = counted(fault.replay.result.counters)
            counts = {name: tried[name] for name in SET_ASIDE if name in tried}
            self._recorder.checkpoint("fault", fault.replay.state, **counts)
        raise Halted(fault, incident)
