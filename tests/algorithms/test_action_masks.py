"""Actions with several parts, and masks: in JAX, on the host, and in ONNX."""

import itertools

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import scipy.special
from gymnasium import spaces

import jaxrl_sentinel as js
from jaxrl_sentinel.envs.actions import masked
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.rl.statistics import Normalizer
from tests.runs import TINY, rows, summary

pytestmark = pytest.mark.usefixtures("quick_compiles")

SIZES = (3, 3, 2)


class Doors(js.Env):
    """In each part, a higher choice pays more, and a random half of them are locked."""

    def __init__(self, sizes=SIZES, shape=(2,), dtype="float32", stuck_at=None):
        self.spec, self.stuck_at = js.Spec(shape, sizes, True, dtype), stuck_at

    def draw(self, key, t):
        key, *keys = jax.random.split(key, 1 + len(self.spec.counts))
        draws = map(jax.random.uniform, keys, [(count,) for count in self.spec.counts])
        masks = [(x > 0.5) | (x == x.max()) for x in draws]
        masks[-1] &= t != self.stuck_at
        obs = jnp.full(self.spec.observation_shape, t).astype(self.spec.observation_dtype)
        return (key, masks, t), js.TimeStep(obs, action_mask=tuple(masks))

    def reset(self, key):
        return self.draw(key, 0)

    def step(self, state, action):
        key, masks, t = state
        legal = jnp.stack([mask[choice] for mask, choice in zip(masks, jnp.atleast_1d(action), strict=True)])
        state, step = self.draw(key, t + 1)
        return state, step._replace(reward=action.sum() * legal.all(), metrics={"illegal": ~legal.all()})


def random_masks(count, sizes=SIZES):
    draws = [np.random.default_rng(i).random((count, size)) for i, size in enumerate(sizes)]
    return [(x > 0.5) | (x == x.max(1, keepdims=True)) for x in draws]


def test_a_masked_distribution_is_that_of_the_legal_combinations():
    space, masks = js.Spec((1,), SIZES, True).actions, random_masks(6)
    logits = 3 * np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32)

    def distribution(logits, mask):
        return space.distribution(masked(logits, mask), True, 1)

    for row, mask in enumerate(np.hstack(masks)):
        legal = np.array(list(itertools.product(*(np.flatnonzero(part[row]) for part in masks))))
        expected = scipy.special.log_softmax(logits[row][legal + np.array([0, 3, 6])].sum(1))
        found = distribution(logits[row], mask)
        np.testing.assert_allclose(jax.vmap(found.log_prob)(legal), expected, atol=1e-5)
        assert found.entropy() == pytest.approx(-(np.exp(expected) * expected).sum(), abs=1e-5)
        assert found.mode().tolist() == legal[expected.argmax()].tolist()
        drawn = jax.vmap(found.sample)(jax.random.split(jax.random.key(row), 2000))
        shares = (np.asarray(drawn)[:, None] == legal).all(-1).mean(0)
        assert shares.sum() == pytest.approx(1)
        np.testing.assert_allclose(shares, np.exp(expected), atol=0.04)

    def loss(logits, mask):
        found = distribution(logits, mask)
        return (found.entropy() + found.log_prob(found.mode())).sum()

    mask = np.hstack(masks)
    mask[0] = False  # as an episode's last observation may have
    gradient = np.asarray(jax.grad(loss)(logits, mask))
    assert np.isfinite(gradient).all() and not gradient[~mask].any() and gradient.any()


@pytest.mark.parametrize(
    ("algo", "network", "env"),
    [
        pytest.param("ppo", "gru", Doors(), id="ppo-gru"),
        pytest.param(
            "vtrace", "impala", Doors(4, (8, 8, 1), "uint8"), id="vtrace-cnn", marks=pytest.mark.long
        ),
    ],
)
def test_no_illegal_action_is_taken_in_training_evaluation_or_onnx(algo, network, env, tmp_path):
    settings = {name: x for name, x in TINY.items() if algo == "ppo" or name in ("devices", "episode_length")}
    small = {"steps": 480, "num_envs": 4, "batch_size": 4, "unroll_length": 10, "num_evals": 2}
    result = js.train(env, algo, network=network, out=tmp_path, **settings | small | {"num_eval_envs": 4})
    logged = [row[name] for row in rows(tmp_path) for name in row if name.endswith("illegal")]
    assert len(logged) > 3 and not any(logged)
    assert result.metrics["eval/episode_reward"] > 0

    masks, policy = random_masks(64, env.spec.counts), js.load_policy(tmp_path)
    obs = np.ones((64, *env.spec.observation_shape), env.spec.observation_dtype)
    given = {"obs": obs, "action_mask": np.hstack(masks)}
    if network == "gru":
        given["carry"] = np.zeros((64, 64), np.float32)
    exported = onnxruntime.InferenceSession(js.export(tmp_path)).run(["action"], given)[0]
    np.testing.assert_array_equal(exported, policy.act(policy.initial_carry(), obs, action_mask=masks)[1])
    for mask, choices in zip(masks, exported.reshape(64, -1).T, strict=True):
        assert mask[np.arange(64), choices].all()
    with pytest.raises(ValueError, match="action_mask is missing"):
        policy.act(policy.initial_carry(), obs)


def test_a_mask_in_a_dictionary_reaches_the_network_as_it_is():
    class InObservation(Doors):
        def draw(self, key, t):
            state, step = Doors(3).draw(key, t)
            return state, js.TimeStep({"clock": step.obs, "action_mask": step.action_mask[0]})

    class Echo(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return obs["action_mask"], nn.Dense(1)(obs["clock"])[:, 0]

    env = InObservation(3, {"clock": (2,), "action_mask": (3,)})
    agent = js.PPO(env, js.PPO.Config(network=Echo())).agent
    normalizer = agent.init(jax.random.key(0))[1]
    assert isinstance(normalizer, Normalizer) and normalizer.mean.shape == (2,)
    obs = agent.spec.packed({"clock": jnp.ones((1, 2)), "action_mask": jnp.array([[1, 0, 1]])})
    inputs = agent.inputs(normalizer._replace(mean=jnp.full(2, 5.0)), obs)[1]
    assert inputs["action_mask"].tolist() == [[1, 0, 1]] and (inputs["clock"] < 0).all()
    unmasked = CheckedEnv(env).without_masks()
    assert unmasked.spec.parts == {"action_mask": (3,), "clock": (2,)} and not unmasked.spec.masked
    assert unmasked.reset(jax.random.key(0))[1].obs.shape == (5,)


@pytest.mark.parametrize("where", ["", "of the evaluation "], ids=["training", "evaluation"])
def test_an_episode_that_goes_on_with_no_legal_action_is_a_fault(where, tmp_path):
    with pytest.raises(js.TrainingFault, match=rf"Environment \d+ {where}has no legal action after step 6 "):
        js.train(Doors(stuck_at=7), out=tmp_path, run_evals=bool(where), **TINY)
    assert summary(tmp_path)["status"] == "fault"


def test_masks_may_be_nested_and_must_fit_their_batch():
    pack = js.Spec((1,), (2, 1, 3), True, masked=True).packer()
    nested = (np.array([1, 0]), np.array([1])), (np.array([0, 2, 0]),)
    assert pack(np.array([5.0]), mask=nested).tolist() == [5, 1, 0, 1, 0, 1, 0]
    with pytest.raises(ValueError, match=r"for each of the \(2,\) observations, not the shape \(6, 2\)"):
        pack(np.ones((2, 1)), mask=np.ones((6, 2)))


@pytest.mark.parametrize(
    ("first", "later", "spec", "message"),
    [
        (None, [1, 1], js.Spec((1,), 2, True), "step gives an action_mask, but reset gives none"),
        ([1, 1], None, js.Spec((1,), 2, True), "action_mask is missing"),
        ([1, 1, 1], None, js.Spec((1,), (2, 2), True), r"each of the 2 \+ 2 choices, not the shape \(3,\)"),
        ([1, 1], None, js.Spec((1,), 2), "the actions are not discrete"),
        (None, None, js.Spec((1,), (2, 0), True), "must be a positive integer"),
        (None, None, js.Spec((1,), (2, 2)), "with discrete=True a tuple"),
    ],
)
def test_a_mistake_is_named(first, later, spec, message):
    class Mistaken(js.Env):
        def reset(self, key):
            return 0, js.TimeStep(jnp.zeros(1), action_mask=first)

        def step(self, state, action):
            return 0, js.TimeStep(jnp.zeros(1), action_mask=later)

    Mistaken.spec = spec
    with pytest.raises(ValueError, match=message):
        CheckedEnv(Mistaken())


class Trapdoors(js.Env):
    """One combination of twelve is legal, and any other is fatal. With `is_doomed`, so is that one."""

    spec = js.Spec((1,), (3, 4), True, joint=True)

    def __init__(self, is_doomed=False):
        self.floor = 1.0 if is_doomed else -1.0

    def reset(self, key, height=0.0):
        key, door_key = jax.random.split(key)
        mask = (jnp.arange(12) == jax.random.randint(door_key, (), 0, 12)).reshape(3, 4)
        return (key, mask, height), js.TimeStep(jnp.full(1, height), action_mask=mask)

    def step(self, state, action):
        key, mask, height = state
        height += jnp.where(mask[action[0], action[1]], 0.1, -5.0)
        state, step = self.reset(key, height)
        return state, step._replace(terminated=height < self.floor)


def test_a_check_plays_legal_actions():
    report = js.check_env(Trapdoors())
    assert not report.findings and not report.unchecked
    assert [finding.kind for finding in js.check_env(Trapdoors(is_doomed=True)).findings] == ["ends_at_once"]


def test_a_joint_choice_is_numbered_as_numpy_does():
    actions = js.Spec((1,), (3, 1, 4), True, low=[0, 5, -1], joint=True).actions
    expected = np.transpose(np.unravel_index(np.arange(12), (3, 1, 4))) + np.array([0, 5, -1])
    np.testing.assert_array_equal(actions.scaled(jnp.arange(12)), expected)


def test_a_tuple_of_masks_in_a_dictionary_can_be_ignored():
    class Paired(js.Env):
        spec = js.Spec({"x": (1,), "action_mask": ((2,), (3,))}, (2, 3), True)

        def reset(self, key):
            mask = jnp.array([True, False]), jnp.array([False, True, True])
            return 0, js.TimeStep({"x": jnp.full(1, 7.0), "action_mask": mask})

        def step(self, state, action):
            return self.reset(None)

    env, key = CheckedEnv(Paired()), jax.random.key(0)
    assert env.spec.masked and env.reset(key)[1].obs.tolist() == [7, 1, 0, 0, 1, 1]
    env = env.without_masks()
    assert not env.spec.masked and env.reset(key)[1].obs.tolist() == [1, 0, 0, 1, 1, 7]


@pytest.mark.long
def test_a_mask_that_is_empty_at_reset_is_a_fault_unless_it_is_meant(tmp_path):
    env = Doors(stuck_at=0)
    with pytest.raises(js.TrainingFault, match="no legal action after its reset"):
        js.train(env, out=tmp_path / "fault", **TINY)
    env.spec = env.spec._replace(empty_masks=True)
    js.train(env, out=tmp_path / "meant", **TINY)
    js.train("Maze-v0", library="envpool", steps=4096, num_evals=2, num_eval_envs=64, out=tmp_path / "maze")
    assert summary(tmp_path / "meant")["status"] == summary(tmp_path / "maze")["status"] == "finished"


class HostDoors(gymnasium.Env):
    """It raises at an illegal action. The first choice of each part is always one."""

    def __init__(self, actions, in_info, stuck_at=None):
        self.action_space, self.in_info, self.stuck_at = actions, in_info, stuck_at
        self.counts = np.ravel(getattr(actions, "nvec", [2] * 4 if actions.shape else actions.n))
        self.observation_space = clock = spaces.Discrete(10)  # which the last observation exceeds
        if not in_info:
            parts = spaces.Tuple([spaces.MultiBinary(int(count)) for count in self.counts])
            self.observation_space = spaces.Dict(clock=clock, action_mask=parts)

    def draw(self):
        self.masks = tuple(np.arange(n) == self.np_random.integers(1, n) for n in self.counts)
        self.masks[0][:] &= self.t != self.stuck_at
        if self.in_info:
            return self.t, {"action_mask": np.concatenate(self.masks)} if self.t < 10 else {}
        return {"clock": self.t, "action_mask": self.masks}, {}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.draw()

    def step(self, action):
        assert self.action_space.contains(action)
        choices = np.ravel(action - getattr(self.action_space, "start", 0))
        assert all(mask[choice] for mask, choice in zip(self.masks, choices, strict=True))
        self.t += 1
        obs, info = self.draw()
        return obs, 1.0, self.t == 10, False, info


ON_HOST = {
    "steps": 512,
    "num_envs": 4,
    "unroll_length": 16,
    "num_minibatches": 2,
    "num_evals": 2,
    "devices": 1,
}


@pytest.mark.parametrize(
    ("actions", "in_info"),
    [
        pytest.param(spaces.MultiDiscrete([3, 4], start=[-1, 2]), False, id="MultiDiscrete"),
        pytest.param(spaces.MultiBinary((2, 2)), True, id="MultiBinary", marks=pytest.mark.long),
    ],
)
def test_gymnasiums_actions_and_masks(actions, in_info, tmp_path):
    result = js.train(HostDoors(actions, in_info), out=tmp_path, **ON_HOST)
    assert result.metrics["eval/episode_reward"] == 10
    env = HostDoors(actions, in_info)
    obs, info = env.reset(seed=1)
    action = js.load_policy(tmp_path)(obs, jax.random.key(0), **info)
    assert env.step(np.asarray(action, actions.dtype))[1] == 1


def test_a_check_on_the_host_plays_only_legal_actions():
    report = js.check_env(HostDoors(spaces.MultiDiscrete([3, 4], start=[-1, 2]), True))
    assert [finding.kind for finding in report.findings] == ["dead_action"]  # each part has one legal choice


@pytest.mark.parametrize("where", ["", "of the evaluation "], ids=["training", "evaluation"])
def test_no_legal_action_on_the_host_is_a_fault_before_any_is_sent(where, tmp_path):
    env = HostDoors(spaces.Discrete(3), True, stuck_at=7)
    with pytest.raises(js.TrainingFault, match=f"Environment 0 {where}has no legal action after step 6 "):
        js.train(env, out=tmp_path, run_evals=bool(where), **ON_HOST)
