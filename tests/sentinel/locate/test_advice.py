"""Every origin is named, the remedy is in the user's terms, and it has been tried."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint

from jaxrl_sentinel import locate
from tests.sentinel.locate.expect import expect, marked

pytestmark = pytest.mark.usefixtures("quick_compiles")


def side_by_side(x):
    length = jnp.linalg.norm(x)  # origin
    angle = jnp.arccos(1 - x[0])  # origin
    return length + angle


def one_behind_the_other(x):
    def step(total, _):
        ratio = x[0] / x[1]  # origin
        ratio = jnp.where(x[1] > 0, ratio, 0.0)
        again = (ratio + total) / x[0]  # origin
        return jnp.where(x[0] > 0, again, total), None

    return lax.scan(step, x[0], length=3)[0]


def only_after_the_first_is_mended(x):
    unit = x / jnp.abs(x).sum()  # origin
    return jnp.log(unit).sum()  # origin


@pytest.mark.parametrize(
    "fn", [jax.grad(side_by_side), jax.grad(one_behind_the_other), only_after_the_first_is_mended]
)
def test_every_line_that_must_be_mended_is_named(fn):
    diagnosis = expect(fn, jnp.zeros(2))
    assert diagnosis.origins[0] == diagnosis.origin and all(marked(o.frames) for o in diagnosis.origins)
    assert len({origin.frames[0].line for origin in diagnosis.origins}) == len(diagnosis.origins) == 2
    assert diagnosis.cured and all(origin.frames[0].code in str(diagnosis) for origin in diagnosis.origins)


def test_a_divisor_that_is_tiny_but_not_zero_gets_a_remedy_that_works():
    def fn(d, guard=lambda d: d):
        return jnp.where(d > 1, d / guard(d), d)  # origin

    if jnp.isfinite(jax.grad(fn)(jnp.float32(1e-22))):
        pytest.skip("this version of JAX differentiates a division without squaring the divisor")
    assert expect(jax.grad(fn), jnp.float32(1e-22), cause="tiny_divisor").cured
    assert jax.grad(fn)(jnp.float32(1e-22), lambda d: jnp.where(jnp.abs(d) < 1e-15, 1.0, d)) == 1


def test_a_remedy_that_does_not_cure_is_said_not_to():
    diagnosis = locate(lambda x: jnp.exp(x) ** 9, jnp.float32(100))
    assert diagnosis.cured is False and "remains" in str(diagnosis)


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_custom_rules_own_line_is_named(around):
    @jax.custom_vjp
    def identity(x):
        return x

    def backward(x, cotangent):
        return (cotangent * jnp.log(x),)  # origin

    identity.defvjp(lambda x: (x, x), backward)

    @jax.custom_jvp
    def same(x):
        return x

    @same.defjvp
    def forward(primals, tangents):
        return primals[0], tangents[0] / primals[0]  # origin

    expect(jax.grad(identity), jnp.float32(0))
    for fn in (identity, same):
        looped = around(lambda x, fn=fn: lax.scan(lambda x, _: (fn(x), None), x, length=2)[0])
        origin = expect(jax.grad(looped), jnp.float32(0), phase="backward").origin
        assert any("lax.scan" in frame.code for frame in origin.frames)


def test_a_fault_in_odeints_adjoint_is_traced_into_the_dynamics():
    def drag(velocity, _):
        speed = jnp.sqrt(jnp.sum(velocity**2))  # origin
        return -speed * velocity

    def loss(velocity):
        return odeint(drag, velocity, jnp.array([0.0, 1.0])).sum()

    expect(jax.grad(loss), jnp.zeros(2), phase="backward")


@pytest.mark.parametrize(
    ("fn", "x", "words"),
    [
        (jax.hessian(lambda x: (x ** jnp.array([2.0, 1.0])).sum()), [1.0, 0.0], ["exponent", "Python int"]),
        (jax.grad(lambda p: jnp.power(-2.0, p)), 2.0, ["`jnp.power`", "negative base"]),
        (jax.grad(lambda x: jnp.arccosh(x)), 1.0, ["derivative of `jnp.arccosh`", "1 + eps"]),
        (jax.grad(lambda x: jnp.cbrt(x)), 0.0, ["cube root"]),
        (jax.grad(lambda x: jnp.std(x * jnp.ones(2))), 0.0, ["derivative of `jnp.std`"]),
        (lambda p: jax.scipy.special.logit(p), 1.0, ["logit", "probability"]),
        (lambda t: jax.scipy.linalg.expm(-t * jnp.eye(2)), 1e7, ["expm", "max_squarings"]),
        (
            lambda b: jax.scipy.sparse.linalg.cg(jnp.diag(jnp.array([1.0, 1e-37])), b, tol=0)[0],
            [1.0, 1e3],
            ["`jax.scipy.sparse.linalg.cg`", "definite"],
        ),
        (lambda x: jnp.mean(x), [3e38, 3e38], ["too large"]),
        (lambda x: jnp.mean(x, where=x > 1), [0.0], ["`jnp.mean`", "count"]),
    ],
)
def test_the_remedy_speaks_of_the_function_that_was_called(fn, x, words):
    remedy = locate(fn, jnp.array(x)).remedy
    assert all(word in remedy for word in words), remedy


def test_expm_needs_more_squarings_from_the_norm_that_the_remedy_gives():
    finite = [bool(jnp.isfinite(jax.scipy.linalg.expm(-norm * jnp.eye(2))).all()) for norm in (4e5, 6e5)]
    assert finite == [True, False]


def spring(state):
    x, speed = state
    speed = speed - 5 * x
    return x + speed, speed


RATE = (3 + 5**0.5) / 2  # the larger eigenvalue of that step


def nested(x):
    return lax.fori_loop(0, 4, lambda _, s: lax.fori_loop(0, 60, lambda _, s: spring(s), s), (x, 0.0))


def unrolled(x):
    def step(state, _):
        for _ in range(40):
            state = spring(state)
        return state, None

    return lax.scan(step, (x, 0.0), length=4)[0]


def squared_afterwards(x):
    return jnp.square(lax.fori_loop(0, 60, lambda _, s: spring(s), (x, 0.0))[0])


def with_no_loop(x):
    state = x, 0.0
    for _ in range(100):
        state = spring(state)
    return state


@pytest.mark.parametrize(
    ("fn", "substeps", "horizon"),
    [(nested, 60, 90), (unrolled, 40, 90), (squared_afterwards, None, 60), (with_no_loop, None, 90)],
)
def test_a_forward_blow_up_has_a_rate(fn, substeps, horizon):
    growth = locate(fn, jnp.float32(1)).growth
    assert (growth.of, growth.substeps) == ("value", substeps)
    assert growth.per_step == pytest.approx(RATE, rel=0.05) and abs(growth.horizon - horizon) <= 2


def test_a_blow_up_that_ends_in_an_error_has_a_rate():
    def fn(x):
        y = nested(x)[0]
        return jax.pure_callback(lambda y: np.asarray_chkfinite(y), y, y)

    assert locate(fn, jnp.float32(1)).growth.substeps == 60


def test_a_runaway_from_a_cubic_force_has_a_rate():
    diagnosis = locate(lambda x: lax.fori_loop(0, 20, lambda _, x: x - x**3, x), jnp.float32(1.5))
    assert diagnosis.cause == "growth"
