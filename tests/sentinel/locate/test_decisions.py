"""A NaN becomes a condition, a mask or an index, and does its harm from there."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxrl_sentinel import locate
from tests.sentinel.locate.expect import expect

pytestmark = pytest.mark.usefixtures("quick_compiles")


def fill(padding, start):
    def body(state):
        i, x, slots = state
        x = x - 1
        size = jnp.sqrt(x)  # origin
        return i + 1, jnp.where(size > -1, x, -99.0), slots.at[i].set(i + 1.0)

    return lax.while_loop(lambda s: (s[0] < 8) & (s[1] > -50), body, (0, start, jnp.full(8, padding)))[2]


@pytest.mark.parametrize("padding", [jnp.inf, jnp.nan])
def test_a_nan_that_ends_a_loop_is_blamed_for_the_padding(padding):
    assert expect(jax.jit(lambda x: fill(padding, x)), jnp.float32(2.5), steps=(2,)).cured
    expect(jax.vmap(lambda x: fill(padding, x)), jnp.array([20.0, 3.5]), steps=(3,), index=(1,))


def converge(x):
    def goes_on(state):
        return (state[0] < 20) & (jnp.sqrt(state[1]) > 0.01)  # origin

    return lax.while_loop(goes_on, lambda s: (s[0] + 1, s[1] / 2 - 0.4), (0, x))


def test_a_nan_that_ends_a_loop_is_blamed_even_if_every_output_is_finite():
    def newton(x):
        def body(state):
            i, x, _ = state
            error = jnp.log(jnp.abs(x - 3) - 0.5) ** 2 + 1  # origin
            return i + 1, x + 1, error

        return lax.while_loop(lambda s: (s[0] < 9) & (s[2] > 1e-3), body, (0, x, 1.0))[0]

    assert "but are wrong" in expect(newton, jnp.float32(0), steps=(3,)).note
    assert locate(newton, jnp.float32(4)).verdict == "clean"


def test_a_loop_that_the_remedy_would_end_at_the_same_step_is_clean():
    assert locate(converge, jnp.float32(4)).verdict == "clean"


def test_a_trial_whose_loop_never_ends_gives_up():
    def halve(x):
        def body(state):
            new = jnp.floor(state[0] / 2)
            return new, jnp.abs(new - state[0]) / state[0]

        return jnp.stack([lax.while_loop(lambda s: s[1] >= 0, body, (x, 1.0))[0], jnp.inf])

    assert locate(halve, jnp.float32(8)).verdict == "clean"


def test_a_nan_that_is_turned_into_a_mask_on_purpose_is_clean_but_mentioned():
    diagnosis = locate(lambda x: jnp.where(jnp.isnan(y := jnp.log(x)), -jnp.inf, y), jnp.float32(-1))
    assert diagnosis.verdict == "clean" and "There is a NaN made at" in diagnosis.note


def test_a_line_search_that_backs_off_from_a_nan_is_clean():
    def search(x):
        return lax.while_loop(lambda step: ~(jnp.sqrt(x - step) < 1), lambda step: step / 2, 8.0)

    assert locate(search, jnp.float32(1.5)).verdict == "clean"


def test_deliberate_padding_beside_a_harmless_nan_is_clean():
    def fn(x):
        return jnp.where(jnp.arange(3) < 2, jnp.where(jnp.log(x) > 5, 1.0, 0.0), -jnp.inf)

    assert locate(fn, jnp.array([-1.0, 1.0, 1.0])).verdict == "clean"


def as_mask(x):
    score = jnp.sqrt(x - 1)  # origin
    chosen = score > score.mean()
    return (x * chosen).sum() / chosen.sum()


def as_index(x):
    score = jnp.sqrt(x - 1)  # origin
    return jnp.log(x[jnp.argmax(score)])


def as_branch(x):
    score = jnp.sqrt(x - 1).sum()  # origin
    return lax.cond(score > 0, lambda: x.sum(), lambda: 1 / x[0])


def as_count(x):
    score = jnp.sqrt(x[:1] - 1)  # origin
    return jnp.nanmean(score)


def in_an_earlier_step(x):
    def step(alive, t):
        score = jnp.sqrt(jnp.abs(t - 2) - 0.5)  # origin
        return alive * (score >= 0), jnp.where(t == 5, 1 / alive, 0)

    return lax.scan(step, x[1], jnp.arange(7.0))[1]


@pytest.mark.parametrize("fn", [as_mask, as_index, as_branch, as_count, in_an_earlier_step])
def test_a_nan_is_followed_through_what_it_decides(fn):
    diagnosis = expect(fn, jnp.array([0.0, 2.0, 5.0]), primitive="sqrt")
    assert diagnosis.chain[-1].primitive in ("div", "log") and "condition or index" in diagnosis.note


def test_a_nan_argument_is_followed_through_what_it_decides():
    diagnosis = locate(lambda x: 1 / (x > 0).sum(), jnp.array([jnp.nan]))
    assert (diagnosis.verdict, diagnosis.input.path) == ("input", "args[0]")


def test_a_nan_whose_decision_changes_nothing_is_not_blamed():
    def fn(x):
        chosen = jnp.sqrt(x - 1) > 0.5
        return jnp.log(chosen.sum() - 9.0)  # origin

    expect(fn, jnp.array([0.0, 2.0]))
