"""`debug_nans` stays out of the way while outputs are finite, and raises a diagnosis when they are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxrl_sentinel import debug_nans, locate
from tests.sentinel.locate.expect import marked


def log(x, shift=0.0):
    return jnp.log(x + shift)  # origin


def diagnosis_of(fn, *args, **kwargs):
    with pytest.raises(FloatingPointError) as caught:
        fn(*args, **kwargs)
    assert str(caught.value) == str(caught.value.diagnosis)
    assert marked(caught.value.diagnosis.origin.frames)
    return caught.value.diagnosis


def test_a_healthy_call_runs_the_function_once_and_nothing_else():
    calls = []

    @debug_nans
    def f(x):
        """Documented."""
        calls.append(x)
        return {"y": jnp.log(x), "label": "text", "mean": 0.5, "host": np.ones(2), "key": jax.random.key(0)}

    x = jnp.ones(3)
    np.testing.assert_array_equal(f(x)["y"], np.zeros(3))
    assert len(calls) == 1 and calls[0] is x
    assert (f.__name__, f.__doc__) == ("f", "Documented.")


@pytest.mark.parametrize("nans", [False, True])
@pytest.mark.parametrize("infs", [False, True])
def test_with_jax_own_checks_on_or_off(nans, infs):
    checked, masked = debug_nans(jax.jit(log)), debug_nans(lambda x: jnp.where(x > 0, log(x), 0.0))
    x = jnp.array([1.0, 0.0])
    with jax.debug_nans(nans), jax.debug_infs(infs):
        np.testing.assert_array_equal(masked(x - 1), [0.0, 0.0])
        assert np.isfinite(checked(x, shift=1.0)).all()
        assert diagnosis_of(checked, x).origin.result.value == -np.inf
        assert np.isnan(diagnosis_of(checked, x, shift=-0.5).origin.result.value)
        assert (jax.config.jax_debug_nans, jax.config.jax_debug_infs) == (nans, infs)


@pytest.mark.parametrize("healthy_calls", [0, 2])
def test_donated_arguments_are_still_donated_and_still_explained(healthy_calls):
    checked = debug_nans(jax.jit(log, donate_argnums=0))
    for _ in range(healthy_calls):
        x = jnp.ones(2)
        checked(x)
        assert x.is_deleted()
    assert diagnosis_of(checked, jnp.array([1.0, -3.0])).origin.operands[0].value == -3.0


def test_a_donation_that_comes_as_a_surprise_is_reported():
    keeping, donating = jax.jit(log), jax.jit(log, donate_argnums=0)
    checked = debug_nans(lambda x, donate: (donating if donate else keeping)(x))
    checked(jnp.ones(2), False)
    with pytest.raises(FloatingPointError, match="donated an argument"):
        checked(-jnp.ones(2), True)
    assert diagnosis_of(checked, -jnp.ones(2), True).origin.index == (0,)


def test_a_nan_in_one_copy_of_a_replicated_output():
    mesh = Mesh(np.array(jax.devices()), ("i",))
    step = jax.shard_map(
        log, mesh=mesh, in_specs=PartitionSpec("i"), out_specs=PartitionSpec(), check_vma=False
    )
    assert diagnosis_of(debug_nans(jax.jit(step)), jnp.ones(4).at[3].set(-1.0)).origin.replica == 3


def test_a_nan_among_many_elements():
    assert diagnosis_of(debug_nans(log), jnp.ones(10_000).at[9876].set(-1.0)).origin.index == (9876,)


def test_an_update_in_place_is_replayed_from_the_state_before_it(nnx):
    @debug_nans
    @nnx.jit
    def update(model):
        model.bias[...] = log(model.bias[...], 0.5)

    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    update(model)
    assert diagnosis_of(update, model).origin.operands[0].value == pytest.approx(np.log(0.5) + 0.5)


def test_a_deliberate_infinity_is_let_through_with_one_warning():
    checked = debug_nans(lambda x, legal: jnp.where(legal, log(x), -jnp.inf))
    legal = jnp.array([True, False])
    with pytest.warns(UserWarning, match="lets an infinity through") as warned:
        for _ in range(2):
            np.testing.assert_array_equal(checked(jnp.ones(2), legal), [0.0, -np.inf])
    assert len(warned) == 1
    assert diagnosis_of(checked, -jnp.ones(2), legal).origin.count == 1


def test_a_function_that_cannot_be_traced_still_raises():
    with pytest.raises(FloatingPointError, match="cannot trace"):
        debug_nans(lambda x: float(log(x)))(jnp.float32(-1))


def test_inside_a_transformation_it_warns_that_it_checks_nothing():
    with pytest.warns(UserWarning, match="Apply it last"):
        assert jax.grad(debug_nans(log))(2.0) == 0.5


def test_locate_sees_through_it():
    assert marked(locate(debug_nans(log), jnp.zeros(2)).origin.frames)


@pytest.mark.parametrize(("flag", "value"), [(jax.debug_nans, np.nan), (jax.debug_infs, -np.inf)])
def test_a_masked_argument_does_not_trip_jax_own_checks(flag, value):
    x = jnp.array([1.0, value])
    with flag(True):
        assert debug_nans(jax.jit(lambda x: x[0]))(x) == 1


def test_with_a_mesh_in_context():
    checked = debug_nans(jax.jit(log))
    with jax.set_mesh(jax.make_mesh((4,), ("i",))):
        x = jax.device_put(np.arange(4, dtype=np.float32), PartitionSpec("i"))
        assert np.asarray(checked(x, 1.0))[0] == 0
        assert diagnosis_of(checked, x, 0.0).origin.index == (0,)


def test_a_model_that_is_the_function_is_replayed_from_the_state_before_the_call(nnx):
    class Countdown(nnx.Module):
        def __init__(self):
            self.left = nnx.Variable(jnp.float32(2))

        def tick(self):
            self.left[...] -= 1
            return log(self.left[...])

    checked = debug_nans(Countdown().tick)
    assert checked() == 0
    assert diagnosis_of(checked).cause == "log_of_zero"
