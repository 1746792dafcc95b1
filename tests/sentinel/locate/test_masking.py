"""Only a value that reaches an output is blamed, whichever operation stands in the way of the others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl_sentinel import locate
from tests.sentinel.locate.expect import expect

ORDER = np.array([2, 0, 2])
LOWER = np.tril(np.ones((3, 3), np.float32))

# Each maps a (3, 4) array to a few numbers that depend on some of its elements.
OPERATIONS = {
    "slice": lambda x: x[1:, ::2],
    "transpose and reshape": lambda x: x.T.reshape(2, 6)[1],
    "reverse": lambda x: x[::-1, ::-1][0, :3],
    "concatenate and split": lambda x: jnp.split(jnp.concatenate([x[2:], x[:1]], axis=1), [3], axis=1)[1],
    "stack and unstack": lambda x: jnp.unstack(jnp.stack([x[0], x[2]], axis=1))[1],
    "pad": lambda x: lax.pad(x, x[0, 0], [(-1, 0, 0), (1, -2, 1)])[1],
    "tile": lambda x: jnp.tile(x, (2, 2))[4, 3:6],
    "where": lambda x: jnp.where(jnp.arange(4) % 2 == 1, x, 0.0),
    "gather": lambda x: x[ORDER, ORDER + 1],
    "dynamic slice": lambda x: lax.dynamic_slice(x, (jnp.asarray(ORDER)[0], 1), (1, 2)),
    "dynamic update": lambda x: lax.dynamic_update_slice(x, jnp.zeros((3, 2)), (0, jnp.asarray(ORDER)[1])),
    "scatter": lambda x: x.at[ORDER].set(0.0),
    "scatter add": lambda x: jnp.zeros((3, 4)).at[ORDER].add(x)[2, 1:],
    "scatter mul": lambda x: jnp.ones((3, 4)).at[ORDER].mul(x)[2, 1:],
    "sum": lambda x: x.sum(0)[1:3],
    "product": lambda x: x.prod(1)[2],
    "max": lambda x: x.max(1)[1],
    "cumsum": lambda x: jnp.cumsum(x, axis=1)[1, 2],
    "cummax": lambda x: lax.cummax(x, axis=1, reverse=True)[1, 2],
    "matmul": lambda x: (x @ jnp.ones((4, 2)))[1],
    "batched einsum": lambda x: jnp.einsum("ib,ibj->bj", x, jnp.ones((3, 4, 2)))[2],
    "convolution": lambda x: jnp.convolve(x.ravel(), jnp.ones(3), mode="valid")[5],
    "pooling": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (1, 2), "VALID")[1, 1],
    "fft": lambda x: jnp.fft.rfft(x)[1, 0].real,
    "triangular solve": lambda x: jax.scipy.linalg.solve_triangular(LOWER, x, lower=True)[2, 1],
    "determinant": lambda x: jnp.linalg.det(jnp.eye(2) + x.reshape(3, 2, 2))[1],
    "sort": lambda x: lax.sort([jnp.arange(4.0)[::-1], x[1]], num_keys=1)[1][:2],
    "nan_to_num": lambda x: jnp.nan_to_num(x[0]) + x[1],
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_exactly_the_elements_that_reach_the_output_are_blamed(operation):
    """The reference is brute force: one NaN at a time, does the output show it?"""
    lone = np.where(np.eye(12, dtype=bool), np.nan, 1).astype(np.float32).reshape(12, 3, 4)
    compiled = jax.jit(operation)
    reaching = np.array([np.isnan(compiled(x)).any() for x in lone])
    assert 0 < reaching.sum() < 12

    origin = locate(lambda x: compiled(jnp.sqrt(x)), -np.ones((3, 4), np.float32)).origin
    assert (origin.primitive, origin.count) == ("sqrt", reaching.sum())
    assert origin.index == np.unravel_index(reaching.argmax(), (3, 4))


@pytest.mark.parametrize(
    "absorb",
    [jnp.tanh, lambda x: 1 / x, lambda x: jnp.minimum(x, 1.0), lambda x: jnp.exp(-x), jnp.sign],
    ids=["tanh", "reciprocal", "minimum", "exp", "sign"],
)
def test_an_absorbed_infinity_is_not_blamed(absorb):
    def f(x):
        harmless = absorb(jnp.exp(100 * x))
        return harmless + jnp.log(-x)  # origin

    expect(f, jnp.ones(2))


@pytest.mark.parametrize(
    "combine",
    [jnp.minimum, lambda big, nan: nan / big, lambda big, nan: jnp.stack([big, nan]).min(0)],
    ids=["minimum", "divide", "reduce"],
)
def test_an_infinity_that_loses_to_a_nan_is_not_blamed(combine):
    def f(x):
        big = jnp.exp(100 * x)
        nan = jnp.log(-x)  # origin
        return combine(big, nan)

    expect(f, jnp.ones(2))


def test_an_infinity_that_would_be_absorbed_is_not_blamed_for_meeting_a_nan():
    def policy(prior, x):
        log_prior = jnp.log(prior)
        scores = jnp.sqrt(x)  # origin
        return jax.nn.softmax(log_prior + scores)

    expect(policy, jnp.array([0.0, 0.5, 0.5]), jnp.array([1.0, -1.0, 1.0]), index=(1,))


def test_an_infinity_that_would_get_through_is_blamed_before_a_later_nan():
    def loss(x):
        big = jnp.exp(100 * x)  # origin
        return (big + jnp.sqrt(-x)).mean()

    expect(loss, jnp.ones(2))


def test_a_masked_nan_by_the_same_line():
    def root(x):
        return jnp.sqrt(x)  # origin

    def f(x):
        early = jnp.where(x > 0, root(x), 0.0)
        return early + root(x + 2.0)

    diagnosis = expect(jax.jit(f), jnp.array([-1.0, 4.0, -3.0]), index=(2,), count=1)
    assert diagnosis.origin.operands[0].value == -1.0
    assert diagnosis.origin.frames[1].code == "return early + root(x + 2.0)"


def test_the_earlier_of_two_faults_wins_even_in_a_later_output():
    def f(x):
        first = jnp.log(x)  # origin
        second = jnp.sqrt(x)
        return second, first

    assert expect(f, jnp.float32(-1)).output.path == "output[1]"


def test_a_discarded_branch_is_clean():
    def unit(v):
        size = jnp.linalg.norm(v)
        return lax.cond(size > 0, lambda: v / size, lambda: v)

    assert locate(jax.vmap(unit), jnp.ones((3, 2)).at[1].set(0.0)).verdict == "clean"


def test_a_masked_nan_argument_is_not_blamed():
    def f(x, y):
        return jnp.where(jnp.isnan(x), 0.0, x) + jnp.log(y)  # origin

    expect(f, jnp.array([jnp.nan, 1.0]), jnp.array([-1.0, 1.0]), index=(0,))


def test_a_deliberate_infinity_in_the_output_is_no_fault():
    diagnosis = locate(lambda x: jax.nn.log_softmax(jnp.where(x > 0, x, -jnp.inf)), jnp.array([1.0, -1.0]))
    assert (diagnosis.verdict, diagnosis.output.index) == ("clean", (1,))
    assert "test_masking.py" in diagnosis.note
