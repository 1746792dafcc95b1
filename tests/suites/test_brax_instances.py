from brax import envs

import jaxrl_sentinel as js
from tests.user_algorithms import Reinforce


def test_an_instance_that_takes_a_backend_and_does_not_keep_it_trains(tmp_path):
    env = envs.get_environment("fast")
    assert not hasattr(env, "backend")
    run = js.train(
        env, algo=Reinforce, devices=2, steps=1024, episode_length=10, num_evals=1, out=tmp_path / "run"
    )
    assert run.policy is not None
