import jax
import numpy as np
import pytest

from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.rl import spikes
from jaxrl_sentinel.rl.statistics import Normalizer
from jaxrl_sentinel.training.devices import BATCH, REPLICATED
from tests.toys import on_devices

pytestmark = pytest.mark.usefixtures("quick_compiles")

SHAPE = (128, 16)
VALID, FRESH = np.ones(SHAPE, bool), Normalizer.create((3,), with_tail=True)
observed = on_devices(lambda x, valid: FRESH.observe(x, valid, AXIS), 4, (BATCH, BATCH), REPLICATED)
tempered = on_devices(lambda x, valid: spikes.tempered(x, valid, AXIS, 5), 4, (BATCH, BATCH), BATCH)
normalized = jax.jit(Normalizer.normalize)


@pytest.mark.parametrize("seed", range(20))
def test_spikes_of_any_size_and_sign_leave_the_statistics_usable_at_any_scale(seed):
    rng = np.random.default_rng(seed)
    scale, offset = 10.0 ** rng.uniform(-3, 6, 3), rng.choice([0, 1000], 3)
    x = scale * (offset + rng.normal(size=(*SHAPE, 3)))
    hit = rng.choice(x.size, 6, replace=False)
    x.flat[hit] += (scale * 10.0 ** rng.uniform(3, 28, x.shape) * rng.choice([-1, 1], x.shape)).flat[hit]
    seen = observed(x := np.float32(x), VALID)
    assert (np.abs(seen.mean / scale - offset) < 0.3).all() and (np.sqrt(seen.variance) < 5 * scale).all()
    assert (np.abs(normalized(seen, x)).flat[hit] > 3).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: rng.normal(size=SHAPE),
        lambda rng: 2000 * (rng.random(SHAPE) < 0.01),
        lambda rng: np.where(rng.random(SHAPE) < 0.4, 1e8, 1),
        lambda rng: rng.lognormal(20, 0.5, SHAPE),
    ],
    ids=["noise", "a contact among zeros", "a common value", "a large scale"],
)
def test_other_values_give_the_plain_statistics(make):
    x = np.float32(make(np.random.default_rng(0)))
    seen = observed(np.stack([x] * 3, -1), VALID)
    np.testing.assert_allclose([seen.mean[0], seen.variance[0]], [x.mean(), x.var()], rtol=1e-4)


def test_a_rare_force_and_the_noise_beside_it_are_both_spread_out():
    rng = np.random.default_rng(0)
    x = np.where(
        rng.random((*SHAPE, 3)) < 0.015, rng.uniform(600, 3000, (*SHAPE, 3)), rng.normal(size=(*SHAPE, 3))
    )
    seen = observed(np.float32(x), VALID)
    low, high, weak, strong = normalized(seen, np.float32([-2, 2, 600, 3000])[:, None] * np.ones(3))
    assert (high - low > 0.3).all() and (strong - weak > 3).all() and (strong < 15).all()


def test_a_flag_that_is_raised_for_the_first_time_reads_one():
    seen = observed(np.zeros((*SHAPE, 3), np.float32), VALID)
    assert normalized(seen, np.float32([0, 1, 0])).tolist() == [0, 1, 0]


@pytest.mark.parametrize("glitch", [0, 1e8])
def test_every_float_is_normalised_to_a_small_number_in_the_same_order(glitch):
    x = np.float32(1e-3 * np.random.default_rng(0).normal(size=(*SHAPE, 3)))
    x[0, 0] += glitch
    sizes = np.float32([*10.0 ** np.arange(-4, 35), 3.4e38])
    inputs = np.asarray(normalized(observed(x, VALID), np.r_[-sizes[::-1], sizes][:, None] * np.ones(3, "f")))
    assert (np.diff(inputs, axis=0) > 0).all() and np.abs(inputs).max() < 15


@pytest.mark.parametrize("size", [1e3, -1e8, 3e38])
def test_errors_are_scaled_by_one_factor_and_only_if_they_are_uneven(size):
    errors, valid = np.float32(np.random.default_rng(0).normal(size=SHAPE)), VALID.copy()
    errors[5, 5], valid[5, 5] = size, False
    np.testing.assert_array_equal(tempered(errors, valid), errors)
    after = np.float64(tempered(errors, VALID))
    assert 2 < np.sqrt(np.square(after).mean()) < 3
    np.testing.assert_allclose(after, errors * (after[5, 5] / size), rtol=1e-4, atol=1e-34)
