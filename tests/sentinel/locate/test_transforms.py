"""`locate` sees through JAX's transformations and the libraries built on them."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from jaxrl_sentinel import locate
from tests.sentinel.locate.expect import expect

X = np.array([1.0, 0.0, 4.0], np.float32)


def total_root(x):
    return jnp.sqrt(x).sum()  # origin


@pytest.mark.parametrize(
    ("transform", "phase"),
    [
        (jax.grad, "backward"),
        (jax.jacrev, "backward"),
        (jax.jacfwd, "forward"),
        (jax.hessian, "backward"),
        (lambda f: lambda x: jax.jvp(f, (x,), (jnp.ones(3),)), "forward"),
        (lambda f: jax.grad(jax.checkpoint(f)), "backward"),
        (lambda f: jax.jit(jax.grad(jax.jit(jax.named_call(f, name="transpose")))), "backward"),
        (lambda f: jax.jacfwd(jax.named_call(f, name="transpose")), "forward"),
        (lambda f: jax.grad(lambda x: lax.switch(x.argmax(), [jnp.sum, jnp.mean, f], x)), "backward"),
    ],
    ids=["grad", "jacrev", "jacfwd", "hessian", "jvp", "remat", "nested jit", "named scope", "switch"],
)
def test_derivatives(transform, phase):
    expect(transform(total_root), X, phase=phase, index=(1,), steps=(), replica=None)


def test_a_forward_fault_under_remat_stays_forward():
    expect(jax.value_and_grad(jax.checkpoint(total_root)), X - 0.5, phase="forward", primitive="sqrt")


def test_custom_jvp_rule():
    @jax.custom_jvp
    def softplus(x):
        return jnp.logaddexp(x, 0.0)

    @softplus.defjvp
    def rule(primals, tangents):
        slope = jnp.exp(primals[0]) / (1 + jnp.exp(primals[0]))  # origin
        return softplus(*primals), slope * tangents[0]

    expect(jax.vmap(jax.grad(softplus)), 100 * X[1:], phase="backward", primitive="exp", index=(1,))


def test_custom_vjp_rule():
    @jax.custom_vjp
    def unit_gradient(x):
        return x

    unit_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.abs(g),))  # the rule

    def loss(x):
        y = unit_gradient(x)  # the call
        return (y * X).sum()

    origin = locate(jax.grad(loss), X).origin
    assert (origin.phase, origin.primitive, origin.index) == ("backward", "div", (1,))
    named = [frame.code.rpartition("# ")[2] for frame in origin.frames]
    assert named == ["the rule", "the call"]


def test_the_primal_of_custom_derivatives():
    def root(x):
        return jnp.sqrt(x)  # origin

    with_vjp, with_jvp = jax.custom_vjp(root), jax.custom_jvp(root)
    with_vjp.defvjp(lambda x: (root(x), None), lambda _, g: (g,))
    with_jvp.defjvp(lambda primals, tangents: (root(*primals), tangents[0]))
    expect(with_vjp, X - 0.5, index=(1,))
    expect(with_jvp, X - 0.5, index=(1,))


def test_an_iterative_solver_calls_back_into_user_code():
    def solve(diagonal):
        def matvec(v):
            return v * jnp.sqrt(diagonal)  # origin

        return jax.scipy.sparse.linalg.cg(matvec, jnp.ones(3), x0=jnp.ones(3))[0] + matvec(jnp.ones(3))

    expect(solve, X - 0.5, index=(1,))


def test_a_root_finder():
    def root(a):
        def newton(f, x):
            return lax.fori_loop(0, 5, lambda _, x: x - f(x) / (2 * x), x)  # origin

        return lax.custom_root(lambda x: x * x - a, 1.0, newton, lambda g, y: y / g(1.0))

    expect(root, jnp.float32(-1), steps=(1,), primitive="div")


def test_a_callback_is_one_step():
    def host_log(x):
        with np.errstate(invalid="ignore"):
            return np.log(x)

    def f(x):
        masked = jnp.sqrt(x + 2)
        return jax.pure_callback(host_log, x, masked - 1)[1:]  # origin

    diagnosis = expect(f, jnp.array([-3.0, 7.0, -1.5]), primitive="pure_callback", index=(2,), opaque=True)
    assert "cannot be entered" in str(diagnosis)


def test_a_nan_is_followed_through_a_callback():
    def f(x):
        root = jnp.sqrt(x)  # origin
        return jax.pure_callback(lambda y: 2 * y, x, root)[1:]

    expect(f, jnp.array([-1.0, 1.0, -1.0]), index=(2,), opaque=False)


def test_a_function_that_uses_references_is_one_step():
    @jax.jit
    def accumulate(x):
        total = jax.new_ref(jnp.zeros(3))
        total[...] += jnp.log(x)
        return total[...]

    def f(x):
        return accumulate(x)  # origin

    expect(f, X, index=(1,), opaque=True)


def test_prints_run_once(capsys):
    def f(x):
        jax.debug.print("running")
        return jnp.log(x)  # origin

    expect(jax.jit(f), X)
    jax.effects_barrier()
    assert capsys.readouterr().out == "running\n"


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey], ids=["typed", "raw"])
def test_random_numbers_are_replayed(make_key):
    def draws(key):
        def step(key, _):
            key, subkey = jax.random.split(key)
            return key, jax.random.normal(subkey, (3,)) + 2.0

        return lax.scan(step, key, length=50)[1]

    def f(key):
        return jnp.log(draws(key))  # origin

    first = np.argwhere(np.asarray(draws(make_key(1))) < 0)[0]
    expect(f, make_key(1), index=tuple(first))


def test_linen_layer_is_named_with_the_line_that_calls_it():
    class Policy(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return nn.LayerNorm(epsilon=0.0)(nn.Dense(4)(obs))  # origin

    obs = jnp.ones((3, 2)).at[1].set(0.0)
    diagnosis = expect(jax.jit(Policy().apply), Policy().init(jax.random.key(0), obs), obs, index=(1, 0))
    assert diagnosis.origin.frames[0].file.endswith("normalization.py")
    assert "flax/linen/normalization.py" in str(diagnosis) and "called by" in str(diagnosis)


def test_optax_update_is_named_with_the_line_that_calls_it():
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3, eps=0.0))

    def update(params, grads):
        updates, _ = optimiser.update(grads, optimiser.init(params))  # origin
        return optax.apply_updates(params, updates)

    diagnosis = expect(jax.jit(update), {"w": jnp.ones(3)}, {"w": X}, phase="forward", index=(1,))
    assert "optax" in diagnosis.origin.frames[0].file


def test_nnx_step_that_spoils_its_model_in_place(nnx):
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    def loss(model, obs):
        return jnp.linalg.norm(model(obs), axis=-1).sum()  # origin

    @nnx.jit
    def step(model, optimiser, obs):
        value, grads = nnx.value_and_grad(loss)(model, obs)
        optimiser.update(model, grads)
        return value

    diagnosis = expect(step, model, optimiser, jnp.ones((3, 2)).at[1].set(0), phase="backward", index=(1,))
    assert diagnosis.output.path.startswith("args[0]")
    assert np.isfinite(model.kernel[...]).all()


def test_keyword_and_non_array_arguments():
    def f(x, mode, *, count, transform, scale, fn):
        assert fn is None
        if mode == "log" and scale > 0:
            return transform(jnp.log(x[:count] * scale)), "label", count  # origin

    kwargs = {"count": 2, "transform": jnp.negative, "scale": 0.5, "fn": None}
    expect(f, X, "log", kwargs=kwargs, index=(1,))


@pytest.mark.parametrize("method", [False, True])
def test_a_model_that_is_the_function_is_an_input_too(method, nnx):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.dropout = nnx.Linear(2, 32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return 1 / self.dropout(self.linear(x))  # origin

    model, x = Model(nnx.Rngs(0)), jnp.ones(2)
    fn = model.__call__ if method else model
    assert expect(fn, x).origin.index == (np.isinf(fn(x)).argmax(),)
    model.linear.bias[...] = jnp.full(32, jnp.nan)
    assert locate(fn, x).input.path.startswith("fn.linear.bias")


def test_arguments_that_decide_shapes_and_branches():
    def f(x, mask, order, count):
        if order > 2:
            return x[mask] / jnp.linalg.norm(x[1:count], order)  # origin

    x = jnp.array(X)
    expect(f, x, np.array([False, True, True]), np.inf, jnp.int32(2), cause="division_by_zero")
    assert locate(f, np.full(3, np.nan), X > 0, np.inf, 2).input.path == "args[0]"


def test_donated_arguments_survive():
    @functools.partial(jax.jit, donate_argnums=0, static_argnums=1)
    def f(x, shift):
        return jnp.log(x + shift)  # origin

    x = jnp.array(X)
    expect(f, x, 0.0, index=(1,))
    np.testing.assert_array_equal(x, X)


def test_float64_programs():
    def f(x):
        return lax.fori_loop(0, 5, lambda _, x: jnp.exp(x), x)  # origin

    with jax.enable_x64(True):
        assert expect(f, np.array([0.0, 2.0]), steps=(2,), index=(1,)).origin.result.dtype == "float64"


@pytest.mark.parametrize("flag", [jax.debug_nans, jax.debug_infs], ids=["nans", "infs"])
def test_jax_own_checks_do_not_get_in_the_way(flag):
    with flag(True):
        assert locate(jax.jit(jax.grad(total_root)), X - 1).verdict == "located"
