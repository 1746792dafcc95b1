"""Brax environments as a user would write them, sound and unsound."""

import atexit
import multiprocessing
import os
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
from brax import envs


class Reach(envs.Env):
    observation_size, action_size, backend = 1, 1, "none"

    def reset(self, rng):
        x = jax.random.uniform(rng, (1,), minval=-1, maxval=1)
        return envs.State(
            None, x, jnp.zeros(()), jnp.zeros(()), {"distance": jnp.zeros(())}, {"rng": rng, "t": 0}
        )

    def step(self, state, action):
        x = jnp.clip(state.obs + 0.3 * action, -2, 2)
        state.info["rng"], key = jax.random.split(state.info["rng"])
        state.info["t"] += 1
        state.metrics["distance"] = jnp.abs(x[0])
        return state.replace(obs=x, reward=self.reward(x[0], key))

    def reward(self, x, key):
        return -jnp.abs(x)


def make_reach():
    return Reach()


class Buttons(Reach):
    """Discrete: left, stay or right."""

    num_discrete_actions = 3

    def step(self, state, action):
        assert action.shape == () and action.dtype == jnp.int32
        return super().step(state, action - 1.0)


class Flaky(Reach):
    chance = 0.003

    def reward(self, x, key):
        luck = jnp.sqrt(jax.random.uniform(key) - self.chance)  # the NaN
        return luck - jnp.abs(x)


class Broken(Flaky):
    chance = 2.0


class Forbidden(Reach):
    def reward(self, x, key):
        return jnp.where(x < 5, -jnp.inf, x)


class Huge(Reach):
    """Finite rewards whose squares are not."""

    def reward(self, x, key):
        return 1e30 * x


class Kinked(Reach):
    """Every reward is finite. At the fourth step, in this share of the episodes, its derivative is not."""

    chance = 1.0

    def step(self, state, action):
        state = super().step(state, action)
        now = (state.info["t"] == 4) & (jax.random.uniform(state.info["rng"]) < self.chance)
        gap = jnp.where(now, 0.0, 1.0) * (2 + state.obs)
        return state.replace(reward=state.reward - 1e-3 * jnp.linalg.norm(gap))  # the kink


class KinkedInLanes(Kinked):
    """It passes for Brax physics, so it is stepped with the environment axis last."""

    backend, sys = "spring", None


class RarelyKinked(Kinked):
    chance = 0.05


class HiddenNaN(Reach):
    def reset(self, rng):
        state = super().reset(rng)
        return state.replace(info=state.info | {"unused": jnp.zeros(())})

    def step(self, state, action):
        state.info["unused"] = jnp.log(-1 - action[0] ** 2)  # the hidden NaN
        return super().step(state, action)


class Raises(Reach):
    def reward(self, x, key):
        return self.missing_attribute


class GrowsInfo(Reach):
    def step(self, state, action):
        return state.replace(info=state.info | {"late": action})


class NestedObs(Reach):
    def reset(self, rng):
        state = super().reset(rng)
        return state.replace(obs={"state": {"x": state.obs}})


class Privileged(Reach):
    """Only the critic sees the bonus, which the policy can do nothing about."""

    def reset(self, rng):
        state = super().reset(rng)
        bonus = jax.random.uniform(jax.random.fold_in(rng, 1), (1, 1), minval=-2, maxval=2)
        return state.replace(obs={"state": state.obs, "privileged_state": bonus})

    def step(self, state, action):
        bonus, state = (
            state.obs["privileged_state"],
            super().step(state.replace(obs=state.obs["state"]), action),
        )
        return state.replace(
            obs={"state": state.obs, "privileged_state": bonus}, reward=state.reward + bonus[0, 0]
        )


class Linear(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, obs):
        return nn.Dense(self.outputs, name="actor")(obs), nn.Dense(1, name="critic")(obs)[:, 0]


class Levels(Reach):
    """A curriculum: each step raises three counts in `info`. Episodes end after three steps."""

    def __init__(self, rise=1.0, scales={"distance": 1.0, "effort": 0.0}):  # noqa: B006
        self.rise, self.scales = rise, scales

    def reset(self, rng):
        state = super().reset(rng)
        counts = dict.fromkeys(("level", "other", "AutoResetWrapper_preserve_info"), jnp.zeros(()))
        return state.replace(pipeline_state=jnp.zeros(()), info=state.info | counts)

    def step(self, state, action):
        for key in ("level", "other", "AutoResetWrapper_preserve_info"):
            state.info[key] += self.rise
        time = state.pipeline_state + 1
        return super().step(state, action).replace(pipeline_state=time, done=jnp.float32(time >= 3))

    def reward(self, x, key):
        return -self.scales["distance"] * jnp.abs(x) - self.scales["effort"]


class Latent(Reach):
    """A NaN is born in `info` at step 3, and reaches the reward at step 15. `best` is infinite on purpose."""

    def __init__(self, born=3):
        self.born = born

    def reset(self, rng):
        state = super().reset(rng)
        return state.replace(info=state.info | {"wear": jnp.zeros(()), "best": jnp.inf})

    def step(self, state, action):
        state = super().step(state, action)
        state.info["wear"] += jnp.log(jnp.where(state.info["t"] == self.born, -1.0, 1.0))  # the latent NaN
        cost = jnp.where(state.info["t"] >= 15, state.info["wear"], 0.0)
        return state.replace(reward=jnp.minimum(state.reward - cost, state.info["best"]))


class Chatty(Reach):
    """Prints from Python, from below it, and as the process ends. It also ends a child of its own."""

    def __init__(self):
        print("hello")
        os.write(1, b"from a native library\n")
        atexit.register(print, "goodbye")
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))).start()
        time.sleep(0.5)
        child.terminate()


class Stuck(Reach):
    """From its 15th step, an episode waits for a number to grow that never does."""

    def step(self, state, action):
        state = super().step(state, action)
        x = jax.lax.while_loop(lambda x: (state.info["t"] >= 15) & (x < 5), jnp.cos, state.reward)  # the loop
        return state.replace(reward=x)
