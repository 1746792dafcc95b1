import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms import model_free
from jaxrl_sentinel.algorithms.axis import AXIS, call_mapped
from jaxrl_sentinel.rl.gradients import scale_by_kl
from jaxrl_sentinel.training.resolving import resolve
from tests.toys import Point, assert_close, small_ppo, train_steps

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_the_plain_gaussian_has_one_learned_scale_and_clips_only_the_action():
    spec = js.Spec((2,), 2, low=[0, -4], high=[1, 4])
    ppo = js.PPO(spec, js.PPO.Config(distribution="normal", activation="tanh", policy_hidden_sizes=3))
    learner, obs = ppo.init_learner(jax.random.key(0)), np.random.default_rng(0).normal(size=(500, 2))
    weights = learner.params["policy"]
    weights["log_scale"] = jnp.log(jnp.array([0.5, 2.0]))
    _, action, sample, log_prob = ppo.policy(learner).act_with_log_prob((), obs, jax.random.key(1))

    loc = np.tanh(obs @ weights["hidden_0"]["kernel"]) @ weights["head"]["kernel"]
    np.testing.assert_allclose(log_prob, stats.norm.logpdf(sample, loc, [0.501, 2.001]).sum(-1), atol=1e-4)
    np.testing.assert_allclose(action, np.clip(sample, -1, 1) * [0.5, 4] + [0.5, 0], atol=1e-6)
    assert np.abs(sample).max() > 3


def test_the_returns_that_normalise_rewards_run_on_across_batches():
    rng = np.random.default_rng(0)
    reward, ended = rng.normal(size=(12, 3)).astype(np.float32), rng.random((12, 3)) < 0.2
    returns, found = model_free.Returns(jnp.zeros((3, 4)), jnp.zeros(3)), []
    for steps in np.split(np.arange(12), 3):
        never = np.zeros((4, 3), bool)
        batch = js.Batch(None, None, None, reward[steps], None, ended[steps], never, ~never)
        returns = returns.after(batch, 0.9)
        found += list(returns.in_batch.T)
    total = np.zeros(3)
    for t in range(12):
        total = 0.9 * total + reward[t]
        np.testing.assert_allclose(found[t], total, atol=1e-5)
        total[ended[t]] = 0


def test_with_normalised_rewards_neither_their_scale_nor_the_devices_matter():
    class Scaled(Point):
        def step(self, state, action):
            state, step = super().step(state, action)
            return state, step._replace(reward=2.0**20 * step.reward)

    options = {"normalize_rewards": True, "distribution": "normal", "desired_kl": 1.0}
    plain, scaled = (
        train_steps(small_ppo(env, **options), 3, count).learner
        for env, count in ((Point(), 1), (Scaled(), 4))
    )
    assert_close(scaled.params, plain.params, 1e-4)
    assert plain.opt_state[-1].learning_rate == pytest.approx(1e-2)  # the KL was far below its target


def test_the_rate_follows_the_kl_within_its_bounds():
    adaptive = scale_by_kl(0.3, 0.01, (0.1, 0.5), AXIS)
    state, rates = adaptive.init(None), []
    for kl in (0.019, 0.021, 0.0051, 0.0049, 0, 0, 1, 1, 1, 1):
        update, state = call_mapped(
            lambda kl, state: adaptive.update(jnp.ones(()), state, metrics={"kl_mean": kl}),
            jnp.float32(kl),
            state,
        )
        rates.append(update)
    expected = [0.3, 0.2, 0.2, 0.3, 0.45, 0.5, 1 / 3, 2 / 9, 4 / 27, 0.1]
    np.testing.assert_allclose(rates, expected, rtol=1e-5)


def test_the_options_replace_the_presets_decay_and_scaling_but_not_the_users():
    given = {"env": "humanoidstandup", "desired_kl": 0.01, "normalize_rewards": True}
    config = resolve(given).algorithm
    assert (config.decay_steps, config.reward_scaling) == (None, 1)
    for clash in ({"decay_steps": 100}, {"optimizer": optax.sgd(1.0)}):
        with pytest.raises(ValueError, match=r"desired_kl and .* would both set"):
            js.PPO(Point(), resolve(given | clash).algorithm)
