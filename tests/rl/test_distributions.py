import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

from jaxrl_sentinel.rl.distributions import Categorical, TanhGaussian


def squashed_density(x, loc, scale):
    """Of the action tanh(x)."""
    return stats.norm.pdf(x, loc, scale) * np.cosh(x) ** 2


def test_log_prob_is_the_change_of_variables():
    loc, scale, x = np.float32([0.3, -1]), np.float32([0.5, 2]), np.float32([0.1, 3])
    expected = np.log(squashed_density(x, loc, scale)).sum()
    np.testing.assert_allclose(TanhGaussian(loc, scale).log_prob(x), expected, rtol=1e-5)


@pytest.mark.parametrize(("loc", "scale"), [(0, 0.01), (0.5, 0.7), (-3, 1), (0, 1.5)])
def test_entropy_matches_numerical_integration(loc, scale):
    def integrand(x):
        return -stats.norm.pdf(x, loc, scale) * np.log(squashed_density(x, loc, scale))

    expected, _ = integrate.quad(integrand, loc - 8 * scale, loc + 8 * scale)
    assert TanhGaussian(jnp.float32([loc]), jnp.float32([scale])).entropy() == pytest.approx(
        expected, abs=0.02
    )


def test_samples_have_the_stated_moments():
    samples = TanhGaussian(jnp.full(20_000, 2.0), jnp.full(20_000, 0.5)).sample(jax.random.key(0))
    np.testing.assert_allclose([samples.mean(), samples.std()], [2, 0.5], atol=0.02)


@pytest.mark.parametrize("outputs", [[50.0, -200.0], [-1e4, 0.0], [0.0, 1e4]])
def test_saturated_policies_keep_finite_values_and_gradients(outputs):
    def score(outputs):
        distribution = TanhGaussian.from_outputs(outputs)
        sample = jax.lax.stop_gradient(distribution.sample(jax.random.key(0)))
        return distribution.log_prob(sample) + distribution.entropy()

    value, gradient = jax.value_and_grad(score)(jnp.array(outputs))
    assert np.isfinite(value) and np.isfinite(gradient).all()


def test_categorical_with_a_masked_action():
    logits = np.float32([0.5, -np.inf, 2])
    p, distribution = special.softmax(logits), Categorical(jnp.asarray(logits))
    assert distribution.log_prob(jnp.int32(2)) == pytest.approx(np.log(p[2]), rel=1e-5)
    assert distribution.entropy() == pytest.approx(stats.entropy(p), rel=1e-5)
    assert np.isfinite(jax.grad(lambda x: Categorical(x).entropy())(logits)).all()
    draws = jax.vmap(distribution.sample)(jax.random.split(jax.random.key(0), 10_000))
    np.testing.assert_allclose(np.bincount(draws) / 10_000, p, atol=0.02)
