"""The step needs no device axis, and gives the same result under each way of mapping it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js
from tests.toys import Point, assert_close, small_ppo, train_steps

pytestmark = pytest.mark.usefixtures("quick_compiles")

SIZES = {"num_envs": 8, "policy_hidden_sizes": 8}
ALGORITHMS = {
    "ppo": lambda: small_ppo(Point()),
    "apg": lambda: js.APG(Point(), js.APG.Config(horizon_length=4, **SIZES), 20),
    "vtrace": lambda: js.VTrace(Point(), js.VTrace.Config(batch_size=8, value_hidden_sizes=8, **SIZES), 20),
}
KEY = jax.random.key(0)


def row(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


def after_an_update(algorithm, key):
    return algorithm.step(algorithm.init(key))[0].learner


@pytest.mark.long
@pytest.mark.parametrize("make", ALGORITHMS.values(), ids=ALGORITHMS)
def test_plain_jit_and_vmap_over_the_device_axis_agree(make):
    algorithm = make()
    alone = jax.jit(after_an_update, static_argnums=0)(algorithm, KEY)
    shared = jax.jit(jax.vmap(lambda: after_an_update(algorithm, KEY), axis_name=js.AXIS, axis_size=2))()
    assert_close(row(shared, 1), alone, 1e-4)


def test_vmap_over_seeds_and_learning_rates_gives_separate_runs():
    def train(seed, rate):
        return after_an_update(small_ppo(Point(), learning_rate=rate), jax.random.key(seed))

    seeds, rates = jnp.array([0, 1, 1]), jnp.array([1e-2, 1e-2, 0.0])
    runs = jax.jit(jax.vmap(train))(seeds, rates)
    assert_close(row(runs, 0), train_steps(small_ppo(Point(), learning_rate=1e-2), 1).learner, 1e-4)
    untrained = jax.jit(small_ppo(Point()).init)(jax.random.key(1)).learner.params
    assert_close(row(runs, 2).params, untrained, 1e-6)
    kernels = runs.params["policy"]["hidden_0"]["kernel"]
    assert not np.allclose(kernels[1], kernels[0]) and not np.allclose(kernels[1], kernels[2])


def test_pmap_of_init_shares_the_environments_out_and_a_wrong_share_is_refused():
    algorithm, keys = small_ppo(Point()), jax.random.split(KEY, 4)
    state, whole = jax.pmap(algorithm.init, js.AXIS)(keys), jax.jit(algorithm.init)(keys[0])
    assert_close(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), state.local), whole.local, 1e-6)
    assert_close(row(state.learner, 3), whole.learner, 1e-6)

    with pytest.raises(ValueError, match=r"jax.pmap\(algorithm.init, axis_name=js.AXIS\)"):
        jax.pmap(algorithm.step, js.AXIS)(jax.pmap(algorithm.init)(keys))
