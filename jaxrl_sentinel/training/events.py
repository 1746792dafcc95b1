"""Rows of metrics as TensorBoard events.

They are written as they come. `SummaryWriter` uses a thread, which dies on a full disk and leaves its caller
waiting for ever.
"""

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary


class Events:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard forgets any earlier events from `first_step` on."""
        resumed = folder.exists()
        folder.mkdir(exist_ok=True)
        # An absolute path, because tensorboardX reads "name:" at the start of one as a cloud scheme.
        self._writer = EventsWriter(str(folder.resolve() / "events"), f".{time.time_ns()}")
        if resumed:
            self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._write(Event(step=step, summary=Summary(value=scalars)))

    def close(self) -> None:
        self._writer.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._writer.write_event(event)
        self._writer.flush()
