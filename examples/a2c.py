"""A whole algorithm: advantage actor-critic, for continuous actions. Run this file, or name its class:

jaxrl-sentinel train brax inverted_pendulum --algo examples/a2c.py:A2C --learning-rate 1e-3
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from jax.scipy.stats import norm

import jaxrl_sentinel as js


class Network(nn.Module):
    spec: js.Spec

    @nn.compact
    def __call__(self, obs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        size, seen = self.spec.action_size, self.spec.without_privileged(obs)  # the value may read them
        mean = nn.Dense(size, kernel_init=nn.initializers.zeros)(nn.tanh(nn.Dense(64)(seen)))
        log_std = self.param("log_std", nn.initializers.constant(-1.0), size)
        return mean, jnp.exp(log_std), nn.Dense(1)(nn.tanh(nn.Dense(64)(obs)))[..., 0]


class Gaussian(js.Policy):
    def __init__(self, spec: js.Spec, learner: TrainState) -> None:
        self.spec, self.learner = spec, learner

    def act(self, carry: Any, obs: jax.Array, key: jax.Array | None = None) -> Any:
        return self.act_with_log_prob(carry, obs, key)[:2]

    def act_with_log_prob(self, carry: Any, obs: jax.Array, key: jax.Array | None = None) -> Any:
        mean, std, _ = self.learner.apply_fn(self.learner.params, obs)
        sample = mean if key is None else mean + std * jax.random.normal(key, mean.shape)
        return carry, self.spec.scaled(sample.clip(-1, 1)), sample, norm.logpdf(sample, mean, std).sum(-1)


class A2C(js.Algorithm):
    @dataclasses.dataclass(frozen=True)
    class Config(js.Algorithm.Config):  # which has num_envs and unroll_length
        learning_rate: float = js.setting(3e-3, "Adam's step size.")
        discounting: float = js.setting(0.97, "The discount.", high=1)

    def init_learner(self, key: jax.Array) -> TrainState:
        network, optimizer = Network(self.spec), optax.adam(self.config.learning_rate)
        params = network.init(key, jnp.zeros(self.spec.observation_shape))
        return TrainState.create(apply_fn=network.apply, params=params, tx=optimizer)

    def policy(self, learner: TrainState) -> js.Policy:
        return Gaussian(self.spec, learner)

    def learn(self, learner: TrainState, batch: js.Batch, keys: jax.Array) -> tuple[TrainState, dict]:
        def look_back(later: jax.Array, step: Any) -> Any:  # n-step returns, scaled to the size of a reward
            reward, next_value, terminated, ended = step
            future = jnp.where(terminated, 0, jnp.where(ended, next_value, later))
            now = (1 - self.config.discounting) * reward + self.config.discounting * future
            return now, now

        next_values = learner.apply_fn(learner.params, batch.next_obs)[2]
        steps = batch.reward, next_values, batch.terminated, batch.ended
        returns = jax.lax.scan(look_back, next_values[-1], steps, reverse=True)[1]

        def loss(params: Any) -> jax.Array:
            mean, std, value = learner.apply_fn(params, batch.obs)
            log_prob, advantage = norm.logpdf(batch.sample, mean, std).sum(-1), returns - value
            return jnp.mean(batch.valid * (0.5 * advantage**2 - jax.lax.stop_gradient(advantage) * log_prob))

        total, gradients = jax.value_and_grad(loss)(learner.params)
        return learner.apply_gradients(grads=jax.lax.pmean(gradients, js.AXIS)), {"loss": total}


if __name__ == "__main__":
    result = js.train("inverted_pendulum", algo=A2C, steps="300k", episode_length=200)
    print(f"return {result.metrics['eval/episode_reward']:.0f}")
