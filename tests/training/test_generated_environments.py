"""Each random environment trains, or gets a message that names the cause. `GENERATED_SEEDS` sets how many."""

import dataclasses
import math
import os
import warnings

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js
from tests.runs import summary

pytestmark = pytest.mark.usefixtures("quick_compiles")

SEEDS = int(os.getenv("GENERATED_SEEDS", "4"))
SHAPES = [(), (1,), (3,), (2, 3), (1, 2, 2), (0,), (8, 8, 1)]
DTYPES = ["float16", "float32", "float64", "int8", "int32", "int64", "uint8", "bool"]


@dataclasses.dataclass
class Entry:
    shape: tuple
    dtype: str
    scale: float

    @classmethod
    def drawn(cls, rng):
        dtype, scale = str(rng.choice(DTYPES)), 10.0 ** rng.uniform(-8, 12)
        if dtype[0] != "f":
            scale = 2 if dtype == "bool" else min(max(scale, 2), np.iinfo(dtype).max, 2**30)
        return cls(SHAPES[rng.integers(len(SHAPES))], dtype, min(scale, 6e4) if dtype == "float16" else scale)

    def of(self, uniform, xp):
        values = xp.floor(uniform * self.scale) if self.dtype[0] != "f" else uniform * self.scale
        return xp.asarray(values).astype(
            self.dtype if xp is np else jax.dtypes.canonicalize_dtype(self.dtype)
        )


class OnDevice(js.Env):
    def __init__(self, entries, actions, discrete, reward):
        self.entries, self.reward = entries, reward
        self.spec = js.Spec(jax.tree.map(lambda x: x.shape, entries), actions, discrete)

    def reset(self, key):
        obs = jax.tree.map(lambda x: x.of(jax.random.uniform(key, x.shape), jnp), self.entries)
        return jax.random.split(key)[0], js.TimeStep(obs)

    def step(self, key, action):
        key, step = self.reset(key)
        return key, step._replace(
            reward=self.reward * action.mean(), terminated=jax.random.uniform(key) < 0.1
        )


class OnHost(gymnasium.Env):
    def __init__(self, entries, actions, discrete, reward):
        def space(x):
            return gymnasium.spaces.Box(0, 1 if x.dtype == "bool" else x.scale, x.shape, x.dtype)

        self.entries, self.reward, spaces = entries, reward, jax.tree.map(space, entries)
        self.observation_space = gymnasium.spaces.Dict(spaces) if isinstance(spaces, dict) else spaces
        self.action_space = (
            gymnasium.spaces.Discrete(actions) if discrete else gymnasium.spaces.Box(-1, 1, (actions,))
        )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return jax.tree.map(lambda x: x.of(self.np_random.random(x.shape), np), self.entries), {}

    def step(self, action):
        return self.reset()[0], self.reward * np.mean(action), self.np_random.random() < 0.1, False, {}


def generated(seed):
    rng = np.random.default_rng(seed)
    entries = {key: Entry.drawn(rng) for key in "abc"[: rng.integers(4)]} or Entry.drawn(rng)
    algo = str(rng.choice(["ppo", "ppo", "vtrace", "sac", "apg"][: 5 - seed % 2]))
    discrete = algo in ("ppo", "vtrace") and rng.random() < 0.5
    env = (OnDevice, OnHost)[seed % 2](
        entries, int(rng.integers(1, 4)), discrete, 10.0 ** rng.uniform(-8, 12)
    )
    settings = {"steps": 64, "num_envs": 4, "policy_hidden_sizes": 4, "value_hidden_sizes": 4, "devices": 1}
    settings |= (
        {"horizon_length": 4, "check_gradient": False}
        if algo == "apg"
        else {"unroll_length": 4, "batch_size": 4}
    )
    settings |= {"ppo": {"num_minibatches": 1}, "sac": {"min_replay_size": 0, "max_replay_size": 64}}.get(
        algo, {}
    )
    return env, settings | {
        "algo": algo,
        "episode_length": 5,
        "num_evals": 1,
        "num_eval_envs": 2,
        "checkpoint_every": "1M",
    }


@pytest.mark.parametrize("seed", range(SEEDS))
def test_it_trains_or_is_told_why_not(seed, tmp_path):
    env, settings = generated(seed)
    entries = jax.tree.leaves(env.entries)
    if not sum(math.prod(entry.shape) for entry in entries):
        with pytest.raises(ValueError, match="observation is empty"):
            js.train(env, out=tmp_path, **settings)
        return
    with warnings.catch_warnings(action="ignore"):
        result = js.train(env, out=tmp_path, **settings)
    assert (summary(tmp_path)["quarantined"], result.metrics["eval/episodes"]) == (0, 2)


def test_a_dictionary_that_mixes_float16_and_int32_keeps_its_values():
    obs = {"count": jnp.int32([70_001]), "half": jnp.float16([0.5])}
    assert js.Spec((2,), 1, parts={"count": (1,), "half": (1,)}).packed(obs).tolist() == [70_001, 0.5]
