import sys

import gymnasium
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.suites.gymnasium.pool import GymnasiumTask

OBS = np.zeros(2, np.float32)


class Scripted(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Discrete(2)
    first, later = (OBS, {}), (OBS, 0, False, False, {})

    def reset(self, seed=None, options=None):
        return self.first

    def step(self, action):
        return self.later


class FourValues(Scripted):
    later = OBS, 0, False, {}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"later": FourValues.later}, r"step must return \(observation, reward, .* not 4 values"),
        ({"later": None}, "step must return .* not None"),
        ({"first": OBS}, r"reset must return \(observation, info\), not an array of shape \(2,\)"),
        ({"first": (0.5, 0.5)}, "reset must give a dictionary for `info`"),
        ({"first": (np.zeros(3), {})}, r"reset gives an array of shape \(3,\) for obs, but .* \(2,\)"),
        ({"later": (0.0, 0, False, False, {})}, "step gives 0.0 for obs"),
        ({"later": (OBS, None, False, False, {})}, "one number for `reward`, not None"),
        ({"later": (OBS, OBS, False, False, {})}, "one number for `reward`, not an array"),
        ({"later": (OBS, 0, "no", False, {})}, "True or False for `terminated`"),
        ({"observation_space": gymnasium.spaces.Dict(x=Scripted.observation_space)}, r"with \['x'\] for obs"),
        ({"reset": lambda self: (OBS, {})}, "first reset and step of Mine failed: TypeError.*seed"),
        ({"__init__": lambda self: sys.exit(0)}, "Making Mine failed: SystemExit: 0"),
    ],
)
def test_a_broken_rule_is_named_and_leaves_no_folder(mistake, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        js.train(type("Mine", (Scripted,), mistake), out=tmp_path / "run", episode_length=5)
    assert not (tmp_path / "run").exists()


def test_what_trains_although_it_bends_the_rules_is_accepted():
    loose = {"first": ([5, 5], None), "later": (np.zeros(2), 1, np.array([False]), None, None)}
    assert GymnasiumTask(type("Loose", (Scripted,), loose), 5, False).spec.observation_shape == (2,)


def test_a_broken_rule_is_named_for_a_registered_id_and_in_a_subprocess(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Old-v0", FourValues, max_episode_steps=5)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    for env, subprocesses in ((spec.id, False), (f"{__file__}:FourValues", True)):
        with pytest.raises(ValueError, match=r"FourValues\.step must return"):
            GymnasiumTask(env, None, subprocesses)
