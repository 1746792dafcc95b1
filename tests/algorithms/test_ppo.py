import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax

from jaxrl_sentinel.algorithms import descent, ppo
from jaxrl_sentinel.algorithms.ppo import Samples, clipped_objective, stray
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.algorithms.state import AXIS
from jaxrl_sentinel.rl.distributions import Categorical
from jaxrl_sentinel.rl.statistics import Counter
from jaxrl_sentinel.training.devices import BATCH, REPLICATED, SPLIT, STATE, mesh_of
from tests.toys import SMALL, STEPS, Constant, Point, assert_close, on_devices, small_ppo, train_steps

pytestmark = pytest.mark.usefixtures("quick_compiles")


def fixed_batch(seed=0):
    """Each device's share has its own scale and its own number of valid steps."""
    rng, shape = np.random.default_rng(seed), (6, 16)
    scale = np.repeat(np.float32([1, 5, 0.2, 20]), 4)

    def normal(*extra):
        return rng.normal(size=shape + extra).astype(np.float32)

    ended = rng.random((2, *shape)) < 0.15
    valid = rng.random(shape) < np.repeat([1, 0.9, 0.5, 0.8], 4)
    return Batch(
        normal(2) * scale[:, None], normal(1), normal() * 0.1 - 1, normal() * scale, normal(2), *ended, valid
    )


def learned(algorithm, count, batch):
    def update(learner, batch, keys):
        after, found = algorithm.learn(learner, batch, keys)
        return after, found.metrics

    state = jax.jit(algorithm.init)(jax.random.key(0))
    return on_devices(update, count, (REPLICATED, BATCH, SPLIT), REPLICATED)(
        state.learner, batch, state.local.keys
    )


@pytest.mark.parametrize("optimizer", [optax.adam(1e-2), optax.sgd(0.1)], ids=["adam", "sgd"])
def test_on_a_fixed_batch_four_devices_equal_one(optimizer):
    # Adam hides a gradient of the wrong size; plain descent does not.
    algorithm = small_ppo(Point(), max_grad_norm=5)
    algorithm.optimizer = optimizer
    one = learned(algorithm, 1, fixed_batch())
    assert_close(learned(algorithm, 4, fixed_batch()), one, 1e-4)
    assert one[1]["update_norm"] > 0.01


@pytest.mark.parametrize("times", [[], [2], [5], [0, 3]])
def test_the_value_after_a_step_is_that_of_the_observation_that_it_led_to(times):
    algorithm, batch, truncated = small_ppo(Point()), fixed_batch(), np.zeros((6, 16), bool)
    truncated[times, ::3] = truncated[4, 1] = True
    unbroken = np.concatenate([batch.obs[1:], batch.next_obs_tail[-1:]])
    next_obs = np.where(truncated[..., None], batch.next_obs_tail, unbroken)
    params, _, normalizer = algorithm.init_learner(jax.random.key(0))
    for flags in (truncated, truncated & False):  # a subclass may have edited the batch
        batch = batch._replace(next_obs_tail=next_obs, truncated=flags, terminated=truncated & False)
        found = jax.jit(algorithm.policy_and_values)(params, normalizer, batch)[2]
        assert_close(found, algorithm.agent.apply(params, normalizer, next_obs)[1], 1e-5)


def test_invalid_steps_influence_nothing():
    batch, other = fixed_batch(0), fixed_batch(1)
    noisy = batch._replace(
        obs=np.where(batch.valid[..., None], batch.obs, other.obs),
        reward=np.where(batch.valid, batch.reward, 1e3),
    )
    # As in a rollout, the valid step before an invalid one ends its episode.
    ends = batch.truncated | ~np.roll(batch.valid, -1, axis=0)
    algorithm = small_ppo(Point())
    assert_close(*(learned(algorithm, 2, b._replace(truncated=ends)) for b in (noisy, batch)), 1e-6)


@pytest.mark.parametrize("check_vma", [False, True])
def test_pmap_and_shard_map_give_the_same_step(check_vma):
    algorithm = small_ppo(Point(), max_grad_norm=100)
    algorithm.optimizer = optax.sgd(0.1)
    state = jax.jit(algorithm.init)(jax.random.key(0))
    specs = {"in_specs": (STATE,), "out_specs": (STATE, REPLICATED), "check_vma": check_vma}
    expected, update = jax.jit(jax.shard_map(algorithm.step, mesh=mesh_of(jax.devices()), **specs))(state)

    stacked = jax.tree.map(lambda x: jnp.stack([x] * 4), state.replicated)
    stacked = stacked._replace(local=jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), state.local))
    actual, updates = jax.pmap(algorithm.step, AXIS)(stacked)

    assert update.applied and updates.applied.all()
    assert_close(jax.tree.map(lambda x: x[3], actual.replicated), expected.replicated, 1e-6)
    assert_close(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), actual.local), expected.local, 1e-6)


def test_whole_steps_do_not_depend_on_the_number_of_devices():
    algorithm = small_ppo(Point())
    assert_close(train_steps(algorithm, 3, count=4), train_steps(algorithm, 3, count=1), 1e-4)


def test_gradients_are_averaged_and_then_clipped():
    def descend(slopes):
        optimizer, rows = optax.sgd(1.0), jnp.zeros((1, 1), int)
        start = (jnp.zeros(2), optimizer.init(jnp.zeros(2)))
        return descent.descend(lambda w, s: (w @ s[0], {}), optimizer, 1.0, start, slopes, rows)[0][0]

    # The mean is (3, 4). Clipping first would give about (0, 0.04).
    slopes = jnp.array([[103.0, 4], [-97, 4]])
    np.testing.assert_allclose(on_devices(descend, 2, (SPLIT,), REPLICATED)(slopes), [-0.6, -0.8], rtol=1e-6)


@pytest.mark.parametrize(
    ("length", "envs", "count"), [(240, 8, 32), (6, 16, 4), (5, 6, 3), (1, 4, 4), (7, 3, 1)]
)
def test_minibatches_use_every_transition_once(length, envs, count):
    first, second = (
        descent.minibatch_indices(jax.random.split(jax.random.key(seed), envs), length, count)
        for seed in (0, 1)
    )
    assert first.shape[0] == count
    assert sorted(first.ravel().tolist()) == list(range(length * envs))
    assert (first != second).any()


def test_the_loss_matches_rlax():
    rng = np.random.default_rng(0)
    logits, old_logits = rng.normal(size=(2, 50, 3)).astype(np.float32)
    action, (advantage, value, target) = rng.integers(3, size=50), rng.normal(size=(3, 50)).astype(np.float32)
    old = Categorical(old_logits).log_prob(action)
    config = ppo.Config(clipping_epsilon=0.2, vf_coefficient=0.7, entropy_cost=0.05)
    total, _ = clipped_objective(
        config, Categorical(logits), value, Samples(None, action, old, advantage, target, np.ones(50))
    )
    ratio = rlax.categorical_importance_sampling_ratios(logits, old_logits, action)
    expected = (
        rlax.clipped_surrogate_pg_loss(ratio, advantage, 0.2)
        + 0.7 * rlax.l2_loss(value, target).mean()
        + 0.05 * rlax.entropy_loss(logits, jnp.ones(50))
    )
    np.testing.assert_allclose(total, expected, rtol=1e-5)


def test_only_a_ratio_that_has_halved_or_doubled_is_pulled_back():
    ratios = np.float32([1e-30, 0.25, 0.51, 1, 1.99, 4])
    samples = Samples(None, np.zeros(6, int), np.log(0.5 / ratios), None, None, np.ones(6))
    slopes = jax.grad(lambda logits: stray(Categorical(logits), samples))(jnp.zeros((6, 2)))[:, 0]
    assert np.sign(slopes).tolist() == [-1, -1, 0, 0, 0, 1] and slopes[0] > slopes[1]


def test_a_value_functions_large_gradient_does_not_shorten_the_policys_step():
    def descend(slopes):
        optimizer, params = optax.sgd(1.0), {"policy": 0.0, "value": 0.0}

        def loss(params, slopes):
            return params["policy"] * slopes[0] + params["value"] * slopes[1], {}

        end, found = descent.descend_once(loss, optimizer, 1.0, (params, optimizer.init(params)), slopes)
        return end[0], found.metrics["grad_norm"]

    params, norm = on_devices(descend, 1, (REPLICATED,), REPLICATED)(jnp.array([0.5, 1e4]))
    np.testing.assert_allclose([params["policy"], params["value"], norm], [-0.5, -1, 1e4], rtol=1e-6)


@pytest.mark.parametrize(("terminates", "true_value"), [(True, 1), (False, 1 / (1 - 0.8))])
def test_values_bootstrap_at_a_time_limit_and_not_at_a_termination(terminates, true_value):
    algorithm = small_ppo(Constant(terminates), episode_length=2, discounting=0.8, learning_rate=2e-2)
    learner = train_steps(algorithm, 80).learner
    _, value = algorithm.agent.apply(learner.params, learner.normalizer, jnp.zeros(1))
    assert value == pytest.approx(true_value, rel=0.02)


def test_the_policy_learns_to_head_for_the_origin():
    algorithm = small_ppo(Point(), learning_rate=1e-2)
    left, right = algorithm.policy(train_steps(algorithm, 60).learner)([[-0.8, 0.5], [0.8, 0.5]])
    assert left > 0.8 and right < -0.8


def test_step_counts_pass_32_bits():
    algorithm = small_ppo(Point())
    state = jax.jit(algorithm.init)(jax.random.key(0))
    for start in (2**31 - 1, 2**32 - 1):
        late = state._replace(counters=state.counters._replace(env_steps=Counter.of(start)))
        assert int(on_devices(algorithm.step, 2)(late)[0].counters.env_steps) == start + STEPS


@pytest.mark.parametrize("x64", [False, True])
def test_master_weights_are_float32(x64):
    class Half(Point):
        def observe(self, state):
            state, step = super().observe(state)
            return state, step._replace(obs=step.obs.astype(jnp.float16), reward=jnp.float32(step.reward))

    algorithm = small_ppo(Half())
    with jax.enable_x64(x64):
        state = jax.eval_shape(algorithm.init, jax.random.key(0))
        after, _ = jax.eval_shape(on_devices(algorithm.step, 2), state)
    assert {x.dtype for x in jax.tree.leaves(after.learner.params)} == {jnp.dtype("float32")}
    assert jax.tree.map(lambda x: x.dtype, after) == jax.tree.map(lambda x: x.dtype, state)


def test_the_quarantine_rate_counts_episodes_that_staggering_cut_short():
    class Rare(Constant):
        def reset(self, key):
            return jax.random.uniform(key) < 0.03, super().reset(key)[1]

        def step(self, doomed, action):
            return doomed, super().step(doomed, action)[1]._replace(reward=jnp.where(doomed, jnp.nan, 1))

    algorithm = small_ppo(Rare(terminates=False), episode_length=20, num_envs=2048, batch_size=512)
    counters = train_steps(algorithm, 1).counters
    assert int(counters.quarantined) > 50 and counters.quarantine_rate < 0.2


def test_the_learning_rate_falls_to_a_tenth_and_stays_there():
    rate = ppo.Config(**SMALL, learning_rate=1.0, decay_steps=10 * STEPS).schedule(8)
    # An update takes eight optimiser steps.
    np.testing.assert_allclose(
        [rate(8 * updates) for updates in (0, 5, 10, 99)], [1, 0.55, 0.1, 0.1], rtol=1e-6
    )
