"""A user's own algorithm may give privileged observations to its value function, and not to its policy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms import privileged
from tests.user_envs import Privileged

pytestmark = pytest.mark.usefixtures("quick_compiles")


def algorithm_with(act):
    class Own(js.Policy):
        def __init__(self, spec, weights):
            self.spec, self.weights = spec, weights

        def initial_carry(self):
            return jnp.zeros(2)

        def act(self, carry, obs, key=None):
            return obs, act(self.spec.without_privileged, carry, obs, self.weights)

    class Mine(js.Algorithm):
        def init_learner(self, key):
            return jnp.zeros((2, self.spec.action_size))

        def policy(self, weights):
            return Own(self.spec, weights)

        def learn(self, weights, batch, keys):
            return weights, {}

    return Mine


SPEC = js.Spec((2,), 3, parts={"privileged_state": (1,), "state": (1,)})


@pytest.mark.parametrize(
    "act",
    [
        lambda hide, carry, obs, weights: jnp.nan_to_num(obs) @ weights,
        lambda hide, carry, obs, weights: (obs @ weights).argmax(),
        lambda hide, carry, obs, weights: (carry + hide(obs)) @ weights,
    ],
    ids=["through weights of zero", "for a discrete action", "through its carry"],
)
def test_a_policy_that_reads_them_is_refused(act):
    with pytest.raises(ValueError, match=r"reads the privileged 'privileged_state'.*without_privileged"):
        privileged.require_unread(algorithm_with(act)(SPEC))


def test_so_is_a_wide_network_whose_outputs_a_change_of_its_weights_could_saturate():
    class Wide(algorithm_with(lambda hide, carry, obs, weights: jnp.tanh(network.apply(weights, obs)))):
        def init_learner(self, key):
            return network.init(key, jnp.zeros(2))

    network = nn.Sequential([nn.Dense(512), nn.relu, nn.Dense(256), nn.relu, nn.Dense(3)])
    with pytest.raises(ValueError, match="reads the privileged"):
        privileged.require_unread(Wide(SPEC))


def test_a_run_is_refused_before_it_writes_and_goes_ahead_with_the_remedy(tmp_path):
    settings = {"steps": 1024, "episode_length": 5, "devices": 1, "run_evals": False, "out": tmp_path / "a"}
    with pytest.raises(ValueError, match="The policy of Mine reads the privileged"):
        js.train(Privileged(), algorithm_with(lambda hide, carry, obs, w: obs @ w), **settings)
    assert not (tmp_path / "a").exists()
    blind = algorithm_with(lambda hide, carry, obs, w: hide(obs + carry) @ w)
    assert js.train(Privileged(), blind, **settings).metrics["updates"] == 1
    assert jax.numpy.array_equal(SPEC.without_privileged(jnp.array([[5.0, 7.0]])), jnp.array([[0, 7]]))
