"""An episode that goes non-finite counts with what it had earned, and its share is shown beside the mean."""

import json

import jax
import jax.numpy as jnp
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.cli.main import main
from tests.runs import flags, summary
from tests.toys import STEPS

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Doomed(js.Env):
    """Every step earns 1, but in some episodes the fourth is NaN. One observation in 50 is a glitch."""

    spec = js.Spec({"contact": (1,), "x": (1,)}, 1)

    def reset(self, key):
        return (key, 0, jax.random.bernoulli(key)), js.TimeStep({"contact": jnp.zeros(1), "x": jnp.zeros(1)})

    def step(self, state, action):
        (key, luck), time, is_doomed = jax.random.split(state[0]), state[1] + 1, state[2]
        one = jnp.where(is_doomed & (time == 4), jnp.nan, 1.0)
        touch, glitch = jax.random.uniform(luck, (2, 1)) < 0.02
        obs = {"contact": 2000 * touch, "x": jnp.where(glitch, 1e8, action)}
        return (key, time, is_doomed), js.TimeStep(obs, one, metrics={"alive": one})


def test_the_mean_counts_every_episode_and_never_stands_without_the_share(tmp_path, capsys):
    given = flags(steps=2 * STEPS, num_eval_envs=16, max_quarantine_rate=1)
    assert main(["train", "jax", f"{__file__}:Doomed", *given, "--no-diagnose", f"--out={tmp_path}/a"]) == 0
    last = json.loads((tmp_path / "a" / "metrics.jsonl").read_text().splitlines()[-1])
    share = last["eval/nonfinite_episodes"] / 16
    assert 0 < share < 1 and last["eval/episodes"] == 16
    assert last["eval/episode_reward"] == last["eval/episode_alive"] == 3 * share + 20 * (1 - share)
    assert last["eval/nonfinite_share"] == summary(tmp_path / "a")["eval/nonfinite_share"] == share
    assert last["episode/sum_reward"] == 3  # only those have ended

    percent, printed = f"{100 * share:.3g}%", capsys.readouterr()
    assert f"({percent} went non-finite)" in printed.out and percent in printed.err
    assert percent in js.report(tmp_path / "a").read_text()
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "config.toml").write_text("seed = 1")
    assert js.report(tmp_path / "a", tmp_path / "b").read_text().count(f"{percent}") >= 2

    said = {each["topic"]: each["message"] for each in summary(tmp_path / "a")["warnings"]}
    assert (
        "obs['x'][0] spiked to 1e+08" in said["observation_spike"] and "more" not in said["observation_spike"]
    )
