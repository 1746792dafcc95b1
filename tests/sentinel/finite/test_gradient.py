"""`check_gradient`, on each kind of fault, and on programs that only look faulty."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxrl_sentinel import check_gradient
from tests.sentinel.finite.expect import expect
from tests.sentinel.finite.healthy import normal

pytestmark = pytest.mark.usefixtures("quick_compiles")
X = np.array([0.3, -0.8, 1.1, 0.6], np.float32)


def sine_with_slope(factor):
    sine = jax.custom_jvp(lambda x, step: jnp.sin(x))
    sine.defjvp(lambda xs, dxs: (jnp.sin(xs[0]), factor(xs[1]) * jnp.cos(xs[0]) * dxs[0]))
    return sine


def steep_sine(x):
    return sine_with_slope(lambda _: 1.5)(x, 0)  # origin


def test_both_numbers_are_given_for_one_element():
    report = expect(check_gradient(steep_sine, X), "wrong")
    assert report.input.index == report.output.index == report.origin.index
    slope = np.cos(X[report.input.index])
    assert (report.derivative, report.left, report.right) == pytest.approx((1.5 * slope, slope, slope), 1e-3)


def on_a_mesh(fn):
    return jax.shard_map(fn, mesh=jax.sharding.Mesh(jax.devices(), "i"), in_specs=P("i"), out_specs=P("i"))


@pytest.mark.parametrize(
    "transform",
    [
        jax.pmap,
        on_a_mesh,
        lambda fn: jax.jit(jax.vmap(jax.checkpoint(fn))),
        lambda fn: lambda x: lax.cond(x[0] > 0, fn, jnp.cos, x),
        lambda fn: lambda x: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, fn(s[1])), (0, x))[1],
        lambda fn: lambda x: {"large": 1e6 * jnp.cos(x), "small": 1e-4 * fn(x), "count": (x > 0).sum()},
    ],
)
def test_a_wrong_rule_is_found_inside(transform):
    expect(check_gradient(transform(steep_sine), X), "wrong")


def test_a_rule_that_is_wrong_in_one_step():
    sine = sine_with_slope(lambda step: jnp.where(step == 7, -1, 1))

    def rollout(x):
        return lax.scan(lambda x, step: (x + 0.1 * sine(x, step), None), x, jnp.arange(20))[0]  # origin

    expect(check_gradient(rollout, X), "wrong", steps=(7,))


def test_a_backward_rule_that_swaps_its_results():
    product = jax.custom_vjp(jnp.multiply)
    product.defvjp(lambda a, b: (a * b, (a, b)), lambda saved, g: (g * saved[0], g * saved[1]))

    def loss(x):
        return jnp.tanh(product(jnp.exp(x), jax.nn.relu(x + 2))).sum()  # origin

    assert expect(check_gradient(loss, X), "wrong", phase="backward").modes == ("reverse",)


@pytest.mark.parametrize("seed", range(4))
def test_a_wrong_rule_around_a_callback_in_float32(seed):
    exp = jax.custom_jvp(lambda x: jax.pure_callback(np.exp, x, x))
    exp.defjvp(lambda xs, dxs: (exp(xs[0]), 2 * exp(xs[0]) * dxs[0]))
    expect(check_gradient(lambda x: exp(x).sum(), normal(3, seed=seed)), "wrong")  # origin


def test_a_solver_that_has_not_converged():
    matrix = np.diag([1.0, 5, 30, 200]).astype(np.float32)

    def solved(b, iterations):
        return jax.scipy.sparse.linalg.cg(matrix, b, tol=1e-12, maxiter=iterations)[0]  # origin

    assert "converge" in expect(check_gradient(solved, X, 2), "wrong").remedy
    assert check_gradient(solved, X, 20).verdict == "agrees"


def guard_by_where(x):
    return jnp.where(jnp.isclose(x, 0), 0, jnp.sin(x))  # origin


def guard_by_cond(x):
    return lax.cond(x == 0, jnp.zeros_like, jnp.expm1, x)  # origin


def guard_by_product(x):
    return (x != 0) * jnp.tanh(x)  # origin


@pytest.mark.parametrize("guarded", [guard_by_where, guard_by_cond, guard_by_product])
def test_a_guard_that_takes_the_slope_away(guarded):
    report = expect(check_gradient(guarded, jnp.zeros(())), "wrong")
    assert (report.derivative, round(report.right, 3)) == (0, 1) and "Taylor" in report.remedy


def test_two_kinks_that_cancel():
    def identity(x):
        return jax.nn.relu(x) - jax.nn.relu(-x)  # origin

    expect(check_gradient(identity, jnp.zeros(2)), "wrong")


def test_a_gradient_that_is_not_finite():
    def squared_length(x):
        return jnp.linalg.norm(x) ** 2  # origin

    assert "nan" in expect(check_gradient(squared_length, jnp.zeros(3)), "wrong").note


@pytest.mark.parametrize(
    ("fn", "sides"),
    [
        (lambda x: jnp.abs(x - 1), (-1, 1)),  # origin
        (lambda x: jnp.clip(2 * x, -2, 2), (2, 0)),  # origin
        (lambda x: jnp.array([x, 1.0]).max(), (0, 1)),  # origin
        (lambda x: jnp.where(x > 1, 3 * x - 2, x), (1, 3)),  # origin
    ],
)
def test_a_kink_has_two_slopes(fn, sides):
    report = expect(check_gradient(fn, jnp.ones(())), "kink")
    assert (report.left, report.right) == pytest.approx(sides, abs=1e-3)
    assert check_gradient(fn, jnp.float32(1.0001)).verdict == "agrees"


def test_a_contact_that_begins_at_one_step():
    def fall(height, _):
        return height - 0.25, jnp.maximum(-height, 0)  # origin

    report = check_gradient(lambda height: lax.scan(fall, height, length=8)[1].sum(), jnp.float32(1.25))
    expect(report, "kink", steps=(5,), primitive="max")


@pytest.mark.parametrize(
    "flat",
    [
        lambda x: jnp.round(4 * x),  # origin
        lambda x: (x > 0.1).mean(),  # origin
        lambda x: jnp.asarray(X)[(2 * x).astype(int)],  # origin
        lambda x: jax.random.categorical(jax.random.key(0), x),  # origin
    ],
)
def test_a_cut_is_found_beside_an_argument_that_has_a_slope(flat):
    report = check_gradient(lambda p: jnp.sum(p["a"] * flat(p["b"])), {"a": X, "b": X})
    assert expect(report, "cut").input.path == "args[0]['b']"


def test_whole_numbers_are_a_label_unless_they_are_scaled():
    def delayed(gain, delay):
        return gain * jnp.asarray(X)[(delay / 0.5).astype(int)]  # origin

    expect(check_gradient(delayed, X, jnp.ones(())), "cut")
    assert "labels: args[1]" in check_gradient(lambda x, done: jnp.where(done, 0, x), X, jnp.zeros(4)).note


def logistic_map(steps, sine=lambda x, step: jnp.sin(x)):
    def step(x, number):
        return 0.99 * sine(np.pi * x, number), None  # origin

    return lambda x: lax.scan(step, x, jnp.arange(steps))[0]


@pytest.mark.parametrize("steps", [80, 3000])
def test_chaos_is_checked_step_by_step(steps):
    x, logs = 0.3, []
    for _ in range(steps):
        x, logs = 0.99 * np.sin(np.pi * x), [*logs, np.log(abs(0.99 * np.pi * np.cos(np.pi * x)))]
    report = check_gradient(logistic_map(steps), jnp.float32(0.3))
    assert report.verdict == "agrees" and not report.unchecked and report.growth.steps == steps, report
    assert report.growth.per_step == pytest.approx(np.exp(np.mean(logs)), rel=0.1)


def test_a_wrong_rule_is_found_in_chaos():
    sine = sine_with_slope(lambda step: jnp.where(step == 40, 2, 1))
    expect(check_gradient(logistic_map(80, sine), jnp.float32(0.3)), "wrong", steps=(40,))


def fixed_point(a):
    """The solver's own steps are stopped, and the implicit function theorem supplies the slope."""

    def solve(f, x):
        return lax.fori_loop(0, 60, lambda _, x: lax.stop_gradient(x - f(x)), x)

    return lax.custom_root(lambda x: x - 0.5 * jnp.cos(a * x), 0.0, solve, lambda g, y: y / g(1.0))


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (fixed_point, [0.7]),
        (lambda x: x * lax.stop_gradient(x), [X]),
        (lambda x, label: jnp.where(label == 1, x, -x), [X, np.array([1.0, 0, 0, 1])]),
        (lambda x, one_hot: x[one_hot.argmax(-1)], [X, np.eye(4, dtype=np.float32)]),
        (lambda x: jnp.linalg.norm(x.astype(jnp.float16) - x) + x, [X]),  # a norm of 0 only in float64
        (lambda z: jnp.conj(z) * jnp.exp(z), [X + 1j * X[::-1]]),
        (jnp.tanh, [X.astype(jnp.bfloat16)]),
        (lambda x: jax.nn.log_softmax(jnp.where(X > 0, x, -jnp.inf)), [X]),
        (lambda x: jnp.log(x) + jnp.sqrt(x), [np.array([1e-9, 1e9], np.float32)]),
    ],
)
def test_programs_that_only_look_faulty(fn, args):
    assert (report := check_gradient(fn, *args)).verdict == "agrees", report


def test_a_guard_inside_a_diffrax_solve():
    diffrax = pytest.importorskip("diffrax")

    def solve(push, force):
        term = diffrax.ODETerm(lambda t, y, _: force(push) - y)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, 1.0, max_steps=8).ys

    expect(check_gradient(solve, jnp.zeros(()), guard_by_where), "wrong")
