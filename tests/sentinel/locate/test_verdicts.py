"""The verdicts other than "located", the report's forms, and what `locate` refuses."""

import itertools
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

from jaxrl_sentinel import locate
from jaxrl_sentinel.sentinel.locate import locate_progress
from tests.sentinel.locate.expect import expect


def test_a_finite_function_is_clean_without_being_traced():
    diagnosis = locate(lambda x: x if x > 0 else -x, jnp.float32(2))
    assert (diagnosis.verdict, str(diagnosis)) == ("clean", "clean: every output is finite")
    with pytest.raises(ValueError, match="nothing to rerun"):
        diagnosis.try_precision()


def test_a_function_without_float_outputs_is_told_so():
    assert "no floating-point values" in str(locate(lambda x: jnp.log(x).argmax(), -jnp.ones(2)))


@pytest.mark.parametrize(
    ("args", "kwargs", "path", "index"),
    [
        (({"reward": jnp.ones(4).at[3].set(jnp.nan)},), {}, "args[0]['reward']", (3,)),
        (({"reward": np.array([1.0, np.nan])},), {}, "args[0]['reward']", (1,)),
        (({"reward": jnp.ones(2).at[1].set(jnp.inf)},), {}, "args[0]['reward']", (1,)),
        (({"reward": jnp.ones(2)},), {"scale": float("nan")}, "kwargs['scale']", ()),
    ],
    ids=["nan", "numpy", "infinity", "python float"],
)
def test_a_bad_argument(args, kwargs, path, index):
    diagnosis = locate(lambda batch, scale=1.0: (batch["reward"] * scale).mean(), *args, **kwargs)
    assert (diagnosis.verdict, diagnosis.input.path, diagnosis.input.index) == ("input", path, index)
    assert path in str(diagnosis)


def test_an_argument_that_is_infinite_only_in_float32():
    diagnosis = locate(jax.jit(jnp.negative), np.array([1.0, 1e300]))
    assert (diagnosis.input.index, diagnosis.note) == ((1,), "It is 1e+300, which is too large for float32.")


def test_a_nan_argument_outranks_a_fault():
    assert locate(lambda x: (jnp.log(-1.0), x), jnp.float32(jnp.nan)).verdict == "input"


def rounding_error(a, b):
    """Zero when the product is rounded first, as b was. A fused multiply-add leaves its rounding error."""
    scaled = jnp.tanh(a) + 1.0
    residual = a * a - b
    return jnp.sqrt(residual) * scaled


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_fault_of_fusion_has_a_line_and_a_remedy_that_works(in_loop):
    a = np.linspace(1.1, 1.9, 16, dtype=np.float32)
    fn = jax.jit(
        (lambda a, b: lax.map(lambda ab: rounding_error(*ab), (a, b))) if in_loop else rounding_error
    )
    if np.isfinite(fn(a, a * a)).all():
        pytest.skip("this processor does not fuse multiply and add")
    diagnosis = locate(fn, a, a * a)
    assert (diagnosis.verdict, diagnosis.cause, diagnosis.cured) == ("located", "fusion", True)
    assert diagnosis.origin.frames[0].code == "return jnp.sqrt(residual) * scaled"
    assert diagnosis.piece.primitives == ("mul", "sub", "sqrt")
    assert diagnosis.piece.lines[0].code == "residual = a * a - b"
    assert diagnosis.piece.steps == ((int(np.isnan(fn(a, a * a)).argmax()),) if in_loop else ())
    assert "residual = a * a - b" in str(diagnosis)


def test_a_fault_that_does_not_recur_is_unreproduced():
    results = itertools.chain([np.nan], itertools.repeat(1.0))

    def flaky(x):
        return x + io_callback(lambda: np.float32(next(results)), x)

    diagnosis = locate(flaky, jnp.float32(0))
    assert (diagnosis.verdict, diagnosis.piece.primitives) == ("unreproduced", ())
    assert "machine" in str(diagnosis)
    with pytest.raises(ValueError, match="does not recur"):
        diagnosis.try_precision()


def test_a_fault_that_compilation_removes_is_clean():
    def round_trip(x):
        return jnp.log(jnp.exp(x))

    for fn in (round_trip, jax.jit(round_trip)):
        assert (locate(fn, jnp.float32(100)).verdict == "clean") == np.isfinite(fn(jnp.float32(100)))


def test_float64_keeps_the_random_numbers():
    def f(key, offset):
        draw = jax.random.uniform(key)
        return 1 / (draw - offset)  # origin

    def g(key):
        return lax.fori_loop(0, 3, lambda _, x: x.at[0].mul(1e20), jax.random.uniform(key, (2,)))  # origin

    key = jax.random.key(3)
    assert not expect(f, key, jax.random.uniform(key)).try_precision()["float64"]
    assert expect(g, key).try_precision() == {"float64": True, "highest_matmul": False}


def test_the_report_in_every_form():
    def f(x):
        return jnp.log(x) < 0, {"loss": 0 * jnp.log(x)}  # origin

    diagnosis = expect(f, jnp.zeros(2))
    data = json.loads(json.dumps(diagnosis.to_dict(), allow_nan=False))
    assert data["origin"]["operands"] == [
        {"dtype": "float32", "shape": [2], "value": 0, "min": None, "max": None}
    ]
    assert data["origin"]["result"]["value"] == "-inf"
    assert data["origin"]["frames"] == [
        {
            "file": __file__,
            "line": f.__code__.co_firstlineno + 1,
            "function": "f",
            "code": diagnosis.origin.frames[0].code,
        }
    ]
    assert data["output"] == {"path": "output[1]['loss']", "index": [0], "value": "nan", "count": 2}
    assert "jnp.log(x) &lt; 0" in diagnosis._repr_html_()
    assert repr(diagnosis) == str(diagnosis) == str(pickle.loads(pickle.dumps(diagnosis)))


def test_progress_is_reported_only_within_the_context():
    heard = []
    with locate_progress(heard.append):
        locate(jnp.log, jnp.zeros(2))
    assert heard[:2] == ["running the function", "tracing the function"]
    heard.clear()
    locate(jnp.log, jnp.zeros(2))
    assert not heard


def test_refusals_say_what_to_do():
    with pytest.raises(TypeError, match=r"cannot trace.*TracerBoolConversionError"):
        locate(lambda x: jnp.log(x) if x < 0 else x, jnp.float32(-1))
    with pytest.raises(TypeError, match="needs a function"):
        locate(jnp.log(0.0))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: locate(jnp.log, x))(1.0)
    deleted = jnp.ones(2)
    deleted.delete()
    with pytest.raises(ValueError, match=r"args\[0\] has been deleted"):
        locate(jnp.log, deleted)


def test_the_functions_own_errors_pass_through():
    with pytest.raises(KeyError, match="reward"):
        locate(lambda batch: batch["reward"], {})
