import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax

from jaxrl_sentinel.algorithms import ppo, vtrace
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.algorithms.state import AXIS
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.host.trajectories import Trajectories
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.networks import ImpalaResNet, NatureCNN
from jaxrl_sentinel.rl.distributions import Categorical
from jaxrl_sentinel.training.devices import BATCH, REPLICATED, STATE
from tests.toys import Point, assert_close, on_devices, train_steps

pytestmark = pytest.mark.usefixtures("quick_compiles")

SMALL = {
    "num_envs": 8,
    "batch_size": 8,
    "unroll_length": 5,
    "policy_hidden_sizes": 8,
    "value_hidden_sizes": 8,
}


def test_the_gradient_of_the_loss_matches_rlax():
    rng = np.random.default_rng(0)
    logits, old_logits = rng.normal(size=(2, 9, 3)).astype(np.float32)
    values, rewards = rng.normal(size=10).astype(np.float32), rng.normal(size=9).astype(np.float32)
    actions, terminated, ones = rng.integers(3, size=9), np.arange(9) == 4, np.ones(9)
    config = vtrace.Config(
        batch_size=1, unroll_length=9, discounting=0.9, entropy_cost=0.1, vf_coefficient=0.7
    )
    log_prob = Categorical(old_logits).log_prob(actions)
    batch = Batch(None, actions, log_prob, rewards, None, terminated, ones < 0, ones > 0)

    def theirs(logits, values):
        ratios = rlax.categorical_importance_sampling_ratios(logits, old_logits, actions)
        traced = rlax.vtrace_td_error_and_advantage(
            values[:-1], values[1:], rewards, 0.9 * ~terminated, ratios
        )
        mean = rlax.policy_gradient_loss(logits, actions, traced.pg_advantage, ones)
        return 9 * (mean + 0.7 * rlax.l2_loss(traced.errors).mean() + 0.1 * rlax.entropy_loss(logits, ones))

    def ours(logits, values):
        return vtrace.actor_critic_loss(config, Categorical(logits), values[:-1], values[1:], batch)[0]

    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(logits, values) for f in (ours, theirs)), 1e-5)


def test_on_a_batch_from_the_host_four_devices_equal_one_and_pmap_agrees():
    algorithm = vtrace.VTrace(Point.spec, vtrace.Config(**SMALL, max_grad_norm=1e6))
    algorithm.optimizer = optax.sgd(0.01)
    rng, state = np.random.default_rng(0), jax.jit(algorithm.init)(jax.random.key(0))
    batch = Trajectories.blank(Point.spec, 5, 8)
    for field in (batch.obs, batch.sample, batch.log_prob, batch.reward):
        field[:] = rng.normal(size=field.shape)
    batch.usable[:], batch.terminated[:] = (
        rng.random((5, 8)) < np.linspace(0.4, 1, 8),
        rng.random((5, 8)) < 0.2,
    )
    batch.lag[:] = rng.integers(3, size=(5, 8))
    expected, update = on_devices(algorithm.step, 1, (STATE, BATCH), (STATE, REPLICATED))(state, batch)
    assert update.metrics["update_norm"] > 0.01
    assert update.metrics["policy_lag"] == pytest.approx(batch.lag[batch.usable].mean())

    stacked = jax.tree.map(lambda x: jnp.stack([x] * 4), state.replicated)
    stacked = stacked._replace(local=jax.tree.map(lambda x: x.reshape(4, -1), state.local))
    shares = jax.tree.map(lambda x: np.stack(np.split(x, 4, axis=1)), batch)
    actual, updates = jax.tree.map(lambda x: x[3], jax.pmap(algorithm.step, AXIS)(stacked, shares))
    assert_close((actual.replicated, updates.metrics), (expected.replicated, update.metrics), 1e-5)


def test_it_learns_on_the_device_too():
    config = vtrace.Config(**SMALL | {"num_envs": 64, "batch_size": 64}, learning_rate=1e-2, discounting=0.8)
    algorithm = vtrace.VTrace(Point(), config, episode_length=10)
    left, right = algorithm.policy(train_steps(algorithm, 600).learner)([[-0.8, 0.5], [0.8, 0.5]])
    assert left > 0.8 and right < -0.8


@pytest.mark.parametrize(
    ("shape", "dtype", "torso"),
    [
        ((4, 84, 84), "uint8", NatureCNN),
        ((96, 96, 3), "float32", NatureCNN),
        ((84, 84), "uint8", NatureCNN),
        ((10, 10, 4), "float32", ImpalaResNet),
        ((128,), "uint8", None),
        ((10, 17), "float32", None),
    ],
)
def test_the_observations_shape_chooses_the_network(shape, dtype, torso):
    assert getattr(ppo.Config().agent(Spec(shape, 6, True, dtype)).network, "torso", None) is torso


@pytest.mark.parametrize(("network", "weights"), [("nature", 1_687_719), ("impala", 1_091_031)])
def test_the_networks_have_their_published_sizes_and_compute_in_bfloat16(network, weights):
    # Counted from the layers that the papers give, for Pong's six actions.
    agent = ppo.Config(network=network, bfloat16=True).agent(Spec((4, 84, 84), 6, True, "uint8"))
    params, normalizer = jax.eval_shape(agent.init, jax.random.key(0))
    assert sum(x.size for x in jax.tree.leaves(params)) == weights
    assert {x.dtype.name for x in jax.tree.leaves(params)} == {"float32"}
    program = jax.jit(agent.apply).lower(params, normalizer, np.zeros((2, 4, 84, 84), np.uint8))
    convolutions = [line for line in program.as_text().splitlines() if "stablehlo.convolution" in line]
    assert len(convolutions) == (3 if network == "nature" else 15)
    assert all(line.endswith("xbf16>") for line in convolutions)
    assert {x.dtype.name for x in jax.tree.leaves(program.out_info)} == {"float32"}


def test_a_network_that_does_not_fit_the_observations_is_refused():
    with pytest.raises(UsageError, match="at least 36 × 36"):
        ppo.Config(network="nature").agent(Spec((20, 20, 3), 2))
    with pytest.raises(UsageError, match="needs images, not"):
        ppo.Config(network="impala").agent(Point.spec)
