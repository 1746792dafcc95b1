"""Everything that acts passes the policy's carry on, and starts it afresh with each episode."""

import numpy as np
import pytest
from PIL import Image, ImageSequence

import jaxrl_sentinel as js
from tests import host_envs, user_algorithms
from tests.runs import rows

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("env", [user_algorithms.Clock, host_envs.Clock], ids=["device", "host"])
def test_a_policy_that_counts_its_steps_always_knows_the_time(env, tmp_path):
    sizes = {"devices": 2, "num_envs": 4, "unroll_length": 7, "steps": 280, "num_evals": 1}
    result = js.train(env, algo=user_algorithms.Watcher, out=tmp_path, checkpoint_every="1M", **sizes)
    assert {row["training/carry_error"] for row in rows(tmp_path)} == {0}
    assert max(row["training/longest"] for row in rows(tmp_path)) >= 4
    assert result.metrics["eval/episode_reward"] == result.metrics["eval/avg_episode_length"] >= 3

    with Image.open(js.render(tmp_path, tmp_path / "episode.gif", env=env)) as film:
        said = [frame.convert("L").getpixel((0, 0)) for frame in ImageSequence.Iterator(film)]
    assert len(said) >= 2 and said == list(range(0, 10 * len(said), 10))

    policy = js.load_policy(tmp_path)
    carry, actions = policy.initial_carry(), []
    for _ in range(3):
        carry, action = policy.act(carry, np.zeros(1))
        actions.append(action[0])
    assert actions == pytest.approx([0, 0.1, 0.2])
    with pytest.raises(TypeError, match="has a memory"):
        policy(np.zeros(1))
