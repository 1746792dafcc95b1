"""Results that are finite and wrong: an integer that wraps, and a value that jumps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl_sentinel import check_gradient, compare
from tests.sentinel.finite.expect import expect

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = np.arange(1, 5, dtype=np.float32)


def behind_a_floor(count, x):
    def step(count, _):
        count = count + 256  # origin
        return count, x * lax.rsqrt(jnp.maximum(2.1e9 / count, 1e-12))

    return lax.scan(step, count, length=8)[1]


def schedule(updates, x):
    return x * (1 - updates * 4096 / 4e9)  # origin


def decay(count, x):
    return jnp.minimum(x * 0.999 ** (count + 256) + 0.05, 1)  # origin


def motion(frames, x):
    return x * (frames[1:] - frames[:-1]).mean()  # origin


@pytest.mark.parametrize(
    ("fn", "n", "steps", "exact"),
    [
        (behind_a_floor, np.array(2**31 - 1000, np.int32), (3,), 2**31 + 24),
        (schedule, np.array(600_000, np.int32), (), 600_000 * 4096),
        (decay, np.array(2**31 - 1, np.int32), (), 2**31 + 255),
        (motion, np.array([3, 9, 7], np.uint8), (), -2),
    ],
)
def test_a_wrap_is_named_and_a_cast_cures_it(fn, n, steps, exact):
    report = expect(compare(fn, jnp.asarray(n), X), "differs", steps=steps)
    assert (report.cause, report.exact) == ("integer_wrap", exact) and str(n.dtype) in report.remedy
    assert fn(jnp.asarray(n, jnp.float32), X)[report.output.index] == pytest.approx(report.reference, 1e-5)


def congruential(state, x):
    states = lax.scan(lambda s, _: (s * jnp.uint32(1664525) + 12345,) * 2, state, length=4)[1]
    return states, x * states


def xorshift(state, x):
    state ^= state << 13
    return state, x * (state * 6)


def polynomial(state, x):
    return lax.fori_loop(0, 3, lambda i, h: 31 * h + 7, state), x


def saturating(count, x):
    return x / jnp.where(count + 2**30 > count, count + 2**30, count).clip(max=count)


def ring(count, x):
    return x[(count * 2) % 4]


def full_range(state, x):
    return x * ((state + state) / 2.0**32)


@pytest.mark.parametrize("fn", [congruential, xorshift, polynomial, saturating, ring, full_range])
def test_a_wrap_that_is_meant_or_harmless_raises_no_alarm(fn):
    assert compare(fn, jnp.uint32(4_000_000_001), jnp.asarray(X)).verdict == "agrees"


def test_a_projection_that_loses_mass_is_called_a_jump():
    def project(place, mended=False):
        low, high = jnp.floor(place), jnp.ceil(place)  # origin
        high = low + 1 if mended else high
        return jnp.zeros(4).at[low.astype(int)].add(high - place).at[high.astype(int)].add(place - low)

    report = expect(check_gradient(project, jnp.float32(2)), "kink")
    assert (report.jump.left, report.jump.right) == pytest.approx((1, 1), 1e-3)
    assert "not continuous" in report.remedy and "harmless" not in report.remedy
    assert project(2.0).sum() == 0 and project(2.0, mended=True).sum() == 1


@pytest.mark.parametrize(
    ("fn", "jump"),
    [
        (lambda x: jnp.where(x < 1, 0.5 * x * x, x), (-0.5, 0)),
        (lambda x: x + jnp.sign(x - 1), (-1, 1)),
        (lambda x: jax.nn.relu(x - 1), ()),
    ],
    ids=["pieces that do not meet", "halfway", "only a kink"],
)
def test_a_jump_is_told_from_a_kink(fn, jump):
    report = check_gradient(fn, jnp.float32(1))
    assert report.verdict == "kink" and ("value jumps" in report.headline) == bool(jump)
    assert ((report.jump.left, report.jump.right) if report.jump else ()) == pytest.approx(jump, 1e-3)
