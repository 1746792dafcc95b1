import numpy as np
import pytest
import rlax

from jaxrl_sentinel.rl.returns import gae


def random_rollout(seed, length=12):
    rng = np.random.default_rng(seed)
    rewards, values, next_values = rng.normal(size=(3, length)).astype(np.float32)
    terminated, truncated = rng.random((2, length)) < 0.2
    return rewards, values, next_values, terminated, truncated & ~terminated


def test_published_case():
    values, done = np.float32([1000, 2, 3, 4]), np.array([False, False, False, True])
    rewards, next_values = np.float32([101, 102, 103, 200]), np.float32([2, 3, 4, 999])
    returns = gae(rewards, values, next_values, done, np.zeros(4, bool), 0.99, 0.95) + values
    np.testing.assert_allclose(returns, [454.8344, 376.1143, 291.298, 200], rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_matches_rlax(seed):
    rewards, values, next_values, terminated, _ = random_rollout(seed)
    chain = np.append(values, next_values[-1])
    expected = rlax.truncated_generalized_advantage_estimation(rewards, 0.9 * ~terminated, 0.8, chain)
    actual = gae(rewards, values, chain[1:], terminated, np.zeros_like(terminated), 0.9, 0.8)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_matches_the_definition_with_time_limits(seed):
    rewards, values, next_values, terminated, truncated = rollout = random_rollout(seed)
    expected = np.zeros(len(rewards))
    for t in range(len(rewards)):
        for k in range(t, len(rewards)):
            expected[t] += (0.9 * 0.8) ** (k - t) * (
                rewards[k] + 0.9 * next_values[k] * ~terminated[k] - values[k]
            )
            if terminated[k] or truncated[k]:
                break
    np.testing.assert_allclose(gae(*rollout, 0.9, 0.8), expected, atol=1e-5)
