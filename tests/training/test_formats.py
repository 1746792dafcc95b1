"""Run folders that earlier releases wrote must open, whole. Never regenerate these fixtures."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.cli.main import main
from tests.runs import incident, rows, summary

pytestmark = pytest.mark.usefixtures("quick_compiles")


def unpacked(name, folder):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / name) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def format_1(tmp_path):
    return unpacked("run-format-1.tar.gz", tmp_path) / "format-1"


@pytest.fixture
def each_kind(tmp_path):
    """A run for each algorithm, a host run and a halted one. `expected.json` has that release's actions."""
    return unpacked("runs-of-each-kind-format-1.tar.gz", tmp_path)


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


@pytest.mark.parametrize("kind", ["ppo", "apg", "vtrace", "host"])
def test_each_kind_of_run_acts_and_trains_on_as_its_release_did(kind, each_kind):
    run, expected = each_kind / kind, json.loads((each_kind / "expected.json").read_text())[kind]
    np.testing.assert_allclose(js.load_policy(run)(expected["obs"]), expected["actions"], atol=1e-5)

    before, result = rows(run), js.resume(run, steps=2048)
    assert result.metrics["env_steps"] == 2048 and rows(run)[: len(before)] == before
    if kind != "host":  # whose environments start afresh
        later = result.policy(expected["obs"])
        np.testing.assert_allclose(later, expected["actions_after_2048_steps"], atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "cause"), [("apg", "# the kink"), ("host", "environment"), ("halted", "square made inf")]
)
def test_each_kind_of_incident_is_explained(kind, cause, each_kind, capsys):
    assert main(["explain", str(each_kind / kind)]) == 0
    assert cause in capsys.readouterr().out
