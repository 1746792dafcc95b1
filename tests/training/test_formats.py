"""Run folders that earlier releases wrote must open, whole. Never regenerate these fixtures."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.cli.main import main
from tests.runs import incident, rows, summary

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture
def format_1(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "run-format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "format-1"


def test_format_1_gives_its_policy_and_resumes(format_1):
    np.testing.assert_allclose(
        js.load_policy(format_1)([[-0.5], [0.5]]), [[0.575986], [-0.777534]], atol=1e-5
    )
    digest, before = summary(format_1)["state_digest"], rows(format_1)
    js.resume(format_1)
    assert summary(format_1)["state_digest"] == digest
    assert js.resume(format_1, steps=960).metrics["env_steps"] == 960
    assert rows(format_1)[:-2] == before


def test_format_1_explains_its_incident(format_1):
    assert main(["explain", str(format_1)]) == 0
    assert incident(format_1)["locate"]["origin"]["primitive"] == "sqrt"
