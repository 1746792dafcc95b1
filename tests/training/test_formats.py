"""Run folders that earlier releases wrote must open, whole. Never regenerate these fixtures."""

import json
import tarfile
import tomllib
from pathlib import Path

import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.training.storage.format_1 import migrated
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


@pytest.fixture
def of_0dae0ad(tmp_path):
    """Recurrent PPO, SAC, and a network of the user's. Some of the observations are far enough to clip."""
    return unpacked("runs-of-0dae0ad.tar.gz", tmp_path)


@pytest.mark.parametrize(
    ("release", "kind"),
    [("each_kind", kind) for kind in ("ppo", "apg", "vtrace", "host")]
    + [("of_0dae0ad", kind) for kind in ("ppo", "sac", "own")],
)
def test_each_kind_of_run_acts_as_its_release_did_and_trains_on(release, kind, request):
    folder = request.getfixturevalue(release)
    run, expected = folder / kind, json.loads((folder / "expected.json").read_text())[kind]

    def actions(policy, obs=expected["obs"]):
        return policy.act(policy.initial_carry(), np.float32(obs))[1]

    np.testing.assert_allclose(actions(js.load_policy(run)), expected["actions"], atol=1e-5)
    before, result = rows(run), js.resume(run, steps=2048)
    assert result.metrics["env_steps"] == 2048 and rows(run)[: len(before)] == before
    if (release, kind) == ("each_kind", "apg"):  # the others have since changed how they learn
        np.testing.assert_allclose(actions(result.policy), expected["actions_after_2048_steps"], atol=1e-4)
    later = js.load_policy(run)
    assert summary(run)["format_version"] == 2 and "clip_spikes" not in (run / "config.toml").read_text()
    np.testing.assert_array_equal(actions(later), actions(result.policy))
    np.testing.assert_array_equal(actions(later, [[1e3]]), actions(later, [[1e6]]))  # both are clipped


def test_an_earlier_config_file_starts_a_run_with_todays_defaults(of_0dae0ad, capsys):
    command = ["train", "brax", "fast", f"--config={of_0dae0ad}/sac/config.toml", "--dry-run", "--json"]
    assert main(command) == 0
    settings = json.loads(capsys.readouterr().out)
    assert settings["max_replay_size"] == 512 and not settings.keys() & {"observation_clip", "clip_spikes"}


def test_an_earlier_atari_run_keeps_its_clipped_rewards():
    stored = {"library": "envpool", "env": "Pong-v5", "env_config": {"frame_skip": 2}}
    frames, vectors = ({"spec": {"observation_dtype": name}} for name in ("uint8", "float32"))
    assert migrated(stored, frames)["env_config"] == {"reward_clip": True, "frame_skip": 2}
    assert migrated(stored | {"env": "Ant-v5"}, vectors)["env_config"] == {"frame_skip": 2}
    assert migrated(stored, frames | {"format_version": 2}) == stored


def test_an_earlier_sac_run_with_plain_critics_keeps_them(of_0dae0ad):
    stored = tomllib.loads((of_0dae0ad / "sac" / "config.toml").read_text()) | {"q_network_layer_norm": False}
    for algo in ("sac", "mine.py:Subclass"):
        config = js.SAC.Config.pick(migrated(stored | {"algo": algo}, {}))
        assert (config.has_batch_norm, config.pessimism, config.tau) == (False, 1, 0.005)
    assert "q_network_batch_norm" not in migrated({"algo": "ppo"}, {})


def test_a_run_whose_summary_is_lost_still_tells_its_format():
    assert migrated({"algo": "ppo", "run_evals": True, "clip_spikes": True}, {})["observation_clip"] == 10
    assert "observation_clip" not in migrated({"algo": "ppo", "run_evals": True}, {})


@pytest.mark.parametrize(
    ("kind", "cause"), [("apg", "# the kink"), ("host", "environment"), ("halted", "square made inf")]
)
def test_each_kind_of_incident_is_explained(kind, cause, each_kind, capsys):
    assert main(["explain", str(each_kind / kind)]) == 0
    assert cause in capsys.readouterr().out
