"""`watch` catches the first bad call inside any transformation, and changes nothing."""

import atexit
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrl_sentinel as js
from tests.sentinel.locate.expect import marked

pytestmark = pytest.mark.usefixtures("quick_compiles")


def step(state, gain):
    """Its value fails below zero, and its gradient at zero."""
    root = jnp.sqrt(state["x"])  # origin
    return {"x": gain * root + 1, "count": state["count"] + 1, "best": state["best"]}


def loss_of(step):
    def loss(x, gain=2.0):
        start = {"x": x, "count": 0, "best": jnp.inf}
        return lax.scan(lambda state, _: (step(state, gain), None), start, length=3)[0]["x"]

    return loss


def sharded(fn):
    mesh = jax.sharding.Mesh(jax.devices(), "d")
    return jax.jit(jax.shard_map(jax.vmap(fn), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d")))


def summed(fn):
    return lambda *xs: fn(*xs).sum()


FORWARD = {
    "jit of vmap": lambda f: jax.jit(jax.vmap(f)),
    "two vmaps": lambda f: lambda x: jax.vmap(jax.vmap(f), 1)(x.reshape(2, 2)),
    "pmap": jax.pmap,
    "shard_map": sharded,
    "jacfwd": lambda f: jax.jit(jax.vmap(jax.jacfwd(f))),
}
BACKWARD = {
    "vmap of grad": lambda f: jax.jit(jax.vmap(jax.grad(f))),
    "grad of vmap": lambda f: jax.jit(jax.grad(summed(jax.vmap(f)))),
    "grad of remat": lambda f: jax.jit(jax.grad(summed(jax.vmap(jax.checkpoint(f))))),
    "pmap of grad": lambda f: jax.pmap(jax.grad(f)),
    "grad of shard_map": lambda f: jax.jit(jax.grad(summed(sharded(f)))),
    "hessian": lambda f: jax.jit(jax.vmap(jax.hessian(f))),
}
HEALTHY = jnp.array([1.0, 2.0, 3.0, 4.0])


@pytest.mark.parametrize("name", FORWARD | BACKWARD)
def test_the_first_bad_call_is_caught_and_healthy_ones_stay_on_the_device(name, monkeypatch):
    calls, callback = [], jax.debug.callback
    monkeypatch.setattr(
        jax.debug, "callback", lambda fn, *xs: callback(lambda *ys: (calls.append(1), fn(*ys)), *xs)
    )
    transform, watched = (FORWARD | BACKWARD)[name], js.watch(step)
    ours, plain = transform(loss_of(watched)), transform(loss_of(step))
    np.testing.assert_array_equal(ours(HEALTHY), plain(HEALTHY))
    assert watched.diagnosis is None and not calls

    bad = HEALTHY.at[2].set(-1.0 if name in FORWARD else 0.0)
    with pytest.warns(RuntimeWarning, match="step made") as warned:
        np.testing.assert_array_equal(ours(bad), plain(bad))
        ours(bad)
        origin = watched.diagnosis.origin
    assert len(warned) == 1 and marked(origin.frames) and origin.result.shape == ()
    assert origin.phase == ("forward" if name in FORWARD else "backward")


def test_the_row_is_named_and_one_that_arrives_as_nan_is_passed_over():
    watched = js.watch(jnp.log)
    with pytest.warns(RuntimeWarning):
        jax.vmap(watched)(jnp.array([jnp.nan, 1.0, -2.0]))
        assert watched.diagnosis.origin.operands[0].value == -2 and "index [2]" in watched.diagnosis.note


def test_the_gradient_of_weights_that_a_batch_shares_and_closes_over():
    def loss(weights, xs):
        def one(x, key, label):
            return label, jnp.linalg.norm(weights * x) + jax.random.uniform(key)  # origin

        loss.watched = js.watch(one)
        return jax.vmap(lambda x: loss.watched(x, jax.random.key(0), "text")[1])(xs).sum()

    with pytest.warns(RuntimeWarning, match="in its gradient"):
        jax.jit(jax.grad(loss))(jnp.ones(2), jnp.ones((3, 2)).at[1].set(0))
        diagnosis = loss.watched.diagnosis
    assert marked(diagnosis.origin.frames) and diagnosis.origin.index == (1,)


@pytest.mark.parametrize("mapping", ["pmap", "shard_map"])
def test_a_collective_inside_the_watched_function(mapping):
    def mean_root(x):
        root = jnp.sqrt(x)  # origin
        return lax.pmean(root, "d") + x

    watched, mesh = js.watch(mean_root), jax.sharding.Mesh(jax.devices(), "d")
    split = jax.jit(jax.shard_map(watched, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d")))
    with pytest.warns(RuntimeWarning):
        (jax.pmap(watched, "d") if mapping == "pmap" else split)(HEALTHY.at[3].set(-1))
        assert marked(watched.diagnosis.origin.frames)


def test_a_deliberate_infinity_does_not_hide_a_later_nan():
    class Masker:
        @js.watch
        def logits(self, x):
            return jnp.where(x > 9, -jnp.inf, jnp.log(x))  # origin

    with warnings.catch_warnings(action="ignore"):
        Masker().logits(jnp.float32(10))
        assert Masker.logits.diagnosis is None
        Masker().logits(jnp.float32(-1))
    assert marked(Masker.logits.diagnosis.origin.frames)


def test_a_diagnosis_that_nobody_read_is_printed_at_exit(monkeypatch, capsys):
    handlers = []
    monkeypatch.setattr(atexit, "register", handlers.append)
    with pytest.warns(RuntimeWarning) as warned:
        js.watch(lambda x: jnp.log(x))(jnp.float32(-1))
    handlers[-1]()
    assert "located: log made nan" in capsys.readouterr().err and warned[0].filename == __file__


def test_a_result_that_nothing_differentiates_is_not_blamed():
    def fn(x):
        metric = jnp.linalg.norm(x[:1])
        return jnp.sqrt(x[1]), metric  # origin

    watched = js.watch(fn)
    with pytest.warns(RuntimeWarning, match="an infinity in its gradient"):
        jax.grad(lambda x: watched(x)[0])(jnp.zeros(2))
    assert marked(watched.diagnosis.origin.frames) and len(watched.diagnosis.origins) == 1


def test_a_result_with_no_derivative_gains_none():
    def fn(wrap, x):
        same, zero = wrap(lambda x: (x, jnp.zeros(())))(x)
        return same + jnp.sqrt(zero)

    assert jax.jacfwd(fn, 1)(js.watch, 1.0) == jax.grad(fn, 1)(js.watch, 1.0) == 1


def test_locate_sees_through_a_watched_function_that_was_compiled_before():
    compiled = jax.jit(jax.grad(loss_of(watched := js.watch(step))))
    compiled(1.0)
    with warnings.catch_warnings(action="ignore"):
        assert marked(js.locate(compiled, 0.0).origin.frames)
    assert marked(watched.diagnosis.origin.frames)
