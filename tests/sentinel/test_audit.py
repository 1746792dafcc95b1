import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js
from tests.toys import flip_bit

ALL = [0, 1, 2, 3]
GRID = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
LINE = jax.sharding.Mesh(np.array(jax.devices()), ("i",))


def pmapped(tree):
    return jax.pmap(lambda x: x)(tree)


def copies(values):
    return np.stack([values] * 4)


def from_buffers(buffers, shape, mesh, spec):
    placed = [jax.device_put(b, d) for b, d in zip(buffers, mesh.devices.flat, strict=True)]
    return jax.make_array_from_single_device_arrays(shape, jax.NamedSharding(mesh, spec), placed)


def audited(tree, **options):
    return json.loads(json.dumps(js.audit(tree, **options).to_dict(), allow_nan=False))


def only_leaf(tree, **options):
    (leaf,) = audited(tree, **options)["leaves"]
    return leaf


def test_healthy_report_says_how_much_it_compared():
    report = audited({"w": pmapped(copies(np.ones(3))), "lr": 0.1, "name": "adam", "none": None})
    assert report == {
        "verdict": "healthy",
        "leaves": [],
        "leaves_checked": 2,
        "leaves_compared": 1,
        "leaves_skipped": 1,
        "copies": 4,
    }


@pytest.mark.parametrize(
    "tree", [{}, jnp.ones(4), jax.device_put(jnp.arange(8.0), jax.NamedSharding(LINE, jax.P("i")))]
)
def test_comparing_nothing_does_not_read_as_a_pass(tree):
    assert "Nothing was compared" in str(js.audit(tree))
    assert "Healthy" not in str(js.audit(tree))


def test_the_same_nan_everywhere_is_not_divergence_whatever_its_bits():
    w = copies(np.zeros((3, 2), np.float32))
    w.view(np.uint32)[:, 1, 1] = [0x7FC00000, 0xFFC00000, 0x7FC00001, 0x7FFFFFFF]
    w[:, 2, 0] = np.inf
    leaf = only_leaf({"w": pmapped(w)})
    assert (leaf["path"], leaf["verdict"], leaf["replicas"]) == ("['w']", "nonfinite", ALL)
    assert (leaf["count"], leaf["first_index"]) == (2, [1, 1])


def test_divergence_is_measured_against_the_majority():
    w = copies(np.zeros((3, 2), np.float32))
    w[0, 1, 0], w[0, 2, 1] = 0.25, -2
    leaf = only_leaf(pmapped(w))
    assert (leaf["verdict"], leaf["replicas"], leaf["devices"]) == ("diverged", [0], [str(jax.devices()[0])])
    assert (leaf["count"], leaf["first_index"], leaf["max_difference"]) == (2, [1, 0], 2)


@pytest.mark.parametrize("values", [[0, 0, 1, 1], [0, 0, 1, 2], [0, 1, 2, 3]])
def test_without_a_majority_every_replica_is_named(values):
    leaf = only_leaf(pmapped(np.array(values)))
    assert (leaf["replicas"], leaf["majority"]) == (ALL, False)


def test_diverged_wins_over_nonfinite():
    one = np.array([1, np.nan, 1, 1], np.float32)
    report = audited(pmapped({"a": np.full(4, np.nan, np.float32), "b": one}))
    assert report["verdict"] == "diverged"
    assert [(x["verdict"], x["replicas"]) for x in report["leaves"]] == [
        ("nonfinite", ALL),
        ("diverged", [1]),
    ]
    assert (report["leaves"][1]["nonfinite_replicas"], report["leaves"][1]["max_difference"]) == ([1], None)


@pytest.mark.parametrize("odd", [-0.0, 1e-45])
def test_values_that_arithmetic_calls_zero_differ_from_it(odd):
    assert only_leaf(pmapped(np.array([0, 0, odd, 0], np.float32)))["replicas"] == [2]


@pytest.mark.parametrize(
    "dtype",
    "bool int4 int8 uint32 int64 uint64 float8_e4m3fn bfloat16 float16 float32 float64 complex64".split(),
)
def test_every_dtype(dtype):
    values = np.zeros((4, 3), jnp.dtype(dtype))
    assert audited(values, stacked=True)["verdict"] == "healthy"
    values[3, 2] = 1
    leaf = only_leaf(values, stacked=True)
    assert (leaf["replicas"], leaf["first_index"], leaf["max_difference"]) == ([3], [2], 1)


def test_integer_differences_neither_wrap_nor_round():
    assert only_leaf(np.array([2**63, 2**63, 2**63 - 1], np.uint64), stacked=True)["max_difference"] == 1
    assert only_leaf(np.array([127, 127, -128], np.int8), stacked=True)["max_difference"] == 255


def test_typed_keys_and_empty_leaves():
    tree = {"key": jax.pmap(jax.random.key)(jnp.array([7, 7, 8, 7])), "empty": pmapped(np.zeros((4, 0)))}
    assert (only_leaf(tree)["path"], only_leaf(tree)["replicas"]) == ("['key']", [2])
    assert audited(jax.device_put(jax.random.key(0), jax.NamedSharding(LINE, jax.P())))["copies"] == 4


def test_nnx_state(nnx):
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    state = jax.device_put(nnx.state(model), jax.NamedSharding(LINE, jax.P()))
    assert audited(state)["verdict"] == "healthy"
    leaf = only_leaf(jax.tree.map(lambda x: flip_bit(x, replica=3) if x.shape == (2, 3) else x, state))
    assert "kernel" in leaf["path"] and leaf["replicas"] == [3]


def test_positions_follow_the_mesh_and_not_the_device_ids():
    backwards = jax.sharding.Mesh(np.array(jax.devices()[::-1]), ("i",))
    leaf = only_leaf(from_buffers([np.float32(i == 0) for i in ALL], (), backwards, jax.P()))
    assert (leaf["replicas"], leaf["devices"]) == ([0], [str(jax.devices()[3])])


def test_partly_replicated_arrays_compare_only_copies_of_the_same_block():
    blocks = [np.full((2, 3), i % 2, np.float32) for i in ALL]
    assert audited(from_buffers(blocks, (2, 6), GRID, jax.P(None, "model")))["verdict"] == "healthy"
    blocks[3] = blocks[3] + np.float32([[0, 0, 0], [0, 5, 0]])
    leaf = only_leaf(from_buffers(blocks, (2, 6), GRID, jax.P(None, "model")))
    assert (leaf["replicas"], leaf["first_index"], leaf["max_difference"]) == ([1, 3], [1, 4], 5)


def test_a_sharded_array_is_checked_for_finiteness_on_every_device():
    leaf = only_leaf(jax.device_put(jnp.arange(8.0).at[5].set(jnp.inf), jax.NamedSharding(LINE, jax.P("i"))))
    assert (leaf["verdict"], leaf["replicas"], leaf["first_index"]) == ("nonfinite", [2], [5])


def test_stacked_overrides_the_guess():
    assert audited(pmapped(np.arange(4)), stacked=False)["verdict"] == "healthy"
    assert audited(jnp.arange(4), stacked=True)["verdict"] == "diverged"


@pytest.mark.parametrize("seed", range(20))
def test_any_flipped_bit_is_found(seed):
    rng = np.random.default_rng(seed)
    tree = jax.device_put(
        [rng.normal(size=(5, 3)).astype(np.float32) for _ in ALL], jax.NamedSharding(LINE, jax.P())
    )
    leaf, replica, element, bit = (int(rng.integers(n)) for n in (4, 4, 15, 32))
    tree[leaf] = flip_bit(tree[leaf], replica, element, bit)
    found = only_leaf(tree)
    assert (found["path"], found["replicas"], found["count"]) == (f"[{leaf}]", [replica], 1)
    assert found["first_index"] == list(divmod(element, 3))


@pytest.mark.parametrize("place", [pmapped, np.asarray, jnp.asarray])
def test_assert_is_replicated_takes_what_braxs_takes(place):
    js.assert_is_replicated({"w": place(copies(np.arange(3.0)))})
    with pytest.raises(
        js.DivergedError, match=r"(?s)step 7: Diverged.*\['w'\]: differs on replica 1"
    ) as caught:
        js.assert_is_replicated({"w": place(np.array([0.0, 1, 0, 0]))}, "step 7")
    assert isinstance(caught.value, AssertionError) and caught.value.report.verdict == "diverged"
    with pytest.raises(js.NonFiniteError, match="Non-finite, not diverged"):
        js.assert_is_replicated(place(np.full(4, np.nan)))


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"w": jnp.ones(100)}, "Nothing was compared"),
        ({"a": pmapped(np.ones(4)), "w": np.ones(100)}, "1 of 2 leaves"),
        ({"a": pmapped(np.ones(4)), "w": object()}, "Skipped 1"),
    ],
)
def test_assert_is_replicated_warns_of_what_it_could_not_compare(tree, message):
    with pytest.warns(UserWarning, match=message):
        js.assert_is_replicated(tree)


def test_unreadable_arrays_say_what_to_do():
    with pytest.raises(TypeError, match="use `check`"):
        jax.jit(js.assert_is_replicated)(jnp.ones(4))
    gone = jnp.ones(3)
    gone.delete()
    with pytest.raises(ValueError, match=r"\['w'\] was deleted"):
        js.audit({"w": gone})


def test_html_escapes_paths():
    assert "&lt;script&gt;" in js.audit({"<script>": np.nan})._repr_html_()


def test_the_sentinel_loads_none_of_the_trainer():
    program = (
        "import sys, jaxrl_sentinel as js; js.audit, js.check, js.locate, js.debug_nans; print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert "jax" in loaded.split()
    assert not {"flax", "optax", "orbax", "brax", "rich", "tyro", "chex"} & set(loaded.split())


@pytest.mark.parametrize(
    "tree",
    [
        {"a": pmapped(np.ones(4)), "b": np.eye(4)},
        {"b": np.eye(4), "lr": 0.1},
        {"b": jax.device_put(np.eye(4), jax.NamedSharding(jax.make_mesh((4,), ("i",)), jax.P("i")))},
    ],
    ids=["beside a pmap output", "beside a scalar", "on an explicit mesh"],
)
def test_assert_is_replicated_compares_rows_wherever_they_are(tree):
    with pytest.raises(js.DivergedError, match=r"\['b'\]"):
        js.assert_is_replicated(tree)


def test_assert_is_replicated_does_not_take_a_replicated_arrays_rows_for_replicas():
    js.assert_is_replicated(jax.device_put(np.eye(4), jax.NamedSharding(LINE, jax.P())))
