"""Dictionary observations, randomised physics, Playground, and a user's own network and optimiser."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from brax import envs as brax_envs

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms import ppo
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.envs import brax
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites.base import Request
from jaxrl_sentinel.suites.brax.adapter import Options
from jaxrl_sentinel.suites.playground import Playground
from tests import user_envs
from tests.runs import TINY, USER_ENVS, summary
from tests.toys import STEPS

pytestmark = pytest.mark.usefixtures("quick_compiles")

BRIEF = TINY | {"num_evals": 1, "checkpoint_every": "1M"}


def test_a_dictionary_is_learned_from_and_only_the_critic_sees_what_is_privileged(tmp_path):
    settings = BRIEF | {
        "steps": "60k",
        "num_envs": 64,
        "batch_size": 32,
        "learning_rate": 1e-2,
        "discounting": 0.5,
    }
    result = js.train(user_envs.Privileged, out=tmp_path, **settings)
    learner = result.state.learner
    assert result.metrics["eval/episode_distance"] < 1.5  # standing still gives about 10
    policy, positions = jax.jit(js.load_policy(tmp_path)), np.float32([[-0.8], [0.8]])
    left, right = actions = policy({"state": positions})
    assert left > 0 > right
    np.testing.assert_array_equal(
        policy({"state": positions, "privileged_state": np.ones((2, 1, 1))}), actions
    )
    with pytest.raises(ValueError, match=r"lacks \['state'\]"):
        policy({"privileged_state": np.ones((1, 1))})

    spec = brax.load(user_envs.Privileged).spec
    obs = spec.packed({"state": np.zeros((2, 1)), "privileged_state": np.float32([[[-1]], [[1]]])})
    agent = ppo.Config(policy_hidden_sizes=8, value_hidden_sizes=8).agent(spec)
    poor, rich = agent.apply(learner.params, learner.normalizer, obs)[1]
    assert rich - poor == pytest.approx(2 / (1 - 0.5), rel=0.15)


def test_an_own_network_and_optimiser_train_resume_and_load(tmp_path):
    parts = {"network": user_envs.Linear, "optimizer": optax.sgd(0.3, momentum=0.5)}
    result = js.train(f"{USER_ENVS}:Reach", out=tmp_path, **BRIEF | {"steps": 40 * STEPS}, **parts)
    assert set(result.state.learner.params) == {"actor", "critic"}
    assert isinstance(result.state.learner.opt_state[0], optax.TraceState)
    assert result.policy([0.8]) < -0.5

    with pytest.raises(ValueError, match="network, <Linear>, was a Python object"):
        js.load_policy(tmp_path)
    assert js.load_policy(tmp_path, network=user_envs.Linear(2))([0.8]) == result.policy([0.8])
    digest = summary(tmp_path)["state_digest"]
    js.resume(tmp_path, **parts | {"network": f"{USER_ENVS}:Linear"})
    assert summary(tmp_path)["state_digest"] == digest
    assert js.load_policy(tmp_path)([0.8]) == result.policy([0.8])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": user_envs.Linear(3)}, r"of shapes \(2, 2\) and \(2,\), but it returns \(\(2, 3\)"),
        ({"network": lambda outputs: 7}, "must be a flax.linen.Module"),
        ({"network": "natur"}, "Did you mean 'nature'"),
        ({"network": user_envs.Linear, "algo": "apg"}, 'submodule named "policy"'),
        ({"optimizer": lambda rate: None}, "must be an optax.GradientTransformation"),
        ({"optimizer": optax.lbfgs()}, "The optimizer's update"),
        ({"optimizer": optax.sgd(1), "learning_rate": 2}, "has its own learning rate"),
        ({"randomization_fn": print}, "Reach has no `sys`"),
    ],
)
def test_a_part_that_does_not_fit_is_named(tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        js.train(user_envs.Reach, out=tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


def test_an_own_policy_may_not_read_what_is_privileged():
    class Peeks(user_envs.Linear):
        def __call__(self, obs):
            return super().__call__(obs["state"] + obs["privileged_state"][:, 0])

    with pytest.raises(UsageError, match="reads privileged entries"):
        ppo.Config(network=Peeks).agent(brax.load(user_envs.Privileged).spec)


def test_a_randomiser_that_would_change_nothing_is_refused():
    with pytest.raises(UsageError, match="fields are 0"):
        brax.load("inverted_pendulum", "spring", Options(randomization_fn=lambda model, keys: (model, 0)))


def stronger_motors(field):
    def randomize(model, keys):
        gears = jax.vmap(lambda key: field(model) * jax.random.uniform(key, minval=1, maxval=3))(keys)
        name = "actuator.gear" if field is brax_gear else "actuator_gear"
        return model.tree_replace({name: gears}), jax.tree.map(lambda _: None, model).tree_replace({name: 0})

    return randomize


def brax_gear(model):
    return model.actuator.gear


def mjx_gear(model):
    return model.actuator_gear


@pytest.mark.parametrize("field", [brax_gear, mjx_gear], ids=["brax", "playground"])
def test_each_episode_runs_on_its_own_random_model(field):
    options = Options(randomization_fn=stronger_motors(field))
    if field is brax_gear:
        env, speed = brax.load("inverted_pendulum", "generalized", options), 2
    else:
        env, speed = (
            Playground(Playground.Config(None, *options[:2])).load("CartpoleBalance", Request()).env,
            3,
        )

    def push(key):
        state, first = env.reset(key)
        state, step = env.step(state, jnp.ones(1))
        (gear,) = state.info["randomized_model"].values()
        return gear.ravel()[0], (step.obs - first.obs)[speed]

    gears, gains = jax.jit(env.vmap(push))(jax.random.split(jax.random.key(0), 6))
    assert np.ptp(gears) > gears.min() / 2
    np.testing.assert_allclose(gains / gears, np.mean(gains / gears), rtol=0.02)
    assert not isinstance(
        field(getattr(env.unwrapped, "sys", None) or env.unwrapped.mjx_model), jax.core.Tracer
    )


def test_a_randomiser_may_go_by_the_row_and_change_what_does_not_vary():
    def randomize(model, keys):
        changes = {"actuator.gear": jnp.linspace(1, 3, len(keys))[:, None], "gravity": jnp.zeros(3)}
        return model.tree_replace(changes), jax.tree.map(lambda _: None, model).tree_replace(
            {"actuator.gear": 0}
        )

    class Meter(user_envs.Reach):
        sys = brax_envs.get_environment("inverted_pendulum", backend="spring").sys

        def reset(self, rng):
            return super().reset(rng).replace(obs=self.sys.actuator.gear + self.sys.gravity[2])

    env = brax.load(Meter, options=Options(randomization_fn=randomize, num_envs=3))
    assert set(
        jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 30))[1].obs.ravel().tolist()
    ) == {1, 2, 3}


def test_an_unknown_playground_environment_suggests_the_nearest(capsys):
    assert main(["train", "playground", "cartpolebalanse"]) == 2
    assert "Did you mean 'CartpoleBalance'" in capsys.readouterr().err
