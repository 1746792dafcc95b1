"""Only Brax's own physics needs MuJoCo 3."""

import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.envs import brax
from jaxrl_sentinel.suites.brax import setup

pytestmark = [
    pytest.mark.skipif(setup.has_own_physics(), reason="MuJoCo 3 is installed"),
    pytest.mark.usefixtures("quick_compiles"),
]


def test_braxs_own_physics_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"does not work with MuJoCo 4.*mjx backend.*mujoco<4"):
        brax.load("inverted_pendulum", "spring")


def test_a_brax_script_trains_a_playground_task(tmp_path):
    registry = pytest.importorskip("mujoco_playground").registry
    from jaxrl_sentinel.compat.brax import ppo

    env = registry.load("PendulumSwingup", config_overrides={"impl": "jax"})
    sizes = {"num_envs": 4, "batch_size": 4, "num_minibatches": 1, "max_devices_per_host": 1}
    _, _, metrics = ppo.train(env, 40, episode_length=5, run_evals=False, out=tmp_path, **sizes)
    assert metrics["env_steps"] == 40 and js.load_policy(tmp_path)([1.0, 0, 0]).shape == (1,)
