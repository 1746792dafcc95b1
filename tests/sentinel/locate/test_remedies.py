"""Advice that could hide a bug: each remedy is applied, and must give the right answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl_sentinel import locate
from tests.sentinel.locate.expect import expect, marked

pytestmark = pytest.mark.usefixtures("quick_compiles")

NOISE = np.random.default_rng(0).normal(size=(200, 8)).astype(np.float32)
FAR = 1800 + 0.05 * NOISE


def test_a_count_that_wraps_is_blamed_and_not_the_root_after_it():
    def spreads(count):
        def step(count, _):
            count = count + 256  # origin
            return count, jnp.sqrt(2.1e9 / count)

        return lax.scan(step, count, length=8)[1]

    start = np.array(2**31 - 1000, np.int32)
    diagnosis = expect(spreads, start, steps=(3,), cause="integer_wrap")
    assert diagnosis.chain[0].primitive == "sqrt" and "`jnp.float32`" in diagnosis.remedy
    np.testing.assert_allclose(spreads(start.astype(np.float32)), (2.1e9 / 2**31) ** 0.5, 1e-5)


def test_a_wrap_that_is_not_behind_the_fault_is_not_blamed():
    def fn(count, x):
        return jnp.log(x - 1e-12 * (count + 9))  # origin

    expect(fn, np.array(2**31 - 1, np.int32), -np.ones(1, np.float32), cause="log_of_negative")


def running_squares(x, start):
    mean = start + (x - start).mean(0)
    return ((x - start) * (x - mean)).mean(0)


@pytest.mark.parametrize(
    ("variance", "mended"),
    [
        (lambda x: running_squares(x, 0.0), lambda x: running_squares(x, x[0])),
        (lambda x: (x**2).mean(0) - x.mean(0) ** 2, lambda x: ((x - x.mean(0)) ** 2).mean(0)),
    ],
    ids=["running mean", "moments"],
)
def test_a_variance_that_cancels_gets_no_floor(variance, mended):
    def spreads(batches):
        return lax.map(lambda x: jnp.sqrt(variance(x)), batches)  # origin

    diagnosis = expect(spreads, np.stack([NOISE, FAR]), steps=(1,), cause="cancellation")
    assert diagnosis.guard_hides and "In float64 the operand is 0.002" in diagnosis.note
    np.testing.assert_allclose(jnp.sqrt(mended(jnp.asarray(FAR))), 0.05 * NOISE.std(0), 0.01)


@pytest.mark.parametrize("use", [jnp.log, lambda variance: 1 / jnp.sqrt(variance)])
def test_a_variance_that_cancels_to_zero_gets_no_epsilon(use):
    def fn(x):
        return use((x**2).mean() - x.mean() ** 2)

    diagnosis = locate(fn, jnp.array([4096, 4096.25]))
    assert diagnosis.cause == "cancellation" and "epsilon" not in diagnosis.remedy
    assert "add an epsilon" in locate(fn, jnp.array([4096.0, 4096])).remedy.lower()


def test_a_floor_is_advised_where_the_terms_are_only_rounding():
    def divergence(logits):
        log_p, log_q = jax.nn.log_softmax(logits), jax.nn.log_softmax(logits + 1.3)
        return jnp.sqrt((jnp.exp(log_p) * (log_p - log_q)).sum(1))

    assert "a clip is right" in locate(divergence, jnp.asarray(NOISE)).remedy


def test_a_floor_is_advised_where_the_right_value_is_zero():
    def distances(points, floor=-np.inf):
        squares = (points * points).sum(1)
        return jnp.sqrt(jnp.maximum(squares[:, None] + squares - 2 * points @ points.T, floor))  # origin

    diagnosis = expect(distances, jnp.asarray(NOISE), cause="root_of_negative")
    assert "a clip is right: `jnp.maximum(x, eps)`" in diagnosis.remedy
    assert diagnosis.cured and not diagnosis.guard_hides
    right = np.linalg.norm(NOISE[:, None] - NOISE, axis=-1)
    np.testing.assert_allclose(distances(jnp.asarray(NOISE), 1e-12), right, atol=3e-3)


def test_an_operand_far_outside_is_followed_to_its_line():
    def correction(raw, scale=2.0, divisor=1.0):
        slope = 1 - (scale * jnp.tanh(raw) / divisor) ** 2
        return jnp.log(slope + 1e-6)  # origin

    raw = jnp.array([0.1, 1.2])
    diagnosis = expect(correction, raw, cause="log_of_negative")
    assert f":{diagnosis.origin.frames[0].line - 1}, where sub(1, 2.77" in diagnosis.note
    assert "would only hide" in diagnosis.remedy and "only hides" in str(diagnosis)
    np.testing.assert_allclose(correction(raw, divisor=2.0), -2 * np.log(np.cosh(raw)), atol=1e-4)


@pytest.mark.parametrize("fn", [jnp.arccos, jnp.arccosh, jnp.log1p, lambda x: x**0.5])
def test_an_argument_outside_the_domain_is_named(fn):
    diagnosis = locate(fn, jnp.array([-2.0, 0.0]))
    assert "args[0]" in diagnosis.note and "would only hide" in diagnosis.remedy


def test_a_last_minibatch_of_one_sample():
    def normalised(x, ends=(4, 8)):
        return [(part - part.mean()) / (part.std(ddof=1) + 1e-8) for part in jnp.split(x, ends)]  # origin

    assert "clip" not in expect(normalised, jnp.asarray(NOISE[:9, 0]), cause="one_sample").remedy
    np.testing.assert_allclose([part.std(ddof=1) for part in normalised(NOISE[:9, 0], (4,))], 1, 1e-5)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: jnp.square(x - x.mean()).sum() / (len(x) - 1), "one_sample"),
        (lambda x: jnp.square(x - x.mean()).sum() / ((x > 0).sum() - 1), "one_sample"),
        (lambda x: (x - x.mean()) / x.std(), "one_sample"),
        (lambda x: jnp.log(x) / (x - 1), "division_by_zero"),
        (lambda x: 2 * (x - 1) / (jnp.exp(x - 1) - 1), "division_by_zero"),
    ],
)
def test_other_statistics_of_one_sample_and_a_pole_that_looks_like_one(fn, cause):
    assert locate(fn, jnp.ones(1)).cause == cause


@pytest.mark.parametrize("power", [-0.4, -2])
def test_zero_to_a_negative_power_hears_nothing_of_derivatives(power):
    def weights(chance):
        return chance**power  # origin

    x = jnp.array([0.0, 0.5])
    assert "derivative" not in expect(weights, x, phase="forward", cause="negative_power").remedy
    np.testing.assert_allclose(
        jnp.where(x > 0, weights(jnp.where(x > 0, x, 1.0)), 0.0), [0, 0.5**power], 1e-6
    )


VALID = np.arange(4) < 3
PADDED = np.where(VALID[:, None], NOISE[:4, :3], np.nan)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (lambda values: jnp.where(VALID, values, 0.0), "masked_input"),
        (lambda values: values[:3], "masked_input"),
        (lambda values: values * VALID.astype(np.float32), "multiplied_mask"),  # origin
    ],
    ids=["where", "slice", "product"],
)
def test_a_masked_nan_in_an_argument_gets_a_line_and_a_remedy(mask, cause):
    def loss(weights, observations, mask=mask):
        return mask(jnp.tanh(observations @ weights)).sum()  # origin

    diagnosis = locate(jax.value_and_grad(loss), jnp.ones(3), PADDED)
    assert (diagnosis.headline, diagnosis.cause) == ("input: args[1] already holds nan", cause)
    assert marked(diagnosis.origin.frames) and "`x = jnp.where(valid, x, 0.0)`" in diagnosis.remedy
    mended = jax.grad(loss)(jnp.ones(3), jnp.where(VALID[:, None], PADDED, 0.0))
    np.testing.assert_allclose(mended, jax.grad(loss)(jnp.ones(3), PADDED[:3], lambda x: x), 1e-5)


@pytest.mark.parametrize(
    "after", [jax.nn.relu, lambda x: jnp.where(~VALID, x, 0.0)], ids=["relu", "wrong mask"]
)
def test_a_nan_that_is_not_masked_gets_no_advice_on_masks(after):
    diagnosis = locate(jax.grad(lambda weights, x: after(x @ weights).sum()), jnp.ones(3), PADDED)
    assert (diagnosis.verdict, diagnosis.origin, diagnosis.remedy) == ("input", None, None)


TARGETS = np.sin(0.01 * np.arange(600, dtype=np.float32))


def relax(y, rate):
    return lax.scan(jax.checkpoint(lambda y, goal: (y - 0.01 * rate * (y - goal), None)), y, TARGETS)[0]


def test_a_rule_that_solves_a_damped_system_backwards():
    def backward(saved, cotangent):
        def step(carry, goal):
            y, adjoint, total = carry
            y = y + 0.01 * saved[1] * (y - goal)  # origin
            return (y, adjoint * (1 - 0.01 * saved[1]), total - 0.01 * adjoint * (y - goal)), None

        return lax.scan(step, (saved[0], cotangent, 0.0), TARGETS, reverse=True)[0][1:]

    reversing = jax.custom_vjp(relax)
    reversing.defvjp(lambda y, rate: (end := relax(y, rate), (end, rate)), backward)
    diagnosis = expect(jax.grad(reversing, 1), jnp.float32(0), jnp.float32(30), cause="unstable_adjoint")
    assert diagnosis.growth.per_step == pytest.approx(1.3, 0.05) and "reconstructed state" in str(diagnosis)
    assert jax.grad(relax, 1)(0.0, 30.0) == pytest.approx(np.cos(6) / 30**2, 0.05)  # through the stored steps


def test_a_cotangent_that_starts_as_the_state_is_still_a_gradient():
    def pulled_back(x):
        y, backward = jax.vjp(lambda x: lax.fori_loop(0, 400, lambda _, x: 3.99 * x * (1 - x), x), x)
        return backward(y)

    assert locate(pulled_back, jnp.float32(0.3)).cause == "gradient_growth"
