import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_sentinel.testing.numerics import Numerics
from jaxrl_sentinel.training import devices
from tests.toys import flip_bit


def every_kind():
    return {
        "w": np.float32([[1, 2], [3, 4]]),
        "tiny": np.float32([1e-12]),
        "half": jnp.bfloat16([1, 2]),
        "others": [
            np.int64(2**60),
            True,
            1.5,
            2j,
            "text",
            -np.inf,
            np.zeros((0, 2)),
            jax.random.key(0),
            None,
        ],
    }


@pytest.fixture
def against(tmp_path):
    """Writes a golden of the first tree, and checks the second."""

    def check(golden, actual, **options):
        Numerics(tmp_path, "test", update=True).check(golden, **options)
        Numerics(tmp_path, "test", update=False).check(actual, **options)

    return check


def test_an_unchanged_tree_and_rounding_pass(against, tmp_path):
    against(every_kind(), every_kind() | {"w": np.float32([[1, 2], [3, 4.00001]])})
    against({"x": 1.0}, {"x": 1.05}, rtol=0.1)
    against([np.nan, 1.0], [np.nan, 1.0], allow_nan=True)
    with np.load(tmp_path / "test.npz", allow_pickle=False) as archive:
        assert json.loads(archive["header"].tobytes())["format_version"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"w": np.float32([[1, 2], [3.03, 4]])},
            r"\['w'\]: moved by up to 0.03 .* 1 of 4 .* \[1, 0\]: 3.03 against 3",
        ),
        ({"tiny": np.float32([1.01e-12])}, r"\['tiny'\]: moved by up to 1e-14 \(1% of"),
        ({"half": jnp.bfloat16([1, 2.04])}, r"\['half'\]: moved"),
        ({"w": np.float32([[1, np.nan], [3, 4]])}, r"\['w'\]: holds NaN.* \[0, 1\]"),
        ({"w": np.float32([[1, np.inf], [3, 4]])}, r"\['w'\]: differs in what is finite"),
        ({"w": np.float32([1, 2, 3, 4])}, r"\['w'\]: has the shape \(4,\), and had \(2, 2\)"),
        ({"w": np.float64([[1, 2], [3, 4]])}, r"\['w'\]: has the dtype float64, and had float32"),
        ({"w": None}, r"\['w'\]: is missing"),
        ({"v": 1}, r"\['v'\]: is new"),
        ({"others": tuple(every_kind()["others"])}, r"the structure has .*tuple.*, where it had .*list"),
        (
            {"others": [np.int64(2**60 + 1), *every_kind()["others"][1:]]},
            r"\['others'\]\[0\]: moved by up to 1 ",
        ),
        ({"w": np.float32([[1, 2], [3, 4.1]]), "tiny": np.float32([2e-12])}, r"\['tiny'\].*\n\['w'\]"),
    ],
)
def test_a_failure_leads_with_the_leaf(against, change, message):
    with pytest.raises(AssertionError, match=rf"(?s)^{message}.*Written by:  jax {jax.__version__}"):
        against(every_kind(), every_kind() | change)


@pytest.mark.parametrize("seed", range(10))
def test_one_percent_in_any_leaf_of_any_size_is_named(against, seed):
    rng = np.random.default_rng(seed)
    tree = [np.float32(rng.normal(size=rng.integers(1, 9)) * 10.0 ** rng.integers(-20, 20)) for _ in range(6)]
    chosen = rng.integers(6)
    with pytest.raises(AssertionError, match=rf"^\[{chosen}\]: moved[^\n]*\nGolden"):
        against(tree, [x * np.float32(1 + 0.01 * (i == chosen)) for i, x in enumerate(tree)])


def test_nothing_unsound_becomes_a_golden(against, tmp_path):
    with pytest.raises(AssertionError, match="holds NaN"):
        against([np.nan], [np.nan])
    same = jax.device_put(jnp.ones(2), jax.NamedSharding(devices.mesh_of(jax.devices()), jax.P()))
    with pytest.raises(AssertionError, match="differs on replica 2"):
        against(flip_bit(same, replica=2), same)
    with pytest.raises(ValueError, match="no leaves"):
        against({}, {})
    with pytest.raises(TypeError, match=r"\[0\] is a object"):
        against([object()], [])
    assert not list(tmp_path.iterdir())


def test_a_golden_that_is_missing_damaged_or_newer_says_what_to_do(tmp_path):
    def check(message):
        with pytest.raises(AssertionError, match=f"{message}.*--numerics-update"):
            Numerics(tmp_path, "test", update=False).check(1.0)

    check("There is no golden file")
    (tmp_path / "test.npz").write_bytes(b"PK torn")
    check("Cannot read")
    np.savez(tmp_path / "test.npz", header=np.frombuffer(b'{"format_version": 7}', np.uint8))
    check("format_version 7")


@pytest.mark.parametrize("name", ["golden-format-1", "golden-0dae0ad"])
def test_a_golden_of_format_1_opens(name):
    Numerics(Path(__file__).parents[1] / "fixtures", name, update=False).check(every_kind())


def test_the_first_step_and_leaf_to_drift_are_named(tmp_path):
    def run(update, limit, steps=5):
        def step(state):
            return {"count": state["count"] + 1, "x": min(2 * state["x"], limit)}

        return Numerics(tmp_path, "test", update).check_steps(step, {"count": 0, "x": 1.0}, steps)

    assert run(True, 100.0) == run(False, 50.0) == {"count": 5, "x": 32}
    with pytest.raises(AssertionError, match=r"^First at step 3 of 5: \['x'\]: moved by up to 1 "):
        run(False, 7.0)
    with pytest.raises(AssertionError, match="There are 4 steps, and there were 5"):
        run(False, 100.0, steps=4)


def test_finite_includes_the_gradient(numerics):
    def length(params, power):
        return jnp.linalg.norm(params["w"]) ** power

    numerics.assert_finite(length, {"w": jnp.ones(2)}, 1)
    numerics.assert_finite(length, {"w": jnp.zeros(2)}, 1, gradient=False)
    with pytest.raises(AssertionError, match=r"(?s)The gradient is not finite.*backward.*jnp.linalg.norm"):
        numerics.assert_finite(length, {"w": jnp.zeros(2)}, 1)
    with pytest.raises(AssertionError, match="The output is not finite"):
        numerics.assert_finite(lambda x: x - jnp.inf, 1.0)


def test_finite_never_passes_for_lack_of_anything_to_check(numerics):
    numerics.assert_finite(jax.jit(lambda x, power: x**power, donate_argnums=0), jnp.array([-1.0, 2.0]), 2.0)
    with pytest.raises(ValueError, match="gradient=False"):
        numerics.assert_finite(lambda: jnp.ones(2))
    for output in (None, object()):
        with pytest.raises(TypeError, match="pytree of arrays"):
            numerics.assert_finite(lambda _, output=output: output, jnp.ones(2))


@pytest.mark.parametrize(
    ("golden", "actual", "options"),
    [
        (1000, 1001, {"rtol": 0.1}),
        (True, False, {"atol": 1}),
        (np.float32([-1e9, 0.3, 0.7]), np.float32([-1e9, 0.303, 0.7]), {}),
        (jax.random.key(0), jax.random.PRNGKey(0), {}),
        ({"a": None, "x": 1}, {"b": None, "x": 1}, {}),
    ],
    ids=["a count", "a flag", "beside a mask", "a key's type", "an empty entry"],
)
def test_changes_that_a_tolerance_could_hide(against, golden, actual, options):
    with pytest.raises(AssertionError, match="Golden file"):
        against(golden, actual, **options)


def test_replicated_needs_copies_that_agree(numerics):
    numerics.assert_replicated(jax.pmap(jnp.sin)(jnp.ones(4)))
    with pytest.raises(AssertionError, match="differs on replica 3"):
        numerics.assert_replicated(jax.pmap(jnp.sin)(jnp.float32([1, 1, 1, 2])))
    with pytest.raises(AssertionError, match=r"only one copy of \['b'\]"):
        numerics.assert_replicated({"a": jax.pmap(jnp.sin)(jnp.ones(4)), "b": jnp.ones((4, 3))})
    numerics.assert_replicated(jnp.ones((4, 3)), stacked=True)


def test_the_same_on_one_device_and_on_several(numerics):
    def mean_by(reduce):
        def run(chosen):
            mean = devices.mapped(
                lambda x: reduce(x.mean(), "devices"), devices.mesh_of(chosen), devices.SPLIT, jax.P()
            )
            return {"mean": mean(jnp.arange(8.0))}

        return run

    numerics.assert_same_on_devices(mean_by(jax.lax.pmean))
    with pytest.raises(AssertionError, match=r"(?s)\['mean'\].* 7.0 against 3.5.*on 2 devices"):
        numerics.assert_same_on_devices(mean_by(jax.lax.psum), 2)
    with pytest.raises(AssertionError, match="Diverged"):
        numerics.assert_same_on_devices(mean_by(lambda x, _: x))
    with pytest.raises(AssertionError, match="--numerics-devices"):
        numerics.assert_same_on_devices(mean_by(jax.lax.pmean), 5)
