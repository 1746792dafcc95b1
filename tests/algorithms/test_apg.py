import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from jaxrl_sentinel.algorithms import apg
from jaxrl_sentinel.algorithms.apg import remaining_horizon
from jaxrl_sentinel.algorithms.rollout import split_each
from jaxrl_sentinel.algorithms.state import AXIS
from jaxrl_sentinel.envs import brax
from jaxrl_sentinel.envs.base import Spec, TimeStep
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.rl.gradients import clip_by_global_norm
from jaxrl_sentinel.suites.brax.adapter import Options
from jaxrl_sentinel.training.devices import REPLICATED, SPLIT, STATE, mesh_of
from tests.toys import Constant, Point, assert_close, on_devices, train_steps

pytestmark = pytest.mark.usefixtures("quick_compiles")

SMALL = {"num_envs": 8, "horizon_length": 6, "policy_hidden_sizes": (8,), "value_hidden_sizes": (8,)}


def small_apg(env, episode_length=20, **changes):
    return apg.APG(env, apg.Config(**SMALL | changes), episode_length)


def one_step(algorithm, count=2, prepare=lambda state: state):
    return on_devices(algorithm.step, count)(prepare(jax.jit(algorithm.init)(jax.random.key(0))))


def gradients_of(algorithm):
    """A function from a state to each environment's loss and gradient."""

    def gradients(learner, local):
        rollout, found = algorithm.gradients(learner, local)
        return rollout.losses, found.of_params

    return on_devices(gradients, 1, (REPLICATED, SPLIT), SPLIT)


def with_policy(learner, params):
    return learner._replace(params=learner.params | {"policy": params})


@pytest.mark.long
def test_the_gradient_matches_central_differences_on_reacher_in_float64():
    with jax.enable_x64(True):
        env = brax.load("reacher", "spring", Options(dtype="float64"))
        algorithm = small_apg(env, episode_length=5, num_envs=2, float64=True, terminal_value=True)
        state, gradients = jax.jit(algorithm.init)(jax.random.key(0)), gradients_of(algorithm)
        flat, unravel = ravel_pytree(state.learner.params["policy"])
        rng = np.random.default_rng(0)
        flat += 0.3 * rng.normal(size=flat.shape)  # a policy that reacts, so that the closed loop counts

        def at(point):
            return gradients(with_policy(state.learner, unravel(point)), state.local)

        exact = jax.vmap(lambda one: ravel_pytree(one)[0])(at(flat)[1])
        assert exact.dtype == np.float64
        for direction in rng.normal(size=(4, len(flat))):
            slope = (at(flat + 1e-6 * direction)[0] - at(flat - 1e-6 * direction)[0]) / 2e-6
            np.testing.assert_allclose(exact @ direction, slope, rtol=1e-6)


def test_the_gradient_matches_a_naive_loop_through_resets_and_terminal_values():
    class Edge(Point):
        def observe(self, state):
            state, step = super().observe(state)
            return state, step._replace(terminated=(state["t"] == 2) & (state["x"] > 0))

    algorithm = small_apg(Edge(), 4, num_envs=4, discounting=0.8, reward_scaling=2, terminal_value=True)
    state = jax.jit(algorithm.init)(jax.random.key(1))
    learner, (episodes, keys, *_), env = state.learner, state.local, algorithm.envs.env
    action_keys, reset_keys = (split_each(each, 6) for each in split_each(keys, 2))
    endings = set()

    def loss(params, i):
        def apply(obs):
            return algorithm.agent.apply(with_policy(learner, params).params, learner.normalizer, obs)

        inner, obs, limit = jax.tree.map(lambda x: x[i], (episodes.state, episodes.obs, episodes.limit))
        total, age = 0, 0
        for t in range(6):
            inner, step = env.step(inner, jnp.tanh(apply(obs)[0].sample(action_keys[t, i])))
            obs, total, age = step.obs, total + 0.8**age * 2 * step.reward, age + 1
            if not step.terminated and (age == limit or t == 5):
                total += 0.8**age * apply(obs)[1]
            if step.terminated or age == limit:
                endings.add(bool(step.terminated))
                inner, first = env.reset(reset_keys[t, i])
                obs, age, limit = first.obs, 0, 4
        return -total / 6

    expected = [jax.value_and_grad(loss)(learner.params["policy"], i) for i in range(4)]
    assert endings == {True, False}
    assert_close(
        gradients_of(algorithm)(learner, state.local), jax.tree.map(lambda *x: jnp.stack(x), *expected), 1e-5
    )


@pytest.mark.long
def test_four_devices_give_the_update_of_one_under_shard_map_and_pmap():
    algorithm = small_apg(Point(), terminal_value=True, max_grad_norm=0.5)
    algorithm.optimizer = optax.sgd(0.1)  # Adam would hide a gradient of the wrong size
    state = jax.jit(algorithm.init)(jax.random.key(0))
    expected, update = on_devices(algorithm.step, 1)(state)
    assert update.applied and update.metrics["update_norm"] > 1e-3

    specs = {"in_specs": (STATE,), "out_specs": (STATE, REPLICATED), "check_vma": True}
    actual, same = jax.jit(jax.shard_map(algorithm.step, mesh=mesh_of(jax.devices()), **specs))(state)
    assert_close((actual, same.metrics), (expected, update.metrics), 1e-5)

    stacked = jax.tree.map(lambda x: jnp.stack([x] * 4), state.replicated)
    stacked = stacked._replace(local=jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), state.local))
    actual, _ = jax.pmap(algorithm.step, AXIS)(stacked)
    assert_close(jax.tree.map(lambda x: x[3], actual.replicated), expected.replicated, 1e-5)


@dataclasses.dataclass
class Linear:
    """The state is multiplied by `factor` and the action is added. The reward is `slope` times the state."""

    factor: float = 1.0
    spec = Spec((1,), 1)

    def reset(self, key):
        state = {"x": jnp.float32(0), "slope": jnp.float32(1), "kink": jnp.float32(1)}
        return state, TimeStep(jnp.zeros(1), jnp.float32(0), jnp.bool(False), {})

    def step(self, state, action):
        x = self.factor * state["x"] + action[0]
        reward = state["slope"] * x + jnp.sqrt(state["kink"] + 0 * x)
        return state | {"x": x}, TimeStep(jnp.zeros(1), reward, jnp.bool(False), {})


def setting(**values):
    def prepare(state):
        episodes = state.local.episodes
        inner = episodes.state | {name: jnp.float32(rows) for name, rows in values.items()}
        episodes = episodes._replace(state=inner, limit=jnp.full_like(episodes.limit, 1000))
        return state._replace(local=state.local._replace(episodes=episodes))

    return prepare


def test_unsound_environments_are_set_aside_and_huge_gradients_are_clipped():
    algorithm = small_apg(Linear(), max_grad_norm=1e-3)
    algorithm.optimizer = optax.sgd(1.0)
    start, step = jax.jit(algorithm.init)(jax.random.key(0)), on_devices(algorithm.step, 2)
    local = setting()(start).local
    own = gradients_of(algorithm)(start.learner, local._replace(keys=split_each(local.keys, 3)[1]))[1]
    own = np.asarray(jax.vmap(lambda one: ravel_pytree(one)[0])(own))
    units = own / np.linalg.norm(own, axis=1, keepdims=True)

    def moved(state):
        return ravel_pytree(start.learner.params)[0] - ravel_pytree(state.learner.params)[0]

    # A NaN derivative in environment 1, a NaN reward in 6, and in 2 a gradient whose square overflows.
    state, update = step(setting(kink=[1, 0, 1, 1, 1, 1, -1, 1], slope=[1, 1, 1e30, 1, 1, 1, 1, 1])(start))
    assert update.applied and not update.left_out["dropped"].ok
    assert (int(state.counters.left_out["dropped"]), int(state.counters.quarantined)) == (1, 1)
    np.testing.assert_allclose(moved(state), 1e-3 * units[[0, 2, 3, 4, 5, 7]].mean(0), atol=1e-7)
    assert update.metrics["grad_norm_max"] == pytest.approx(1e30 * np.linalg.norm(own[2]), rel=1e-4)

    assert step(setting(kink=[0, 0, 1, 1, 1, 1, 1, 1])(start))[1].applied
    state, update = step(setting(kink=[0, 0, 0, 1, 1, 1, 1, 1])(start))
    assert not update.applied and not moved(state).any()
    assert update.after.report().leaves[0].path.startswith("['gradients']")


def test_the_gradient_is_logged_against_the_horizon_and_explosion_is_warned_of():
    algorithm = small_apg(Linear(1.5), horizon_length=64, discounting=0.9)
    _, update = one_step(algorithm, prepare=setting())
    for horizon in (1, 2, 16, 64):
        expected = sum((1.5 * 0.9) ** k for k in range(horizon))
        assert update.metrics[f"grad_at_horizon_{horizon}"] == pytest.approx(expected, rel=1e-3)
    assert update.applied and update.metrics["safe_horizon"] == 16
    assert "--horizon-length 16" in algorithm.warnings(update.metrics)["explodes"]


@pytest.mark.parametrize(
    "sizes",
    [np.arange(1, 1001) ** 4.0, np.repeat([0, 1.0], 50), np.repeat([1e-9, 1e9], 50), np.ones(1)],
    ids=["polynomial", "delayed", "one jump", "one step"],
)
def test_growth_that_is_not_exponential_is_safe(sizes):
    assert apg.growth_metrics(jnp.float32(sizes))["safe_horizon"] == len(sizes)


def test_nan_derivatives_at_random_times_are_not_taken_for_growth():
    spoiled_from = np.random.default_rng(0).integers(-100, 32, size=16)
    gradients = np.where(np.arange(32)[:, None] < spoiled_from, np.nan, 0.5)[..., None]

    def profile(gradients):
        return apg.growth_profile(gradients, remaining_horizon(jnp.zeros((32, 16), bool)), jnp.ones(16, bool))

    np.testing.assert_allclose(on_devices(profile, 1, REPLICATED, REPLICATED)(gradients), 0.5, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "exponents"), [("float32", range(0, 38)), ("float64", range(0, 308, 7))])
def test_clipping_keeps_the_direction_of_any_finite_gradient(dtype, exponents):
    with jax.enable_x64(True):
        huge = jnp.array([[3 * 10.0**n, -4 * 10.0**n] for n in exponents], dtype)
        clipped, _ = jax.vmap(lambda gradient: clip_by_global_norm(gradient, 1.0))(huge)
    np.testing.assert_allclose(clipped, [[0.6, -0.8]] * len(huge), rtol=1e-6)


def test_an_action_reaches_to_the_end_of_its_episode_or_rollout():
    assert remaining_horizon(jnp.array([[0, 0, 1, 1, 0, 0]], bool).T).T.tolist() == [[3, 2, 1, 1, 2, 1]]


class Stairs(Point):
    def observe(self, state):
        state, step = super().observe(state)
        return state, step._replace(reward=jnp.round(4 * step.reward))


@pytest.mark.parametrize(
    ("env", "why"), [(Constant(False), "is constant"), (Stairs(), "has no derivative with")]
)
def test_a_gradient_of_zero_is_explained(env, why):
    algorithm = small_apg(env)
    assert why in algorithm.warnings(one_step(algorithm)[1].metrics)["zero"]


def test_a_terminal_value_teaches_what_lies_beyond_the_horizon():
    class Delayed(Point):
        """The reward is for where the point was before the action, so one step alone has no gradient."""

        def step(self, state, action):
            after, step = super().step(state, action)
            return after, step._replace(reward=-jnp.square(state["x"]), terminated=jnp.bool(False))

    changes = {"horizon_length": 1, "num_envs": 64, "discounting": 0.8, "learning_rate": 1e-2}
    algorithm = small_apg(Delayed(), 8, terminal_value=True, **changes)
    left, right = algorithm.policy(train_steps(algorithm, 300).learner)([[-0.8, 0.2], [0.8, 0.2]])
    assert left > 0.5 and right < -0.5


def test_memory_grows_only_by_the_stored_states():
    class Costly(Linear):
        def step(self, state, action):
            return super().step(state, jnp.sin(jnp.sin(action * jnp.arange(4096))).mean(keepdims=True))

    def scratch(horizon):
        algorithm = small_apg(Costly(), horizon_length=horizon)
        state = jax.eval_shape(algorithm.init, jax.random.key(0))
        return on_devices(algorithm.step, 1).lower(state).compile().memory_analysis().temp_size_in_bytes

    # Keeping one intermediate array would take 4,096 floats for each step of each environment.
    assert (scratch(64) - scratch(8)) / (56 * SMALL["num_envs"]) < 1024


def test_what_cannot_be_differentiated_is_refused():
    class Buttons(Point):
        spec = Spec((2,), 3, discrete=True)

    with pytest.raises(UsageError, match="continuous actions"):
        small_apg(Buttons())
    with pytest.raises(UsageError, match="enable_x64"):
        small_apg(Point(), float64=True)
