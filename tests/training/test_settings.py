import codecs
import dataclasses
import itertools

import numpy as np
import pytest

from jaxrl_sentinel.algorithms import ppo
from jaxrl_sentinel.algorithms.config import Layout
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites.brax import presets as brax_presets
from jaxrl_sentinel.suites.brax.suite import BUNDLED
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.resolving import resolve
from jaxrl_sentinel.training.settings import config_file
from jaxrl_sentinel.training.settings.config import Settings
from jaxrl_sentinel.training.settings.schedule import Schedule
from tests import runs


@pytest.mark.parametrize("text", ["10M", "10m", "1e7", "10_000_000", "10000k", "0.01B", 1e7, np.int64(10**7)])
def test_ways_to_write_a_number(text):
    assert Settings.parse({"steps": text}).run.steps == 10_000_000


def test_numbers_are_exact_and_layers_can_be_written_in_several_ways():
    assert Settings.parse({"steps": "4.1M"}).run.steps == 4_100_000
    assert Settings.parse({"steps": 2**53 + 1}).run.steps == 2**53 + 1
    for layers in ("8,4", "8 4", "[8, 4]", [8, 4], (8, "4")):
        assert ppo.Config(policy_hidden_sizes=layers).policy_hidden_sizes == (8, 4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"steps": "ten"}, "steps must be a number such as"),
        ({"steps": "1,5M"}, "steps must be a number"),
        ({"steps": True}, "steps must be a number"),
        ({"steps": 1.5}, "whole number"),
        ({"steps": 0}, "above 0"),
        ({"steps": "1e400"}, "at most"),
        ({"seed": -1}, "at least 0"),
        ({"learning_rate": float("nan")}, "learning_rate must be a number"),
        ({"discounting": 1.01}, "discounting must be at most 1"),
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"on_fault": "skp"}, "Did you mean 'skip'"),
        ({"algo": "dqn"}, "Choose from: apg, ppo, sac, vtrace"),
        ({"debug_nans": "maybe"}, "true or false"),
        ({"backend": 3}, "backend must be non-empty text"),
        ({"value_hidden_sizes": "64,0"}, "value_hidden_sizes must be above 0"),
        ({"num_envs": 6}, r"num_envs \(6\) must be divisible by the 4 devices"),
        ({"num_envs": 12, "batch_size": 5}, r"divisible by num_envs \(12\)"),
        ({"num_envs": 4, "batch_size": 1, "unroll_length": 3}, r"\(1 × 3\) steps must be divisible"),
        ({"devices": 5}, "JAX has 4"),
    ],
)
def test_bad_settings_name_the_cause(values, message):
    with pytest.raises(UsageError, match=message):
        resolve(values)


def test_what_the_user_gives_beats_the_preset():
    assert resolve({"env": "humanoidstandup"}).suite.config.backend == "positional"
    chosen = resolve({"env": "humanoidstandup", "backend": "spring", "steps": 1000, "num_envs": 100})
    assert (chosen.suite.config.backend, chosen.run.checkpoint_every, chosen.algorithm.num_envs) == (
        "spring",
        100,
        100,
    )
    assert Settings.parse(chosen.to_dict()).to_dict() == chosen.to_dict()


def test_humanoidstandups_horizon_and_reward_scale_follow_the_action_repeat_which_is_announced():
    held, each = (resolve({"env": "humanoidstandup", "action_repeat": n}) for n in (None, 1))
    assert held.algorithm.discounting == pytest.approx(each.algorithm.discounting**8)
    assert held.algorithm.reward_scaling == pytest.approx(each.algorithm.reward_scaling / 8)
    assert "for 8 steps" in brax_presets.notes("humanoidstandup", held.run.action_repeat)[0]
    assert not brax_presets.notes("humanoidstandup", 1) and not brax_presets.notes("ant", 8)
    assert resolve({"env": "humanoidstandup", "algo": "vtrace"}).run.action_repeat == 1


@pytest.mark.parametrize(("length", "episodes"), [(50, 128), (200, 80), (1000, 16), (5000, 16)])
def test_an_evaluation_plays_more_episodes_if_they_are_short(length, episodes):
    given = {"env": "fast", "episode_length": length}
    assert resolve(given).run.num_eval_envs == episodes
    assert resolve(given | {"num_eval_envs": 3}).run.num_eval_envs == 3


def test_a_default_that_a_config_derives_follows_the_preset():
    class Warmed(ppo.PPO):
        @dataclasses.dataclass(frozen=True)
        class Config(ppo.Config):
            warmup: int | None = None

            def __post_init__(self):
                super().__post_init__()
                object.__setattr__(self, "warmup", self.warmup or 10 * self.num_envs)

    config = resolve({"env": "ant", "algo": Warmed, "preset": "accelerator"}).algorithm
    assert config.warmup == 10 * config.num_envs != 10 * ppo.Config().num_envs


def test_the_accelerator_preset_for_humanoidstandup_is_braxs():
    settings = runs.preset({"env": "humanoidstandup"}, accelerator=True).to_dict()
    names = "steps num_envs unroll_length num_minibatches batch_size num_updates_per_batch".split()
    assert [settings[name] for name in names] == [100_000_000, 2048, 15, 32, 1024, 8]
    names = "discounting learning_rate entropy_cost reward_scaling".split()
    assert [settings[name] for name in names] == [0.97, 6e-4, 0.01, 0.1]


def test_every_preset_fits_any_number_of_devices():
    for env, accelerator, count in itertools.product(
        [*BUNDLED, "own.py:Env"], (False, True), (1, 2, 6, 8, 10, 13, 96)
    ):
        preset = runs.preset({"env": env}, accelerator).algorithm
        fitted = preset.fit(Layout(count), fixed=())
        assert fitted.num_envs % count == 0 and 0.7 < fitted.steps_per_update / preset.steps_per_update < 1.3
        assert fitted == preset or count not in (1, 2, 8)


TEXT = '# café\nsteps = "10M"\nlearning-rate = 3e-4\n'


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.replace(" =", "\N{NO-BREAK SPACE}=").encode(),
        TEXT.encode("cp1252"),
    ],
    ids=["BOM and CRLF", "UTF-16", "pasted from a page", "Windows-1252"],
)
def test_config_files_as_people_save_them(tmp_path, data):
    (tmp_path / "c.toml").write_bytes(data)
    assert config_file.read(tmp_path / "c.toml") == {"steps": "10M", "learning_rate": 3e-4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps = 10M", "line 1.*need quotes"),
        ("[ppo]\nseed = 1", r"section \[ppo\]"),
        ("a-b = 1\na_b = 2", "twice"),
        pytest.param("# padding\n" * 10**5, "too large", id="huge"),
        pytest.param("a = " + "[" * 10**4, "too deeply", id="nested"),
        pytest.param("a = " + "9" * 10**4, "not valid TOML", id="digits"),
    ],
)
def test_broken_config_files(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        config_file.read(tmp_path / "c.toml")


def test_a_containers_quota_limits_the_cores(tmp_path):
    (tmp_path / "one").write_text("50000 100000\n")
    (tmp_path / "free").write_text("max 100000\n")
    assert devices.usable_cores(tmp_path / "one") == 1
    assert devices.usable_cores(tmp_path / "free") == devices.usable_cores(tmp_path / "absent")


@pytest.mark.parametrize("seed", range(20))
def test_the_schedule_pauses_exactly_where_something_is_due(seed):
    schedule = Schedule(*(int(n) for n in np.random.default_rng(seed).integers(1, [40, 10, 100, 12])))
    evaluations = [n for n in range(schedule.total + 1) if schedule.evaluates(n)]
    assert len(evaluations) == min(schedule.num_evals, schedule.total + 1)
    due = [n for n in range(1, schedule.total + 1) if schedule.evaluates(n) or schedule.saves(n)]
    assert [schedule.next_pause(n) for n in [0, *due[:-1]]] == due
