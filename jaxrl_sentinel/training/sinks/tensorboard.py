"""Rows of metrics as TensorBoard events.

They are written as they come. The usual writers use a thread, which dies on a full disk and leaves its caller
waiting for ever. They also import PyTorch or TensorFlow where those are installed, which takes seconds.
"""

import contextlib
import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from jaxrl_sentinel.training.sinks.base import Row, RunInfo, Sink
from jaxrl_sentinel.training.storage.run_folder import RunFolder


class TensorBoard(Sink):
    def start(self, run: RunInfo) -> None:
        """TensorBoard forgets any earlier events after `run.env_steps`."""
        self._folder = RunFolder(run.run_dir)
        with self._folder.writing():
            self._folder.tensorboard.mkdir(exist_ok=True)
            # TensorBoard reads a folder's files in the order of their names.
            path = self._folder.tensorboard / f"events.out.tfevents.{time.time_ns()}"
            self._writer = RecordWriter(path.open("xb"))
        self._add(Event(file_version="brain.Event:2"))
        # A new run needs this too, since the viewer takes only a second start for a restart.
        first_step = run.env_steps + bool(run.env_steps)
        self._add(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def write(self, env_steps: int, row: Row) -> None:
        scalars = [Summary.Value(tag=name, simple_value=row[name]) for name in row if name != "env_steps"]
        self._add(Event(step=env_steps, summary=Summary(value=scalars)))

    def close(self) -> None:
        with contextlib.suppress(OSError):  # the write that failed has been reported
            self._writer.close()

    def _add(self, event: Event) -> None:
        event.wall_time = time.time()
        with self._folder.writing():
            self._writer.write(event.SerializeToString())
            self._writer.flush()
