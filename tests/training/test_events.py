"""Events, as TensorBoard's viewer reads them."""

import contextlib
import subprocess
import sys

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from jaxrl_sentinel.training.sinks.base import RunInfo
from jaxrl_sentinel.training.sinks.tensorboard import TensorBoard


def shown(folder):
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Tensors("reward")
    return [(event.step, event.tensor_proto.float_val[0]) for event in events]


def test_a_resumed_run_replaces_the_rows_that_it_repeats(tmp_path):
    for first_step, steps, reward in ((0, (10, 20, 30), 1), (10, (20,), 2)):
        with contextlib.closing(TensorBoard()) as sink:
            sink.start(RunInfo("", tmp_path, {}, first_step, 30))
            for step in steps:
                sink.write(step, {"reward": reward})
    assert shown(tmp_path) == [(10, 1), (20, 2)]


def test_writing_imports_no_other_framework(tmp_path):
    for name in ("torch", "tensorflow"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    code = """
from pathlib import Path
from jaxrl_sentinel.training.sinks.base import RunInfo
from jaxrl_sentinel.training.sinks.tensorboard import TensorBoard

sink = TensorBoard()
sink.start(RunInfo("", Path(), {}, 0, 3))
sink.write(3, {"reward": 2})
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert shown(tmp_path) == [(3, 2)]
