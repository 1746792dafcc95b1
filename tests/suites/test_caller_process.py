"""Using a library's environments leaves the caller's process as it was."""

import subprocess
import sys

import pytest

PROGRAM = """
import logging, os, sys, warnings
import gymnasium, jax  # what these two set on import is for their own use
from jaxrl_sentinel.background import Background
from jaxrl_sentinel.suites import base, registry

def state():
    return list(warnings.filters), dict(os.environ), list(logging.root.handlers), logging.root.level

library, name = sys.argv[1:]
suite = registry.find(library)()
before = state()
env = suite.load(name, base.Request()).env
if suite.on_host:
    Background("the actor", lambda: env.open(2, 0, training=True).receive()).result()
assert state() == before, [pair for pair in zip(before, state()) if pair[0] != pair[1]]
"""


@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("envpool", "CartPole-v1"),
        pytest.param("playground", "PendulumSwingup", marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
def test_no_filter_variable_or_handler_is_left_and_no_space_warns(library, name, monkeypatch):
    for variable in ("MPLBACKEND", "MPLCONFIGDIR"):
        monkeypatch.delenv(variable, raising=False)
    done = subprocess.run([sys.executable, "-c", PROGRAM, library, name], capture_output=True, text=True)
    assert done.returncode == 0 and "precision lowered" not in done.stderr, done.stderr
