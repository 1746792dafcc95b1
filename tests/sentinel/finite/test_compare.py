"""`compare`, on each way of losing digits, against each kind of reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl_sentinel import compare
from tests.sentinel.finite.expect import expect
from tests.sentinel.finite.healthy import normal

pytestmark = pytest.mark.usefixtures("quick_compiles")


def variance(x):
    mean, power = x.mean(), jnp.square(x).mean()
    return power - jnp.square(mean)  # origin


def test_the_digits_lost_and_both_values():
    x = 300 + normal(64)
    report = expect(compare(variance, x), "differs", primitive="sub")
    exact = x.astype(np.float64).var()
    assert report.reference == pytest.approx(exact) and report.value == variance(jnp.asarray(x))
    assert report.digits_lost == pytest.approx(np.log10(abs(report.value / exact - 1) * 2**23), abs=0.01)
    assert compare(jnp.var, x).verdict == "agrees"


@pytest.mark.parametrize("offset", [100, 300, 1000])
def test_a_lucky_rounding_does_not_clear_the_subtraction(offset):
    """The truth is NumPy's variance in float64. Only a result that happens to be right may agree."""
    wrong = 0
    for size in range(60, 66):
        x = offset + np.sin(np.arange(size, dtype=np.float32))
        exact = x.astype(np.float64).var()
        error = abs(float(variance(jnp.asarray(x))) / exact - 1)
        report = compare(variance, x)
        if report.verdict == "agrees":
            assert error < 3e-6 * offset, report  # the rounding of `x` itself explains no more than that
        else:
            expect(report, "differs", primitive="sub")
            assert error > 5e-5 and report.reference == pytest.approx(exact)
            wrong += 1
    assert wrong >= 4


def miss_chance(logit):
    return jnp.log(1 - jax.nn.sigmoid(logit))  # origin


def clock(start):
    return lax.fori_loop(0, 20_000, lambda _, time: time + 1e-4, start)  # origin


def likelihood(p):
    return jnp.log(p.prod())  # origin


def half_way(x):
    stored = x.astype(jnp.bfloat16)  # origin
    return jnp.tanh(stored.astype(jnp.float32))


def positions(frequency):
    counted = jnp.arange(1000).astype(jnp.bfloat16)  # origin
    return counted.astype(jnp.float32) * frequency


def scaled(x):
    small = x * x  # origin
    return small * 3e4


def angle(x):
    return jnp.arccos(jnp.cos(x))  # origin


def regression(a):
    return jnp.linalg.solve(a.T @ a, a.T @ jnp.cos(a[:, 1]))  # origin


@pytest.mark.parametrize(
    ("fn", "x", "cause"),
    [
        (miss_chance, np.float32(15), "cancellation"),
        (clock, np.float32(1000), "absorption"),
        (likelihood, np.full(60, 0.1, np.float32), "underflow"),
        (half_way, normal(8), "cast"),
        (positions, np.float32(0.7), "cast"),
        (scaled, np.float16(1e-4), "underflow"),
        (angle, np.float32(1e-3), "steep_inverse"),
        (regression, np.vander(np.linspace(1, 2, 20, dtype=np.float32), 5), "ill_conditioned"),
    ],
)
def test_each_cause(fn, x, cause):
    assert expect(compare(fn, jnp.asarray(x)), "differs").cause == cause


def test_the_step_of_a_loop():
    def step(total, offset):
        return total + variance(normal(64) + offset), None

    offsets = np.where(np.arange(8) == 3, 1000, 0).astype(np.float32)
    expect(compare(jax.jit(lambda x: lax.scan(step, 0.0, x)[0]), offsets), "differs", steps=(3,))


def test_devices():
    report = compare(jax.pmap(variance), normal(4, 64) + np.float32([[0], [0], [1000], [0]]))
    expect(report, "differs", replica=2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x + 1e8) - 1e8,  # origin
        lambda x: x.astype(jnp.bfloat16).astype(jnp.float32) - x,  # origin
        lambda x: x / 3 * 3e4 - 1e4 * x,  # origin
    ],
)
def test_roundings_that_the_compiler_may_leave_out(fn):
    """Which ones it does leave out depends on its version."""
    x = jnp.asarray(normal(16))
    report, compiled, eager = compare(fn, x, against="eager"), jax.jit(fn)(x), fn(x)
    if np.array_equal(compiled, eager):
        assert report.verdict == "agrees", report
    else:
        index = expect(report, "differs").output.index
        assert (report.value, report.reference) == (compiled[index], eager[index])


def test_a_product_at_low_precision():
    def network(x, w):
        hidden = jnp.tanh(x @ w)
        return jnp.dot(hidden, w, precision=lax.DotAlgorithmPreset.F16_F16_F16)  # origin

    report = compare(network, normal(8, 8), normal(8, 8, seed=1), against="highest")
    assert expect(report, "differs", primitive="dot_general").cause == "matmul_precision"


@pytest.mark.parametrize("against", ["float64", "eager", "highest", "device"])
def test_random_draws_are_the_same_on_both_sides(against):
    def noisy(x, key):
        return x @ jax.random.normal(key, (8, 8)) * jax.random.bernoulli(key, 0.5, (8,))

    against = jax.devices()[1] if against == "device" else against
    assert compare(noisy, normal(8), jax.random.key(0), against=against).verdict == "agrees"


def test_an_output_that_should_be_zero_has_no_digits_to_lose():
    assert compare(lambda x: (x - x.mean()).mean(), normal(64)).verdict == "agrees"


def test_chaos_is_named_as_such():
    def rollout(x):
        return lax.fori_loop(0, 80, lambda _, x: 3.9 * x * (1 - x), x)  # origin

    assert expect(compare(rollout, jnp.float32(0.3)), "differs").cause == "sensitive"


def test_an_unknown_reference():
    with pytest.raises(ValueError, match=r'"float64", "eager", "highest", a jax\.Device, .* not .gpu.'):
        compare(jnp.sin, normal(2), against="gpu")
