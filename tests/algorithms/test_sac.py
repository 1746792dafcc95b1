import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms.axis import call_mapped
from jaxrl_sentinel.algorithms.sac import Replay, Transitions
from jaxrl_sentinel.envs.rows import repeat_rows
from jaxrl_sentinel.training.resolving import resolve
from tests import host_envs
from tests.runs import rows, summary
from tests.toys import Point, assert_close, train_steps
from tests.user_algorithms import Target

pytestmark = pytest.mark.usefixtures("quick_compiles")

SMALL = {"num_envs": 4, "unroll_length": 8, "batch_size": 32, "grad_updates_per_step": 2}
SMALL |= {"policy_hidden_sizes": 16, "value_hidden_sizes": 16, "min_replay_size": 64, "max_replay_size": 500}
RUN = SMALL | {"algo": "sac", "learning_rate": 0.01, "num_evals": 1, "checkpoint_every": "1M"}


def test_the_loss_is_the_papers_and_each_term_moves_only_its_own_part():
    sac, rng = js.SAC(Point.spec, js.SAC.Config(**SMALL, reward_scaling=2)), np.random.default_rng(0)
    learner = sac.init_learner(jax.random.key(0))
    learner = learner._replace(target=sac.init_learner(jax.random.key(1)).target)
    obs, next_obs, noise = rng.normal(size=(9, 2)), rng.normal(size=(9, 2)), rng.normal(size=(2, 9, 1))
    flags = rng.random((2, 9)) < [[0.3], [0.8]]
    steps = Transitions(obs, rng.uniform(-1, 1, (9, 1)), rng.normal(size=9), next_obs, *flags)

    def q(params, obs, action):
        return sac.critics.apply({"params": params}, obs, action)

    def drawn(params, obs, noise):
        loc, scale = sac.agent.apply(params, learner.normalizer, jnp.asarray(obs))[0]
        action = jnp.tanh(loc + scale * noise)
        return action, (stats.norm.logpdf(noise) - jnp.log(scale * (1 - action**2)))[:, 0]

    def critics_loss(params):
        action, log_prob = drawn(learner.params, next_obs, noise[1])
        soft_value = q(learner.target, next_obs, action).min(0) - 0.2 * log_prob
        target = 2 * steps.reward + 0.99 * ~steps.terminated * soft_value
        return 0.5 * ((q(params, obs, steps.action) - target) ** 2).sum(0)[steps.valid].mean()

    def policys_loss(params):
        action, log_prob = drawn({"policy": params}, obs, noise[0])
        return (0.2 * log_prob - q(learner.params["q"], obs, action).min(0))[steps.valid].mean()

    expected = {
        "q": jax.jit(jax.grad(critics_loss))(learner.params["q"]),
        "policy": jax.jit(jax.grad(policys_loss))(learner.params["policy"]),
        "log_temperature": 1 - drawn(learner.params, obs, noise[0])[1][steps.valid].mean(),
    }
    gradient = jax.jit(jax.grad(lambda *arguments: call_mapped(sac.loss, *arguments)[0]))
    assert_close(gradient(learner.params, learner, steps, noise), expected, 1e-4)


def test_the_buffer_holds_the_newest_steps_less_those_that_are_not_valid():
    rng, length, steps = np.random.default_rng(0), 12, 3
    replay, add = repeat_rows(Replay.empty(js.Spec((1,), 1), length), 8), jax.jit(Replay.add)
    ends, lost = rng.random((2, 30, 8)) < [[[0.15]], [[0.2]]]
    for now in range(steps, 31, steps):
        valid = ~lost[:now]
        time, new = np.tile(np.arange(now, dtype=np.float32)[:, None] + 1, 8), slice(now - steps, now)
        obs = time[new, :, None]
        replay = add(
            replay, js.Batch(obs, 0 * obs, None, time[new], obs + 1, ends[new], ends[new], valid[new])
        )
        for env in range(8):
            held = replay.ring.reward[env][replay.ring.valid[env]]
            assert sorted(held.tolist()) == time[-length:, env][valid[-length:, env]].tolist()
    drawn = replay.draw(jax.random.split(jax.random.key(0), 8), 200)
    assert set(drawn.reward[drawn.valid].tolist()) == set(range(19, 31))
    np.testing.assert_array_equal(drawn.next_obs[drawn.valid, 0], drawn.reward[drawn.valid] + 1)


def test_four_devices_equal_one_and_learning_waits_for_the_buffer():
    sac = js.SAC(Point(), js.SAC.Config(**SMALL), 10)
    one, four = (train_steps(sac, 3, count) for count in (1, 4))
    assert_close(four, one, 1e-4)
    assert one.learner.opt_state[0].count == 2 * sac.config.descents_per_update


def test_it_learns_on_the_device_and_resumes_exactly_with_its_buffer(tmp_path):
    settings = RUN | {"devices": 2, "episode_length": 20, "discounting": 0.5}
    whole = js.train(Target(), out=tmp_path / "whole", steps=1600, **settings)
    assert whole.policy(jnp.zeros(1)) == pytest.approx(0.5, abs=0.1)
    js.train(Target(), out=tmp_path / "halves", steps=800, **settings)
    assert_close(js.resume(tmp_path / "halves", Target(), steps=1600).state, whole.state)
    np.testing.assert_array_equal(js.load_policy(tmp_path / "halves")([0.0]), whole.policy([0.0]))


@pytest.mark.long
def test_it_learns_on_the_host_through_quarantined_episodes_and_resumes_with_its_buffer(tmp_path):
    with pytest.warns(UserWarning, match="went non-finite"):
        js.train(
            host_envs.Flaky,
            out=tmp_path,
            steps=1920,
            diagnose=False,
            **RUN | {"num_evals": 2, "max_replay_size": 4000},
        )
    first, last = (row["eval/episode_reward"] for row in rows(tmp_path) if "eval/episodes" in row)
    assert last > first / 4 and summary(tmp_path)["skipped"] == 0
    assert js.resume(tmp_path, host_envs.Flaky, steps=1952).state.local.buffer.filled.tolist() == [488] * 4


def test_a_nan_in_the_buffer_is_named_and_not_learned_from():
    sac = js.SAC(Point(), js.SAC.Config(**SMALL), 10)
    state, step = jax.jit(sac.init)(jax.random.key(0)), jax.jit(sac.step)
    state, _ = step(state)
    ring = state.local.buffer.ring
    buffer = state.local.buffer._replace(ring=ring._replace(reward=ring.reward.at[1, :8].set(jnp.nan)))
    after, update = step(state._replace(local=state.local._replace(buffer=buffer)))
    assert update.after.report().leaves[0].path == "['replay'].reward"
    assert_close(after.learner, state.learner)


def test_the_sizes_are_fitted_or_refused():
    config = resolve({"env": "fast", "algo": "sac", "batch_size": 100, "devices": 4, "steps": "5k"}).algorithm
    assert (config.num_envs, config.max_replay_size) == (4, 100_000)
    with pytest.raises(ValueError, match=r"batch_size \(100\) must be divisible by num_envs \(16\)"):
        resolve({"env": "fast", "algo": "sac", "batch_size": 100, "num_envs": 16})
    with pytest.raises(ValueError, match="SAC needs continuous actions"):
        js.SAC(js.Spec((2,), 3, discrete=True))
