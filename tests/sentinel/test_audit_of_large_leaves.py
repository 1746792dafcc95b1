"""A large leaf is compared on its devices, and read by the host only if something is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.sentinel.audit import comparing, copies
from tests.toys import flip_bit

GRID = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
SIZE = comparing._DEVICE_PIECE + 1000  # two pieces, which overlap


def placed(values, *spec):
    return jax.device_put(values, jax.NamedSharding(GRID, jax.P(*spec)))


@pytest.fixture(autouse=True)
def as_on_an_accelerator_but_smaller(monkeypatch):
    monkeypatch.setattr(comparing, "_READ_IN_PLACE", set())
    monkeypatch.setattr(comparing, "_LARGE", 2**15)


@pytest.fixture
def nothing_read(monkeypatch):
    monkeypatch.setattr(copies, "local", lambda *_: pytest.fail("A replica was copied to the host."))


@pytest.mark.usefixtures("nothing_read")
def test_replicas_that_agree_stay_on_their_devices():
    values = np.arange(SIZE, dtype=np.float32)
    rows = np.stack([values] * 4)
    assert js.audit(placed(values)).copies == js.audit(jax.pmap(lambda x: x)(rows)).copies == 4
    assert js.audit(placed(values, "data")).copies == 2
    assert js.audit(placed(values, ("data", "model"))).leaves_compared == 0
    assert js.audit(jnp.asarray(rows), stacked=True).copies == 4
    with jax.set_mesh(GRID), jax.debug_nans(True):
        assert js.audit(placed(values)).verdict == "healthy"


@pytest.mark.usefixtures("nothing_read")
@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float64", "complex64"])
def test_so_do_those_of_other_types(dtype):
    with jax.enable_x64(True):
        leaf = placed(jnp.ones((256, 256), dtype))
    assert js.audit(leaf).verdict == "healthy"


@pytest.mark.parametrize(
    ("replica", "element", "bit"), [(0, 0, 0), (1, 0, 31), (3, SIZE - 1, 0), (2, 5000, 9)]
)
def test_one_bit_shows_even_as_a_subnormal_or_a_signed_zero(replica, element, bit):
    (leaf,) = js.audit(flip_bit(placed(np.zeros(SIZE, np.float32)), replica, element, bit)).leaves
    assert (leaf.verdict, leaf.replicas, leaf.first_index) == ("diverged", (replica,), (element,))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_shows_though_all_agree(bad):
    values = np.zeros(SIZE, np.float32)
    values[-1] = bad
    with jax.debug_nans(False):
        leaf = placed(values)
    with jax.debug_nans(True):
        assert js.audit(leaf).verdict == "nonfinite"


def test_a_stacked_row_that_differs_shows():
    rows = np.zeros((4, 2**15), np.float32)
    rows[2, 7] = 1
    for leaf in (
        jnp.asarray(rows),
        jax.pmap(lambda x: x)(rows),
        placed(rows, "data"),
        placed(rows, None, "data"),
    ):
        assert js.audit(leaf, stacked=True).leaves[0].replicas == (2,)


def test_the_low_half_of_a_float64_counts_outside_x64():
    with jax.enable_x64(True):
        leaf = flip_bit(placed(np.ones(2**15)), replica=1)
    assert js.audit(leaf).verdict == "diverged"


def test_a_finished_array_can_be_audited_while_tracing():
    leaf = placed(np.ones(2**15, np.float32))
    assert jax.jit(lambda: js.audit(leaf).copies)() == 4
    assert jax.grad(lambda x: x * js.audit(leaf).copies)(1.0) == 4


def test_neither_an_explicit_mesh_of_one_device_nor_a_transfer_guard_is_in_the_way():
    leaf = jax.device_put(
        np.ones((256, 256)), jax.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P(None, "x"))
    )
    with jax.transfer_guard("disallow"):
        assert js.audit(leaf).verdict == "healthy"
