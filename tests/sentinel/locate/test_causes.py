"""The usual faults: each is found at its line and element, and gets the remedy that fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl_sentinel import locate
from tests.sentinel.locate.expect import expect

V = np.array([4.0, 0.0, -1.0], np.float32)


def test_division_in_the_unselected_branch():
    def centre(moment):
        ratio = moment / V  # origin
        return jnp.where(V != 0, ratio, 0.0).sum()

    expect(jax.value_and_grad(centre), jnp.ones(3), phase="backward", index=(1,), cause="where_guard")


def test_root_of_a_negative_in_the_unselected_branch():
    def loss(x):
        root = jnp.sqrt(x)  # origin
        return jnp.where(x > 0, root, 0.0).sum()

    x = jnp.array([4.0, -1.0])
    expect(jax.jit(jax.value_and_grad(loss)), x, phase="backward", index=(1,), cause="where_guard")


def test_the_same_root_unguarded_is_a_forward_fault():
    def loss(x):
        return jnp.sqrt(x).sum()  # origin

    x = jnp.array([4.0, -1.0])
    expect(jax.value_and_grad(loss), x, phase="forward", primitive="sqrt", cause="root_of_negative")
    expect(jax.grad(loss), x, phase="backward", primitive="sqrt", cause="root_of_negative")


def test_norm_at_zero():
    def speed(velocity):
        size = jnp.linalg.norm(velocity, axis=-1)  # origin
        return jnp.log(size + 1e-8).sum()

    velocity = jnp.ones((4, 3)).at[2].set(0.0)
    expect(jax.jit(jax.grad(speed)), velocity, phase="backward", index=(2,), cause="norm_at_zero")


@pytest.mark.parametrize("root", [jnp.sqrt, jnp.cbrt, lambda x: x**0.5], ids=["sqrt", "cbrt", "power"])
def test_root_at_zero(root):
    diagnosis = locate(jax.grad(lambda x: root(x).sum()), V[:2])
    assert (diagnosis.origin.index, diagnosis.cause) == ((1,), "root_at_zero")


def test_log_of_zero_and_its_derivative():
    def loss(p):
        return jnp.log(p).sum()  # origin

    expect(loss, V[:2], primitive="log", index=(1,), cause="log_of_zero")
    expect(jax.grad(loss), V[:2], primitive="div", index=(1,), cause="log_of_zero")
    expect(loss, V[::2], primitive="log", index=(1,), cause="log_of_negative")


def test_arccos_in_one_row_of_thousands():
    def angle(cosine):
        return jnp.arccos(cosine)  # origin

    cosines = jnp.linspace(-0.9, 0.9, 5000).at[2741].set(1.0)
    expect(jax.vmap(jax.grad(angle)), cosines, phase="backward", index=(2741,), cause="arccos_at_one")
    expect(angle, cosines * 1.001, phase="forward", index=(2741,), cause="arccos_at_one")


def test_recovering_a_squashed_sample():
    def recover(raw):
        action = jnp.tanh(raw)
        return jnp.arctanh(action) - raw  # origin

    expect(jax.jit(recover), jnp.array([0.3, 12.0]), index=(1,), cause="arctanh_at_one")


def test_an_overflow_that_later_becomes_a_nan_shows_the_chain():
    def surrogate(log_ratio, advantage):
        ratio = jnp.exp(log_ratio)  # origin
        weighted = ratio * advantage
        return weighted.mean()

    diagnosis = expect(surrogate, jnp.array([0.1, 100.0]), jnp.array([1.0, 0.0]), cause="exp_overflow")
    (link,) = diagnosis.chain
    assert [operand.value for operand in diagnosis.origin.operands] == [100.0]
    assert [operand.value for operand in link.operands] == [np.inf, 0.0]
    assert link.frames[0].code == "weighted = ratio * advantage"


def test_a_mask_is_an_operand_and_the_product_is_the_origin():
    def entropy(logits, legal):
        log_p = jax.nn.log_softmax(jnp.where(legal, logits, -jnp.inf))
        return -(jnp.exp(log_p) * log_p).sum(), log_p  # origin

    diagnosis = expect(entropy, V, V >= 0, primitive="mul", index=(2,), cause="zero_times_inf")
    assert f":{diagnosis.origin.frames[0].line - 1}" in diagnosis.note


def test_a_mask_that_is_an_argument_is_an_operand_too():
    def attend(scores, mask):
        masked = scores + mask
        return jax.nn.softmax(masked)  # origin

    mask = jnp.array([[0.0, -jnp.inf], [-jnp.inf, -jnp.inf]])
    diagnosis = expect(attend, jnp.ones((2, 2)), mask, index=(1, 0), cause="inf_minus_inf")
    assert "args[1]" in diagnosis.note


def test_float16_underflow():
    def adam(grads):
        square = 0.001 * grads**2
        return grads / (jnp.sqrt(square / 0.001) + 1e-8)  # origin

    diagnosis = expect(adam, jnp.array([0.02, 0.005], jnp.float16), index=(1,), cause="float16_underflow")
    assert [operand.dtype for operand in diagnosis.origin.operands] == ["float16", "float16"]
    assert diagnosis.try_precision() == {"float64": True, "highest_matmul": False}


@pytest.mark.parametrize(("transform", "phase"), [(jax.jit, "forward"), (jax.grad, "backward")])
def test_a_loss_scale_that_float16_cannot_hold(transform, phase):
    def scaled(x):
        loss = jnp.square(x).mean()
        return loss * 2.0**16  # origin

    with np.errstate(over="ignore"):
        expect(transform(scaled), jnp.arange(3, dtype=jnp.float16), phase=phase, cause="float16_factor")


def test_a_float16_mask_built_by_a_product_is_deliberate():
    assert locate(lambda x: x + jnp.ones_like(x) * -jnp.inf, jnp.ones(3, jnp.float16)).verdict == "clean"


def test_float16_overflow_in_a_cast():
    def narrow(x):
        return (x * 1e3).astype(jnp.float16)  # origin

    expect(narrow, jnp.array([1.0, 70.0]), index=(1,), cause="float16_overflow")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_overflow_inside_a_matrix_product(dtype):
    def project(a):
        return a @ a.T  # origin

    a = jnp.ones((3, 2), dtype).at[1].set(2e19)
    diagnosis = expect(project, a, primitive="dot_general", index=(1, 1), cause="overflow")
    assert diagnosis.origin.operands[0].max == pytest.approx(2e19, rel=0.01)


def test_zero_spread():
    def normalise(batch):
        return (batch - batch.mean()) / batch.std()  # origin

    def spread(batch):
        return batch.std()  # origin

    expect(normalise, jnp.ones(8), cause="zero_spread")
    expect(jax.grad(spread), jnp.ones(8), cause="zero_spread")


def test_cholesky_of_one_matrix_in_a_batch():
    def solve(matrices, b):
        factor = jnp.linalg.cholesky(matrices)  # origin
        return jax.scipy.linalg.solve_triangular(factor, b, lower=True)[1:]

    matrices = jnp.array([-1.0, 1.0, -1.0])[:, None, None] * jnp.eye(2)
    diagnosis = expect(solve, matrices, jnp.ones((3, 2, 1)), index=(2, 0, 0), cause="cholesky")
    assert diagnosis.try_precision() == {"float64": False, "highest_matmul": False}


def test_float64_rescues_a_cholesky_that_rounding_broke():
    def factor(x):
        return jnp.linalg.cholesky(jnp.outer(x, x) + 1e-9 * jnp.eye(2))  # origin

    assert expect(factor, jnp.ones(2), cause="cholesky").try_precision()["float64"]


def test_singular_solve():
    def solve(a):
        return jnp.linalg.solve(a, jnp.array([1.0, 2.0]))  # origin

    expect(solve, jnp.ones((2, 2)), cause="singular_matrix")


def test_index_out_of_range():
    def chosen(log_p, action):
        return jnp.take_along_axis(log_p, action[:, None], axis=1).sum()  # origin

    expect(chosen, jnp.ones((3, 4)), jnp.array([0, 4, 3]), index=(1, 0), cause="index_out_of_range")


def test_nan_literal_is_blamed_where_it_is_selected():
    def reward(x):
        return jnp.where(x < 0, jnp.nan, x).sum()  # origin

    expect(jax.jit(reward), V, primitive="select_n", index=(2,), cause="nan_constant")


def test_a_buffer_of_nans_is_blamed_where_it_is_made():
    def fill(x):
        buffer = jnp.full(5, jnp.nan)  # origin
        return lax.fori_loop(0, 3, lambda i, b: b.at[i].set(x[i]), buffer).sum()

    expect(fill, jnp.asarray(V), steps=(), index=(3,), cause="nan_constant")


def test_nan_in_an_array_that_is_closed_over():
    table = jnp.ones(4).at[2].set(jnp.nan)

    def scale(x):
        return x * table  # origin

    expect(scale, jnp.ones(4), index=(2,), cause="nan_constant")


def test_nan_returned_by_a_branch():
    def guarded(x):
        return lax.cond(x > 0, lambda: x, lambda: jnp.nan)  # origin

    expect(guarded, jnp.float32(-1), cause="nan_constant")


def test_variance_of_one_sample():
    def spread(x):
        return x.std(ddof=1)  # origin

    expect(spread, jnp.ones(1))


def test_median_hands_a_nan_on():
    def centre(x):
        logs = jnp.log(x)  # origin
        return jnp.median(logs, axis=1)[1]

    expect(centre, jnp.array([[-1.0, 1.0, 2.0], [1.0, 2.0, -1.0]]), primitive="log", index=(1, 2))


def test_an_infinity_that_a_library_function_returns_is_not_a_mask():
    def volume(a):
        return jnp.linalg.slogdet(a)[1]  # origin

    def surprise(x):
        return -jax.scipy.stats.uniform.logpdf(x).sum()  # origin

    expect(volume, jnp.ones((4, 4)), cause="outside_domain")
    expect(surprise, jnp.array([0.5, 2.0]), index=(1,), cause="outside_domain")


def test_derivatives_of_angles_and_eigenvectors():
    def angle(v):
        return jnp.arctan2(v[0], v[1])  # origin

    def axes(a):
        return jnp.linalg.eigh(a)[1].sum()  # origin

    expect(jax.grad(angle), jnp.zeros(2), cause="arctan2_at_zero")
    expect(jax.grad(axes), jnp.eye(2), cause="repeated_eigenvalues")


def test_a_constant_output():
    origin = locate(lambda: jnp.nan).origin
    assert (origin.primitive, origin.frames) == ("constant", ())


def test_complex_values():
    def spectrum(x):
        inverse = 1 / jnp.fft.fft(x)  # origin
        return jnp.abs(jnp.fft.ifft(inverse))

    expect(spectrum, jnp.ones(4), primitive="div", index=(1,))
