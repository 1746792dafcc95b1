"""The function raises, and a NaN is behind the error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

from jaxrl_sentinel import locate
from tests.sentinel.locate.expect import expect

pytestmark = pytest.mark.usefixtures("quick_compiles")


def refuse(x):
    if not np.isfinite(x).all():
        raise ValueError("refused")
    return x


def refuse_unless(ok):
    assert ok, "refused"


def checked(x):
    error, _ = checkify.checkify(lambda: checkify.check((x > -9).all(), "refused"))()
    error.throw()


CHECKS = {
    "pure_callback": lambda x: jax.pure_callback(refuse, x, x),
    "io_callback": lambda x: io_callback(refuse, x, x) * 0,
    "debug.callback on a flag": lambda x: jax.debug.callback(refuse_unless, jnp.isfinite(x).all()),
    "checkify": checked,
}


@pytest.mark.parametrize("name", CHECKS)
def test_the_nan_behind_an_error_is_located(name):
    def fn(x):
        harmless = jnp.nan_to_num(jnp.sqrt(-x))
        y = jnp.log(x - 1)  # origin
        result = CHECKS[name](2 * y)
        return harmless if result is None else harmless + result

    diagnosis = expect(fn, jnp.array([3.0, 0.5]), index=(1,), cause="log_of_negative")
    assert "refused" in diagnosis.error and "refused" in str(diagnosis) and len(diagnosis.origins) == 1


def test_an_error_in_a_loop_is_traced_to_the_earlier_step_that_made_the_nan():
    def step(total, t):
        total = total + jnp.sqrt(jnp.abs(t - 4) - 0.5)  # origin
        return lax.cond(t == 9, lambda: jax.pure_callback(refuse, total, total), lambda: total), None

    expect(jax.jit(lambda ts: lax.scan(step, 0.0, ts)[0]), jnp.arange(12.0), steps=(4,))


def test_checkifys_float_checks_are_followed():
    def fn(x):
        return jnp.arccos(2 * x).sum()  # origin

    def run(x):
        error, y = jax.jit(checkify.checkify(fn, checkify.float_checks))(x)
        error.throw()
        return y

    assert "nan generated" in expect(run, jnp.array([0.1, 0.7]), index=(1,)).error


def test_an_error_from_a_nan_argument_blames_the_argument():
    diagnosis = locate(lambda x: jax.pure_callback(refuse, x, x + 1), jnp.array([0.0, jnp.nan]))
    assert (diagnosis.verdict, diagnosis.input.path, diagnosis.input.index) == ("input", "args[0]", (1,))


@pytest.mark.parametrize(
    "fn",
    [lambda x: {}["refused"], lambda x: jax.debug.callback(refuse_unless, x > 1), lambda x: checked(x - 10)],
)
def test_an_error_with_no_nan_behind_it_is_raised_as_it_is(fn):
    with pytest.raises(Exception, match="refused"):
        locate(fn, jnp.float32(0))
