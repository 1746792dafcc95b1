"""An algorithm learns from the very rewards and observations that there were, so PPO's first ratio is 1."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms import rollout
from jaxrl_sentinel.algorithms.axis import call_mapped
from tests.toys import SMALL

pytestmark = pytest.mark.usefixtures("quick_compiles")

SIZES = {"policy_hidden_sizes": 8, "value_hidden_sizes": 8, "num_envs": 16}
ONE_MINIBATCH = SMALL | {"batch_size": 16, "num_minibatches": 1, "num_updates_per_batch": 1}


class Rough(js.Env):
    """Its sensors drift, and now and then read a force or a glitch. It has prizes, and it blows up."""

    spec = js.Spec((3,), 1)

    def reset(self, key):
        return (key, 0.0), js.TimeStep(jnp.zeros(3))

    def step(self, state, action):
        (key, luck), time = jax.random.split(state[0]), state[1] + 1
        force, glitch, prize, broken = jax.random.uniform(luck, (4,)) < 0.02
        obs = jnp.stack([time, jnp.where(force, 3000, action[0]), jnp.where(glitch, 1e30, action[0])])
        return (key, time), js.TimeStep(jnp.where(broken, jnp.nan, obs), jnp.where(prize, 1e30, action[0]))


def updates(algorithm, count=4):
    run = functools.partial(jax.lax.scan, lambda state, _: algorithm.step(state), length=count)
    state, records = jax.jit(lambda key: run(algorithm.init(key)))(jax.random.key(0))
    assert records.applied.all() and int(state.counters.quarantined) > 0
    return records.metrics


class WithRatio:
    """Reports the largest log-ratio that the loss sees."""

    def loss(self, params, normalizer, samples):
        total, metrics = super().loss(params, normalizer, samples)
        if isinstance(samples, js.Batch):
            distribution, used = self.policy_and_values(params, normalizer, samples)[0], samples.valid
        else:
            distribution, used = self.outputs(params, normalizer, samples)[0], samples.weight > 0
        log_ratio = jnp.where(used, distribution.log_prob(samples.sample) - samples.log_prob, 0)
        return total, metrics | {"log_ratio": jnp.abs(log_ratio).max(), "used": used.mean()}


def brax_ppo():
    from jaxrl_sentinel.compat.brax.algorithms import BraxPPO

    return BraxPPO


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (lambda: js.PPO, ONE_MINIBATCH),
        (
            lambda: js.PPO,
            ONE_MINIBATCH | {"network": "gru", "normalize_rewards": True, "observation_clip": 10},
        ),
        (lambda: js.VTrace, SIZES | {"batch_size": 16, "unroll_length": 6}),
        (brax_ppo, ONE_MINIBATCH | {"max_grad_norm": np.inf}),
        (brax_ppo, ONE_MINIBATCH | {"max_grad_norm": np.inf, "normalize_observations": False}),
    ],
    ids=["ppo", "recurrent, clipped", "vtrace", "brax's", "brax's, raw"],
)
def test_the_first_minibatchs_ratio_is_one(kind, settings):
    base = kind()
    metrics = updates(type("Watched", (WithRatio, base), {})(Rough(), base.Config(**settings), 20))
    assert metrics["log_ratio"].max() < 1e-4 and metrics["used"].min() > 0.8


def test_sac_learns_from_the_observations_that_it_acted_on():
    class Watched(js.SAC):
        def learn(self, learner, batch, keys):
            distribution, _ = self.agent.apply(learner.params, learner.normalizer, batch.obs)
            log_ratio = jnp.where(batch.valid, distribution.log_prob(batch.sample) - batch.log_prob, 0)
            newest = jax.vmap(lambda ring, end: jnp.roll(ring, -end, 0)[-len(batch.obs) :], out_axes=1)
            gap = jnp.abs(newest(batch.buffer.ring.obs, batch.buffer.position) - batch.obs).max()
            learner, found = super().learn(learner, batch, keys)
            return learner, found._replace(metrics={"log_ratio": jnp.abs(log_ratio).max(), "gap": gap})

    config = js.SAC.Config(**SIZES, unroll_length=6, batch_size=64, min_replay_size=0, max_replay_size=960)
    metrics = updates(Watched(Rough(), config, 20))
    assert metrics["log_ratio"].max() < 1e-4 and not metrics["gap"].any()


def test_apg_differentiates_the_actions_that_the_policy_takes():
    apg = js.APG(Rough(), js.APG.Config(**SIZES, horizon_length=6, action_noise=0), 20)

    def gap(state):
        steps = apg.gradients(state.learner, state.local)[0].steps
        return jnp.abs(apg.policy(state.learner)(steps.obs) - steps.sample).max()

    state = jax.jit(apg.init)(jax.random.key(0))
    assert jax.jit(functools.partial(call_mapped, gap))(state) < 0.005  # the least spread is 0.001


def test_where_nothing_breaks_an_algorithm_is_given_every_value_as_it_was():
    class Finite(Rough):
        def step(self, state, action):
            state, step = super().step(state, action)
            return state, step._replace(obs=jnp.nan_to_num(step.obs))

    ppo = js.PPO(Finite(), js.PPO.Config(**SMALL), 20)

    def both(state):
        _, experience = rollout.collect(ppo.envs, ppo.policy(state.learner), state.local, 16)
        return experience.batch, ppo.quarantined(experience, state.counters)

    given, learned = jax.jit(lambda key: call_mapped(both, ppo.init(key)))(jax.random.key(0))
    assert given.reward.max() == given.obs.max() == np.float32(1e30)
    jax.tree.map(np.testing.assert_array_equal, learned, given)
