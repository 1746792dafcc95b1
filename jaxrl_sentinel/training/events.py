"""Rows of metrics as TensorBoard events.

They are written as they come. The usual writers use a thread, which dies on a full disk and leaves its caller
waiting for ever. They also import PyTorch or TensorFlow where those are installed, which takes seconds.
"""

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class Events:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard forgets any earlier events from `first_step` on."""
        folder.mkdir(exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time_ns()}").open("xb"))
        self._write(Event(file_version="brain.Event:2"))
        # A new run needs this too, since the viewer takes only a second start for a restart.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._write(Event(step=step, summary=Summary(value=scalars)))

    def close(self) -> None:
        self._writer.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())
        self._writer.flush()
