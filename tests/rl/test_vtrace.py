import jax
import numpy as np
import pytest
import rlax

from jaxrl_sentinel.rl.returns import vtrace

LENGTH, DISCOUNT = 12, 0.9


def trajectory(seed):
    rng = np.random.default_rng(seed)
    rewards, values, finals, log_ratios = rng.normal(size=(4, LENGTH)).astype(np.float32)
    terminated, truncated = rng.random((2, LENGTH)) < 0.15
    next_values = np.where(terminated | truncated, finals, np.append(values[1:], finals[-1]))
    return rewards, values, next_values, terminated, truncated, log_ratios


def episodes(terminated, truncated):
    stops = sorted({*(np.flatnonzero(terminated | truncated) + 1), LENGTH})
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("lambda_", "max_rho"), [(1, 1), (0.7, 2.5)])
def test_targets_and_advantages_follow_the_papers_definition(seed, lambda_, max_rho):
    rewards, values, next_values, terminated, truncated, log_ratios = steps = trajectory(seed)
    rho, c = np.minimum(np.exp(log_ratios), max_rho), lambda_ * np.minimum(np.exp(log_ratios), 1)
    after = np.where(terminated, 0, next_values)
    delta = rho * (rewards + DISCOUNT * after - values)
    targets, advantages = vtrace(*steps, DISCOUNT, lambda_, max_rho)
    for episode in episodes(terminated, truncated):
        times = range(LENGTH)[episode]
        v = {
            s: values[s] + sum(DISCOUNT ** (t - s) * c[s:t].prod() * delta[t] for t in range(s, episode.stop))
            for s in times
        }
        q = [
            rewards[s] + DISCOUNT * (lambda_ * v.get(s + 1, after[s]) + (1 - lambda_) * after[s])
            for s in times
        ]
        np.testing.assert_allclose(targets[episode], list(v.values()), atol=1e-5)
        np.testing.assert_allclose(advantages[episode], rho[episode] * (q - values[episode]), atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_each_episode_matches_rlax(seed):
    rewards, values, next_values, terminated, truncated, log_ratios = steps = trajectory(seed)
    targets, advantages = vtrace(*steps, DISCOUNT, 0.9, 1.5)
    inputs = values, next_values, rewards, DISCOUNT * ~terminated, np.exp(log_ratios)
    for episode in episodes(terminated, truncated):
        theirs = jax.jit(lambda *x: rlax.vtrace_td_error_and_advantage(*x, 0.9, 1.5, 1.5))(
            *(x[episode] for x in inputs)
        )
        np.testing.assert_allclose((targets - values)[episode], theirs.errors, atol=1e-5)
        np.testing.assert_allclose(advantages[episode], theirs.pg_advantage, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_on_policy_the_targets_are_n_step_returns(seed):
    rewards, values, next_values, terminated, truncated, _ = trajectory(seed)
    targets, _ = vtrace(rewards, values, next_values, terminated, truncated, np.zeros(LENGTH), DISCOUNT)
    for episode in episodes(terminated, truncated):
        last = episode.stop - 1
        for s in range(episode.start, episode.stop):
            gains = [*rewards[s : last + 1], 0 if terminated[last] else next_values[last]]
            assert targets[s] == pytest.approx(np.polyval(gains[::-1], DISCOUNT), abs=1e-5)


def test_extreme_ratios_do_not_overflow_even_in_the_gradient():
    *steps, _ = trajectory(0)
    extreme = np.resize(np.float32([1e4, -1e4]), LENGTH)
    total, slopes = jax.value_and_grad(lambda x: sum(vtrace(*steps, x, DISCOUNT)).sum())(extreme)
    assert np.isfinite(total) and np.isfinite(slopes).all()
