import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl_sentinel.rl.gradients import clip_by_global_norm
from jaxrl_sentinel.rl.statistics import Counter, Normalizer, moments

observe = jax.pmap(
    lambda n, x, valid: n.update(moments(x, valid, "i")), "i", in_axes=(None, 0, 0), out_axes=None
)


@pytest.mark.parametrize("seed", range(3))
def test_running_moments_match_numpy_on_the_valid_samples_of_all_devices(seed):
    rng = np.random.default_rng(seed)
    data = rng.normal([0, 1e3], [1e-2, 0.1], size=(10, 4, 25, 2)).astype(np.float32)
    valid = rng.random((10, 4, 25)) < 0.7
    valid[0], valid[5, 2] = False, False
    data[~valid] = np.nan
    normalizer = Normalizer.create((2,))
    for batch in zip(data, valid, strict=True):
        normalizer = observe(normalizer, *batch)
    assert int(normalizer.seen) == valid.sum()
    np.testing.assert_allclose(normalizer.mean, data[valid].mean(0, np.float64), rtol=1e-6, atol=1e-8)
    np.testing.assert_allclose(normalizer.variance, data[valid].var(0, np.float64), rtol=2e-3)


def test_a_constant_feature_has_no_negative_variance():
    normalizer, data = Normalizer.create(()), np.full((4, 333), 12345.678, np.float32)
    for _ in range(20):
        normalizer = observe(normalizer, data, np.ones((4, 333), bool))
        assert normalizer.variance >= 0 and np.abs(normalizer.normalize(data)).max() < 10


@pytest.mark.parametrize("seen", [2**31 - 1, 2**32 - 1, 2**40])
def test_the_count_does_not_wrap(seen):
    start = Normalizer(Counter.of(seen), jnp.float32(0), jnp.float32(1))
    normalizer = observe(start, np.full((4, 25), 1e3, np.float32), np.ones((4, 25), bool))
    assert int(normalizer.seen) == seen + 100
    assert normalizer.mean == pytest.approx(1e5 / (seen + 100), rel=1e-5)


@pytest.mark.parametrize("size", [0, 1e-3, 1, 1e15])
def test_clipping_matches_optax_where_optax_is_right(size):
    gradients = {"a": size * jnp.array([3.0, -4]), "b": size * jnp.array(12.0)}
    clipped, norm = clip_by_global_norm(gradients, 2.0)
    assert norm == pytest.approx(13 * size, rel=1e-6)
    expected, _ = optax.clip_by_global_norm(2.0).update(gradients, optax.EmptyState())
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), clipped, expected)


@pytest.mark.parametrize("size", [1e20, 8e37])
def test_clipping_keeps_the_direction_of_huge_gradients(size):
    clipped, _ = jax.jit(lambda g: clip_by_global_norm(g, 1.0))(size * jnp.array([3.0, -4]))
    np.testing.assert_allclose(clipped, [0.6, -0.8], rtol=1e-6)
