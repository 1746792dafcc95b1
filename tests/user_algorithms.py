"""Algorithms, policies and pure-JAX environments as a user would write them, from the public names alone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_sentinel as js


class Target(js.Env):
    """The best action is 0.5, whatever is observed."""

    spec = js.Spec(observation_shape=(1,), action_size=1)

    def reset(self, key):
        return key, js.TimeStep(jnp.zeros(1))

    def step(self, key, action):
        key, luck = jax.random.split(key)
        return key, js.TimeStep(jnp.zeros(1), self.reward(action[0], jax.random.uniform(luck)))

    def reward(self, action, luck):
        return -jnp.square(action - 0.5)


class FlakyTarget(Target):
    def reward(self, action, luck):
        return super().reward(action, luck) + 0 * jnp.log(luck - 0.002)  # the unlucky log


class Noisy(js.Policy):
    def __init__(self, mean):
        self.mean = mean

    def act(self, carry, obs, key=None):
        return carry, self.mean + (0 if key is None else 0.3 * jax.random.normal(key, self.mean.shape))


class Reinforce(js.Algorithm):
    """Learns one constant action."""

    @dataclasses.dataclass(frozen=True)
    class Config(js.Algorithm.Config):
        step_size: float = js.setting(2.0, "How far each update moves the action.")

    def init_learner(self, key):
        return {"mean": jnp.zeros(self.spec.action_size)}

    def policy(self, learner):
        return Noisy(learner["mean"])

    def learn(self, learner, batch, keys):
        loss, gradient = jax.value_and_grad(self.loss)(learner["mean"], batch)
        return {"mean": learner["mean"] - self.config.step_size * self.average(gradient)}, {"loss": loss}

    def loss(self, mean, batch):
        return jnp.mean(batch.valid * batch.reward * jnp.square(batch.sample - mean).sum(-1)) / 2

    def average(self, gradient):
        return jax.lax.pmean(gradient, js.AXIS)


class Kinked(Reinforce):
    def loss(self, mean, batch):
        return super().loss(mean, batch) + jnp.linalg.norm(mean)  # the kink


class Unaveraged(Reinforce):
    def average(self, gradient):
        return gradient


class Clock(js.Env):
    """Pays 1 for an action that tells the time, in tenths. Episodes last 3 to 6 steps."""

    spec = js.Spec(observation_shape=(1,), action_size=1)

    def reset(self, key):
        return (0, jax.random.randint(key, (), 3, 7), 0.0), js.TimeStep(jnp.zeros(1))

    def step(self, state, action):
        time, length, _ = state
        right = jnp.abs(action[0] - time / 10) < 1e-3
        step = js.TimeStep(jnp.ones(1) * (time + 1), right, time + 1 == length)
        return (time + 1, length, action[0]), step

    def render(self, state):
        return np.full((2, 2, 3), round(float(state[2]) * 100), np.uint8)


class Counting(js.Policy):
    """Tells the time without looking at it."""

    def initial_carry(self):
        return {"steps": 0}

    def act(self, carry, obs, key=None):
        return {"steps": carry["steps"] + 1}, jnp.ones(1) * carry["steps"] / 10


class Watcher(js.Algorithm):
    """Learns nothing, and reports whether the recorded carry is the observed time."""

    def init_learner(self, key):
        return jnp.zeros(())

    def policy(self, learner):
        return Counting()

    def learn(self, learner, batch, keys):
        error = batch.valid * (batch.carry["steps"] - batch.obs[..., 0])
        return learner, {"carry_error": jnp.abs(error).max(), "longest": batch.carry["steps"].max()}
