"""Events, as TensorBoard's viewer reads them."""

import contextlib
import subprocess
import sys

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from jaxrl_sentinel.training.events import Events


def shown(folder):
    events = EventAccumulator(str(folder)).Reload().Tensors("reward")
    return [(event.step, event.tensor_proto.float_val[0]) for event in events]


def test_a_resumed_run_replaces_the_rows_that_it_repeats(tmp_path):
    for first_step, steps, reward in ((0, (10, 20, 30), 1), (11, (20,), 2)):
        with contextlib.closing(Events(tmp_path, first_step)) as events:
            for step in steps:
                events.add(step, {"reward": reward})
    assert shown(tmp_path) == [(10, 1), (20, 2)]


def test_writing_imports_no_other_framework(tmp_path):
    for name in ("torch", "tensorflow"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    code = """
from pathlib import Path
from jaxrl_sentinel.training.events import Events

Events(Path("events"), 0).add(3, {"reward": 2})
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert shown(tmp_path / "events") == [(3, 2)]
