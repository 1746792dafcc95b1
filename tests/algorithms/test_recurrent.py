import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms import rollout
from jaxrl_sentinel.algorithms.axis import call_mapped
from tests.toys import SMALL, Point, assert_close, small_ppo, train_steps

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Recall(js.Env):
    """Shows a bit, then two blanks, and pays for the bit at the end."""

    spec = js.Spec(observation_shape=(1,), action_size=2, discrete=True)

    def reset(self, key):
        bit = jax.random.randint(key, (), 0, 2)
        return (bit, 0), js.TimeStep(jnp.ones(1) * (2 * bit - 1))

    def step(self, state, action):
        bit, time = state
        return (bit, time + 1), js.TimeStep(jnp.zeros(1), (time == 2) & (action == bit), time == 2)


class RecallOnHost(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.time = self.np_random.integers(2), 0
        return np.float32([2 * self.bit - 1]), {}

    def step(self, action):
        self.time += 1
        return (
            np.zeros(1, np.float32),
            float(self.time == 3 and action == self.bit),
            self.time == 3,
            False,
            {},
        )


class Flaky(Point):
    def step(self, state, action):
        """A large action makes the state wild, and the step after that NaN."""
        after, step = super().step(state, action)
        x = jnp.where(state["x"] > 1e6, jnp.nan, jnp.where(action[0] > 0.8, 1e9, after["x"]))
        return after | {"x": x}, step._replace(obs=step.obs.at[0].set(x), terminated=False)


class Average(nn.Module):
    """A recurrent network of a user's own."""

    outputs: int

    def setup(self):
        self.head = nn.Dense(self.outputs + 1)

    def initial_carry(self):
        return {"mean": jnp.ones(2)}

    def encode(self, obs):
        return obs

    def remember(self, carry, features):
        mean = (carry["mean"] + features) / 2
        return {"mean": mean}, mean

    def decode(self, features, memory):
        heads = self.head(memory)
        return heads[:, 1:], heads[:, 0]


@pytest.mark.parametrize(("network", "length"), [("lstm", 12), (Average, 12), (Average, 4)])
def test_learning_sees_the_memory_that_acting_had_through_ends_and_quarantine(network, length):
    ppo = small_ppo(Flaky(), episode_length=4, network=network, rnn_size=5)
    state = jax.jit(ppo.init)(jax.random.key(0))
    learner, policy = state.learner, ppo.policy(state.learner)

    @jax.jit
    def collected():
        def quarantined():
            return ppo.quarantined(rollout.collect(ppo.envs, policy, state.local, length)[1], state.counters)

        batch = call_mapped(quarantined)
        distribution, *values = ppo.policy_and_values(learner.params, learner.normalizer, batch)
        return batch, distribution.log_prob(batch.sample), *values

    batch, *found = jax.device_get(collected())
    assert 0.5 < batch.valid.mean() < 1 and batch.truncated.any()
    step = jax.jit(lambda carry, obs: ppo.agent.step(learner.params, learner.normalizer, carry, obs))
    for env in range(SMALL["num_envs"]):
        carry = policy.initial_carry()
        for at in ((t, env) for t in range(length)):
            carry, _, value = step(carry, batch.obs[at])
            if batch.valid[at]:
                expected = batch.log_prob[at], value, step(carry, batch.next_obs_tail[at])[2]
                np.testing.assert_allclose([x[at] for x in found], expected, atol=1e-5)
            carry = policy.initial_carry() if batch.ended[at] else carry


def test_on_the_host_a_time_limit_is_bootstrapped_with_the_memory_of_its_own_episode():
    ppo = js.PPO(Point.spec, js.PPO.Config(network=Average, normalize_observations=False))
    learner, obs = ppo.init_learner(jax.random.key(0)), jnp.arange(10.0).reshape(5, 1, 2)
    flags = np.array([[0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 0, 1]], bool)[..., None]  # step 2 is the reset
    recorded = {"mean": jnp.ones((4, 1, 2)) * flags[2][..., None]}
    batch = js.Batch(obs[:-1], None, None, None, obs[-1:], *flags, recorded)

    def value_after(*steps):
        carry = {"mean": jnp.ones(2)}
        for t in steps:
            carry, _, value = ppo.agent.step(learner.params, learner.normalizer, carry, obs[t, 0])
        return value

    next_values = ppo.policy_and_values(learner.params, learner.normalizer, batch)[2][:, 0]
    np.testing.assert_allclose(next_values[1::2], [value_after(0, 1, 2), value_after(3, 4)], rtol=1e-5)


def test_minibatches_are_whole_trajectories_on_any_number_of_devices():
    class Checked(js.PPO):
        def loss(self, params, normalizer, samples):
            assert samples.obs.shape[0] == SMALL["unroll_length"]
            follows = jnp.isclose(jnp.diff(samples.obs[..., 1], axis=0), 0.1, atol=1e-5) | samples.restart[1:]
            total, metrics = super().loss(params, normalizer, samples)
            return jnp.where(follows.all(), total, jnp.nan), metrics

    ppo = small_ppo(Point(), 5, Checked, network="gru", rnn_size=4, batch_size=8)  # two trajectories in a row
    one, four = (train_steps(ppo, 2, count) for count in (1, 4))
    assert int(four.counters.skipped) == 0
    assert_close(four, one, 1e-4)


@pytest.mark.parametrize(
    ("env", "algo", "network"),
    [pytest.param(Recall, "vtrace", "lstm", marks=pytest.mark.long), (RecallOnHost, "ppo", "gru")],
    ids=["device", "host"],
)
def test_a_recurrent_policy_learns_to_recall_and_loads_with_its_carry(env, algo, network, tmp_path):
    sizes = {"policy_hidden_sizes": 8, "value_hidden_sizes": 8, "rnn_size": 8, "num_envs": 16, "devices": 1}
    sizes |= {"unroll_length": 8, "batch_size": 16 if algo == "vtrace" else 2, "checkpoint_every": "1M"}
    settings = {"steps": 12_000, "num_evals": 1, "learning_rate": 0.02, "reward_scaling": 1} | sizes
    assert js.train(env, algo, network=network, out=tmp_path, **settings).metrics["eval/episode_reward"] == 1

    policy = js.load_policy(tmp_path)
    carry = policy.initial_carry()
    for obs in [[[-1.0], [1.0]], [[0.0], [0.0]], [[0.0], [0.0]]]:
        carry, actions = policy.act(carry, obs)
    assert actions.tolist() == [0, 1]
    with pytest.raises(TypeError, match="has a memory"):
        policy([0.0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "apg"}, "APG cannot use the gru network"),
        ({"algo": "sac"}, "SAC cannot use the gru network"),
        ({"network": "nature-lstm"}, "nature-lstm network needs images"),
        ({"batch_size": 2, "num_envs": 8, "devices": 4}, r"whole trajectories, so batch_size \(2\)"),
    ],
)
def test_what_cannot_have_a_memory_is_refused(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        js.train(Point(), out=tmp_path / "run", **{"network": "gru"} | settings)
    assert not (tmp_path / "run").exists()
