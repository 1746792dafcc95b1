"""What programs written against a release rely on."""

import importlib
import subprocess
import sys

import pytest

import jaxrl_sentinel as js

RELEASED = {
    "": "DivergedError NonFiniteError TrainingFault TrainingStalled assert_is_replicated audit check "
    "debug_nans load_policy locate probe render report resume train",
    ".algorithms.apg": "APG Config",
    ".algorithms.ppo": "PPO Config",
    ".algorithms.vtrace": "VTrace Config",
    ".algorithms.state": "AXIS Proposal State",
    ".envs.base": "Env Spec TimeStep",
    ".envs.brax": "load",
    ".envs.host.pool": "Arrival Pool Task",
    ".sentinel.locate": "locate_progress",
}


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_import_path_works(module):
    found = importlib.import_module(f"jaxrl_sentinel{module}")
    for name in RELEASED[module].split():
        assert getattr(found, name) is getattr(js, name, getattr(found, name))


def test_importing_the_package_leaves_other_peoples_logging_alone():
    program = """
import logging
from absl import logging as absl
import jaxrl_sentinel as js

def levels():
    return [(x.level, x.disabled, x.filters) for x in (logging.getLogger(), absl.get_absl_logger())]

before = levels()
[getattr(js, name) for name in js.__all__]
assert levels() == before
absl.warning("still heard")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and "still heard" in done.stderr, done.stderr
