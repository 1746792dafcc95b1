import gc
import inspect
import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrl_sentinel as js
from tests.sentinel.versions.version_pairs import PAIRS, X

pytestmark = pytest.mark.usefixtures("quick_compiles")

RECORDED = ("a_substep_changes", "a_solver_stops_sooner", "a_limit_is_gone", "keys_change_places")


@pytest.mark.parametrize(
    ("name", "is_recorded"), [(name, False) for name in PAIRS] + [(name, True) for name in RECORDED]
)
def test_the_marked_line_is_named_and_a_harmless_rewrite_agrees(name, is_recorded, tmp_path):
    build, steps = PAIRS[name]
    lines, first = inspect.getsourcelines(build)
    marked = [first + i for i, line in enumerate(lines) if line.rstrip().endswith("# origin")]
    new, old, args = build()
    if is_recorded:
        report = js.compare(new, against=js.record(old, *args).save(tmp_path / "old.rec"))
    else:
        report = js.compare(new, *args, against=old)
    assert report.verdict == ("differs" if marked else "agrees"), report
    if marked:
        assert report.origin.frames[0].line in marked, report
        assert steps in (None, report.origin.steps), report


def test_the_report_has_both_values_and_the_old_line():
    new, old, args = PAIRS["a_new_limit_first_bites_at_one_step"][0]()
    expected = 1.0
    for _ in range(14):
        expected = 1.05 * expected + 0.01
    report = js.compare(new, *args, against=old)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert data["origin"]["result"]["value"] == pytest.approx(2.1)
    assert data["old"]["value"] == pytest.approx(expected, rel=1e-5)
    assert "1.05 * v + 0.01" in data["old"]["frames"][0]["code"]
    assert (data["value"], data["reference"]) == pytest.approx((2.1, float(old(*args)[-1])))
    assert "was        2.1759" in str(report)


def test_rounding_that_chaos_has_grown_is_shown():
    new, old, args = PAIRS["a_chaotic_scan_becomes_a_while_loop"][0]()
    report = js.compare(new, *args, against=old)
    assert (report.verdict, report.value, report.reference) == ("agrees", new(*args), old(*args))
    assert report.value != pytest.approx(report.reference, rel=1e-3)


def test_a_rewrite_that_cures_the_old_versions_rounding_agrees():
    unstable, stable, args = PAIRS["a_variance_gets_less_stable"][0]()
    assert abs(unstable(*args) / stable(*args) - 1) > 2e-5
    assert js.compare(stable, *args, against=unstable).verdict == "agrees"


def test_a_result_that_only_the_whole_program_gets_wrong_differs():
    def miscompiled(x):
        return jnp.tanh(x) * (1 if isinstance(x, jax.core.Tracer) else 2)

    report = js.compare(miscompiled, X, against=lambda x: jnp.tanh(x) * 1)
    assert (report.verdict, report.origin) == ("differs", None)
    assert "compiler" in report.note


@pytest.mark.parametrize(
    ("new", "note"),
    [
        (lambda x: {"a": x, "b": x, "c": x}, "output['c'] is new."),
        (lambda x: {"a": x}, "output['b'] is gone."),
        (lambda x: {"a": x, "b": x[:, None]}, "output['b'] has shape (12, 1), and had (12,)."),
        (lambda x: {"a": x, "b": x.astype(int)}, "output['b'] is int32, and was float32."),
        (lambda x: (x, x), None),
    ],
)
def test_outputs_are_paired_by_path(new, note):
    report = js.compare(new, X, against=lambda x: {"a": x, "b": x})
    assert (report.verdict, report.note) == ("differs" if note else "agrees", note)


def test_outputs_that_get_names_are_paired_by_their_values():
    report = js.compare(
        lambda x: {"obs": x, "done": x[0] > 0, "a": -x}, X, against=lambda x: (x, x[0] > 0, -x)
    )
    assert report.verdict == "agrees"


def test_an_argument_that_is_updated_in_place_may_be_hidden_by_jit():
    def step(state):
        state["metrics"]["size"] = jnp.abs(state["x"]).sum()
        return state["x"] * 2

    assert js.compare(jax.jit(step), {"x": X, "metrics": {"size": 0.0}}, against=step).verdict == "agrees"


def test_wide_numbers_keep_their_digits():
    with jax.enable_x64(True):
        assert js.compare(lambda n: n + 2, jnp.int64(2**60), against=lambda n: n + 1).verdict == "differs"
        report = js.compare(
            lambda x: jnp.sin(jnp.float32(x)) * x, jnp.float64(0.1), against=lambda x: jnp.sin(x) * x
        )
        assert report.origin.primitive == "convert_element_type"


def test_keywords_scalars_and_donated_arguments():
    def old(x, count, *, scale):
        return jnp.tile(x, count) * scale, jnp.zeros(0), count

    def new(x, count, *, scale):
        return jnp.tile(x, count) / scale, jnp.zeros(0), count

    x = np.asarray(X) + jnp.zeros(12)
    report = js.compare(jax.jit(new, static_argnums=1, donate_argnums=0), x, 1, scale=0.3, against=old)
    assert report.origin.primitive == "div"
    np.testing.assert_array_equal(x, X)


def test_memory_does_not_grow_with_a_loops_length():
    def peak(length):
        def swing(limit):
            def step(t, x):
                return jnp.where(t < limit, 1, 0.5) * jnp.cos(x + 0.1 * t)

            return lambda x: lax.fori_loop(0, length, step, x)

        gc.collect()
        tracemalloc.start()
        report = js.compare(swing(length - 2), jnp.tile(X, 8), against=swing(length))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert report.origin.steps == (length - 2,)
        return most

    short = peak(16_000)  # several chunks
    assert peak(100_000) < 1.5 * short  # its states alone are 38 MB
