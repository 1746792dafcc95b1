import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrl_sentinel as js
from jaxrl_sentinel.sentinel.audit import fingerprint, nonfinite_sum

checked = jax.pmap(lambda same, others=None: js.check(same, "i", finite=others), "i")


def findings(check):
    return [(leaf.path, leaf.verdict, leaf.replicas) for leaf in check.report().leaves]


def test_healthy():
    result = checked({"w": jnp.ones((4, 3)), "empty": jnp.ones((4, 0))}, {"grad": jnp.arange(4.0)})
    assert result.ok.tolist() == [True] * 4
    report = result.report()
    assert (report.verdict, report.copies, report.leaves_compared, report.leaves_checked) == (
        "healthy",
        4,
        2,
        3,
    )


def test_every_device_learns_of_a_fault_on_one():
    result = checked({"w": jnp.ones((4, 3))}, {"grad": jnp.ones((4, 5000)).at[2, 4500].set(jnp.nan)})
    assert result.ok.tolist() == [False] * 4
    assert findings(result) == [("['grad']", "nonfinite", (2,))]


def test_nans_with_different_bits_have_not_diverged():
    nans = np.array([0x7FC00000, 0xFFC00000, 0x7FC00001, 0x7FFFFFFF], np.uint32).view(np.float32)
    assert findings(checked(nans)) == [("", "nonfinite", (0, 1, 2, 3))]


def test_swapped_entries_and_typed_keys():
    swapped = np.array([[1.0, 2], [1, 2], [1, 2], [2, 1]])
    result = checked({"key": jax.vmap(jax.random.key)(jnp.array([1, 0, 0, 0])), "w": swapped})
    assert findings(result) == [("['key']", "diverged", (0,)), ("['w']", "diverged", (3,))]


@pytest.mark.parametrize(
    "dtype", "uint8 int16 int32 int64 float8_e4m3fn bfloat16 float16 float32 float64 complex64".split()
)
def test_every_single_bit_changes_the_fingerprint(dtype):
    base = np.array([0, 1, 3], jnp.dtype(dtype))
    flips = np.packbits(np.eye(8 * base.nbytes, dtype=bool), axis=1)
    variants = (base.view(np.uint8) ^ flips).view(base.dtype)
    with jax.enable_x64():
        assert not (jax.jit(jax.vmap(fingerprint))(variants) == fingerprint(base)).any()


def test_fingerprints_of_small_types_and_of_the_order_of_leaves():
    for dtype in (bool, jnp.int4):
        assert fingerprint(jnp.array([0, 1], dtype)) != fingerprint(jnp.array([1, 0], dtype))
    assert fingerprint([1.0, 2.0]) != fingerprint([2.0, 1.0])


def test_changes_that_cancel_in_a_sum_do_not_cancel_in_a_fingerprint():
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), size=(2000, 64))
    assert len(set(jax.vmap(fingerprint)(signs).tolist())) == 2000


def test_nonfinite_sum_is_zero_for_finite_values_whose_sum_overflows():
    assert nonfinite_sum(jnp.full(4, 3e38)) == 0
    assert nonfinite_sum(jnp.array([1, jnp.inf, -jnp.inf])) == np.inf
    assert np.isnan(nonfinite_sum(jnp.array([complex(0, np.nan)])))


@pytest.mark.parametrize("check_vma", [True, False])
def test_under_shard_map_with_two_axes(check_vma):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
    both = ("a", "b")
    mapped = jax.shard_map(
        lambda x: js.check(x, both), mesh=mesh, in_specs=jax.P(both), out_specs=jax.P(), check_vma=check_vma
    )
    assert findings(jax.jit(mapped)(jnp.array([5, 5, 6, 5]))) == [("", "diverged", (2,))]


def test_of_checks_stacked_by_a_scan_the_first_bad_one_is_reported():
    values = jnp.zeros((4, 5)).at[1, 2].set(1).at[3, 4].set(jnp.nan)
    result = jax.pmap(lambda xs: lax.map(lambda x: js.check(x, "i"), xs), "i")(values)
    assert result.ok[0].tolist() == [True, True, False, True, False]
    assert findings(result) == [("", "diverged", (1,))]


def test_a_fault_along_an_unchecked_mesh_axis_is_still_reported():
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
    mapped = jax.shard_map(
        lambda x: js.check(x, "data"), mesh=mesh, in_specs=jax.P("model"), out_specs=jax.P(), check_vma=False
    )
    assert findings(jax.jit(mapped)(jnp.array([1, jnp.nan]))) == [("", "nonfinite", (0, 1))]


def test_gradients_are_told_from_parameters_and_functions_are_skipped():
    step = jax.pmap(lambda w, g: js.check({"w": w, "act": jnp.tanh}, "i", finite={"w": g}), "i")
    assert findings(step(jnp.ones(4), jnp.array([1, 1, jnp.inf, 1]))) == [("finite['w']", "nonfinite", (2,))]
