"""The device that made a value is named, however collectives spread it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrl_sentinel import locate
from tests.sentinel.locate.expect import expect


def line():
    return Mesh(np.array(jax.devices()), ("i",))


def mapped(f, in_specs=P("i"), out_specs=P("i"), check_vma=False):  # noqa: B008
    return jax.jit(jax.shard_map(f, mesh=line(), in_specs=in_specs, out_specs=out_specs, check_vma=check_vma))


def loss(w, batch):
    return jnp.sqrt(jnp.square(batch @ w).sum())  # origin


def test_pmap_gradient_poisoned_by_one_device():
    step = jax.pmap(lambda w, batch: w - 0.1 * lax.pmean(jax.grad(loss)(w, batch), "i"), "i")
    batch = jnp.ones((4, 5, 3)).at[2].set(0.0)
    diagnosis = expect(step, jnp.ones((4, 3)), batch, phase="backward", replica=2, replicas=(2,))
    assert [(link.primitive, link.replicas) for link in diagnosis.chain][-1] == ("psum", (0, 1, 2, 3))


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradient_through_shard_map(check_vma):
    mean = mapped(lambda w, batch: lax.pmean(loss(w, batch), "i"), (P(), P("i")), P(), check_vma)
    batch = jnp.ones((8, 3)).at[6:].set(0.0)
    expect(jax.value_and_grad(mean), jnp.ones(3), batch, phase="backward", replica=3)


COLLECTIVES = {
    "psum": lambda x: lax.psum(x, "i"),
    "psum in groups": lambda x: lax.psum(x, "i", axis_index_groups=[[0, 2], [3, 1]]),
    "psum_scatter": lambda x: lax.psum_scatter(x, "i", tiled=True),
    "all_gather": lambda x: lax.all_gather(x, "i")[2],
    "all_gather in groups": lambda x: lax.all_gather(x, "i", axis_index_groups=[[0, 2], [3, 1]])[0],
    "all_to_all": lambda x: lax.all_to_all(x, "i", 0, 0, tiled=True)[3:],
    "ppermute": lambda x: lax.ppermute(x, "i", [(i, (i + 1) % 4) for i in range(4)]),
    "partial ppermute": lambda x: lax.ppermute(x, "i", [(3, 1)]),
    "pmax": lambda x: lax.pmax(x, "i"),
}


@pytest.mark.parametrize("collective", COLLECTIVES.values(), ids=COLLECTIVES)
def test_exactly_the_elements_that_reach_one_device_are_blamed(collective):
    """The reference is brute force on real devices: one infinity at a time."""
    step = mapped(lambda x: jnp.where(lax.axis_index("i") == 1, collective(jnp.exp(x))[0], 0.0)[None])
    reaching = np.array([np.isinf(step(x)).any() for x in 100 * np.eye(16, dtype=np.float32)]).reshape(4, 4)
    origin = locate(step, np.full(16, 100, np.float32)).origin
    assert (origin.primitive, origin.count) == ("exp", reaching.sum())
    assert origin.replicas == tuple(np.flatnonzero(reaching.any(1)))
    assert (origin.replica, *origin.index) == tuple(np.argwhere(reaching)[0])


def test_a_sum_over_devices_that_overflows():
    def total(x):
        return lax.psum(x, "i")  # origin

    expect(mapped(total, out_specs=P(), check_vma=True), jnp.full(4, 1e38), replicas=(0, 1, 2, 3))


def test_a_replicated_output_that_is_bad_on_one_device_only():
    def f(x):
        return jnp.log(x).sum()  # origin

    step, x = mapped(f, out_specs=P()), jnp.ones(8).at[5].set(-1.0)
    assert np.isfinite(step(x))
    expect(step, x, replica=2, index=(1,))


def test_a_mesh_of_two_axes():
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))

    def f(x, y):
        return lax.psum(jnp.log(x * y), ("a", "b"))  # origin

    step = jax.shard_map(f, mesh=mesh, in_specs=(P("b", "a"), P(("b", "a"))), out_specs=P())
    x = jnp.ones((4, 6)).at[1, 5].set(-1.0)
    expect(jax.jit(step), x, jnp.ones((8, 1)), replica=2, index=(1, 2))
    expect(jax.jit(step), abs(x), jnp.ones((8, 1)).at[5].set(-1.0), replica=1, index=(1, 0))


def test_nested_shard_map():
    def f(x):
        return lax.pmean(jnp.log(x), "b")  # origin

    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
    inner = jax.shard_map(f, in_specs=P(None, "b"), out_specs=P(), axis_names={"b"})
    outer = jax.shard_map(inner, mesh=mesh, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    expect(jax.jit(outer), jnp.ones((2, 6)).at[1, 2].set(-1.0), replica=2, index=(0, 2))


def test_devices_take_different_branches_and_numbers_of_steps():
    def f(x, stop):
        def body(state):
            return state[0] + 1, state[1] + jnp.log(x - state[0])  # origin

        def count():
            return lax.while_loop(lambda state: state[0] < stop, body, (0, 0.0))[1]

        return lax.psum(lax.cond(stop < 9, count, lambda: x), "i")

    x, stop = jnp.array([0.5, 1.5, 9.0, 3.5]), jnp.array([9, 2, 8, 6])
    expect(jax.pmap(f, "i"), x, stop, replica=3, steps=(4,))


def test_shard_map_inside_a_scan():
    def f(w, x):
        return w + lax.pmean(jnp.log(x).sum(), "i")  # origin

    step = mapped(f, (P(), P("i")), P(), check_vma=True)
    batches = jnp.ones((6, 8)).at[4, 3].set(-1.0)
    expect(
        lambda: lax.scan(lambda w, x: (step(w, x), None), 0.0, batches)[0], steps=(4,), replica=1, index=(1,)
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_arrays_sharded_under_jit_have_no_replica(axis_type):
    def f(x):
        rows = jnp.log(x + jnp.zeros_like(x))  # origin
        return lax.scan(lambda c, _: (c + rows.sum(0), None), jnp.zeros(2), length=3)[0]

    mesh = jax.make_mesh((4,), ("i",), axis_types=(axis_type,))
    x = jax.device_put(jnp.ones((8, 2)).at[5, 1].set(-1.0), NamedSharding(mesh, P("i")))
    expect(jax.jit(f), x, replica=None, index=(5, 1))
    with jax.set_mesh(mesh):
        expect(jax.jit(f), x, replica=None, index=(5, 1))


def test_a_whole_training_step():
    """Keys, bit-casts, resets, a rollout, and epochs of minibatches with a gradient mean, on four devices."""

    def act(key, state, w):
        moved = state + 0.1 * jax.random.normal(key) + 0.01 * w
        return lax.cond(jnp.abs(moved) > 0.3, lambda: 0.0, lambda: moved)

    def minibatch(w, batch):
        def objective(w):
            return jnp.sqrt(jnp.square(w * batch).sum())  # origin

        return w - 0.01 * lax.pmean(jax.grad(objective)(w), "i"), None

    def step(w, keys, states, weights):
        def move(states, key):
            states = jax.vmap(act, (0, 0, None))(jax.random.split(key, 2), states, w)
            return states, states + 1.0

        _, seen = lax.scan(move, states, jax.random.split(keys[0], 5))
        w, _ = lax.scan(lambda w, weight: lax.scan(minibatch, w, seen * weight[:, None]), w, weights[0])
        prints = lax.all_gather(lax.bitcast_convert_type(w, jnp.uint32), "i")
        return jnp.where((prints == prints[0]).all(), w, -w)

    keys, weights = jax.random.split(jax.random.key(0), 4), jnp.ones((4, 3, 5)).at[1, 2, 3].set(0.0)
    train = mapped(step, (P(), P("i"), P("i"), P("i")), P())
    diagnosis = expect(train, jnp.float32(1), keys, jnp.zeros(8), weights, steps=(2, 3), replica=1)
    assert diagnosis.try_precision() == {"float64": False, "highest_matmul": False}


def test_a_reduction_of_ones_own_can_be_replayed_on_each_device():
    def spread(x):
        largest = lax.reduce(x, 0.0, lambda a, b: jnp.maximum(abs(a), abs(b)), [0])
        return x / largest

    origin = locate(jax.pmap(spread), jnp.array([[1.0, -2.0], [0.0, 0.0]])).origin
    assert (origin.frames[0].code, origin.replica) == ("return x / largest", 1)
