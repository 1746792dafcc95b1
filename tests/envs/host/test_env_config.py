"""`env_config` reaches the constructors of EnvPool and Gymnasium."""

import contextlib

import numpy as np
import pytest

from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites.envpool import EnvPoolTask
from jaxrl_sentinel.suites.gymnasium.pool import GymnasiumTask
from tests import host_envs


def after_a_step(pool, action):
    with contextlib.closing(pool):
        pool.send(pool.receive().env_id, np.array([action]), np.zeros(1, bool))
        return pool.receive()


@pytest.mark.filterwarnings("ignore:.*latest versioned environment")
@pytest.mark.parametrize("name", ["FrozenLake-v1", "FrozenLake", "gymnasium.envs:FrozenLake-v1"])
def test_a_registered_id_is_configured_and_keeps_its_own_keywords(name):
    task = GymnasiumTask(name, None, False, {"desc": ["SG", "HH"], "is_slippery": False})
    assert task.config.items() >= {"is_slippery": False, "map_name": "4x4", "render_mode": None}.items()
    arrival = after_a_step(task.open(1, 0, training=False), action=2)
    assert arrival.obs.tolist() == [[0, 1, 0, 0]] and arrival.reward == 1


def test_a_subprocess_gets_the_config_and_packs_its_observations():
    task = GymnasiumTask(f"{host_envs.__file__}:Panel", None, True, {"pay.right": 5, "pay.wrong": 5})
    arrival = after_a_step(task.open(1, 0, training=True), action=0)
    assert arrival.reward == 5 and arrival.obs[0, 3:].tolist() == [0.5, 0, 1, 0, 0, 1, 0, 1, 7]


@pytest.mark.parametrize("training", [True, False])
def test_envpool_is_configured_and_records_what_it_runs_with(training):
    task = EnvPoolTask("FrozenLake-v1", 1, None, {"size": 8})
    assert task.config.items() >= {"size": 8, "max_episode_steps": 1, "reward_threshold": 0.7}.items()
    arrival = after_a_step(task.open(1, 0, training), action=3)
    assert arrival.obs.shape == (1, 64) and arrival.truncated


@pytest.mark.parametrize(
    ("env", "config", "message"),
    [
        ("FrozenLake-v1", {"slippery": False}, "Did you mean 'is_slippery'"),
        ("FrozenLake", {"slippery": False}, "Did you mean 'is_slippery'"),
        ("FrozenLake-v1", {"map_name": "9x9"}, "Making FrozenLake-v1 failed: KeyError"),
        ("FrozenLake-v1", {"max_episode_steps": 5}, "Set episode_length"),
        ("gymnasium.envs:FrozenLak-v1", {}, "Did you mean 'FrozenLake-v1'"),
        (host_envs.Panel, {"pay.rihgt": 1}, "Did you mean 'pay.right'"),
        (host_envs.Panel(), {"overheats": 1}, "already made"),
    ],
)
def test_a_bad_config_for_gymnasium_is_refused(env, config, message):
    with pytest.raises(UsageError, match=message):
        GymnasiumTask(env, None, False, config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"frameskip": 2}, "Did you mean 'frame_skip'"),
        ({"frame_skip": 2.5}, "same type as 5, not 2.5"),
        ({"seed": 1}, "because the trainer does"),
        ({"max_episode_steps": 5}, "Set episode_length"),
    ],
)
def test_a_bad_config_for_envpool_is_refused(config, message):
    with pytest.raises(UsageError, match=message):
        EnvPoolTask("Ant-v4", None, None, config)
