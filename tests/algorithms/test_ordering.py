"""No collective of a step can run beside a loop that has one. Older jaxlibs would pair up the wrong two."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms import ordering
from jaxrl_sentinel.training.devices import REPLICATED, SPLIT
from tests.toys import Point, on_devices, small_ppo

older = pytest.mark.skipif(not ordering.can_race(2), reason="This jaxlib keeps the order by itself.")


def unordered(compiled):
    """The pairs of instructions that communicate and do not depend on each other, of which one is a loop."""
    bodies = {
        name: re.findall(r"^ +(?:ROOT )?%(\S+) = (.*)", text, re.MULTILINE)
        for name, text in re.findall(
            r"^(?:ENTRY )?%(\S+) .*\{\n((?: .*\n)*)", compiled.as_text(), re.MULTILINE
        )
    }

    def is_plain(text):
        return re.search(r" (all-reduce|all-gather|collective-permute)\(", text)

    def names(text):
        return re.findall(r"%([\w.-]+)", text)

    @functools.cache
    def is_loop(text):
        inner = (each for name in names(text) for _, each in bodies.get(name, ()))
        return any(is_plain(each) or is_loop(each) for each in inner)

    pairs = []
    for body in bodies.values():
        before, loops, seen = {}, set(), set()
        for name, text in body:
            before[name] = set().union(*(before.get(each, ()) for each in names(text)))
            if is_loop(text) or is_plain(text):
                pairs += [(other, name) for other in (seen if is_loop(text) else loops) - before[name]]
                for group in (before[name], seen, *([loops] if is_loop(text) else [])):
                    group.add(name)
    return pairs


def beside_a_loop(x):
    """The loop's arrays are large enough for XLA to hand them to other threads, and to go on meanwhile."""

    def turn(x, _):
        return jnp.sin(jnp.exp(x)), lax.psum(x[0], js.AXIS)

    sums, chain = lax.scan(turn, x, length=6)[1], [x[1]]
    for reduce in (lax.pmin, lax.pmax, lax.psum) * 2:
        chain.append(reduce(chain[-1], js.AXIS))
    return sums, chain[1:], [lax.pmax(x[2], js.AXIS)[: i + 1] for i in range(8)]


def on_two(fn, out_specs=REPLICATED):
    return on_devices(fn, 2, (SPLIT,), out_specs)


X = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)


def test_collectives_beside_a_loop_give_what_one_device_computes():
    expected = jax.vmap(beside_a_loop, axis_name=js.AXIS, out_axes=None)(X.reshape(2, 256, 512))
    run = on_two(ordering.in_order(beside_a_loop))
    for _ in range(20):
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-3), run(X), expected)


@older
def test_the_order_holds_in_a_loop_and_under_vmap():
    def nested(x):
        return lax.map(beside_a_loop, jnp.stack([x, x / 2]))

    def stacked(fn):
        return on_two(lambda x: jax.vmap(fn)(jnp.stack([x, -x]))).lower(X).compile()

    assert unordered(stacked(nested))
    assert not unordered(stacked(ordering.in_order(nested)))


def with_a_key(x):
    def epoch(carry, _):
        key, own = jax.random.split(carry[1])
        return (carry[0] + lax.pmean(jax.random.normal(own), js.AXIS), key), None

    key = jax.random.fold_in(jax.random.key(0), lax.axis_index(js.AXIS))
    return lax.scan(epoch, (x, key), length=3)[0][0], lax.psum(x, js.AXIS)


def passed_round(x):
    return lax.fori_loop(0, 3, lambda _, x: lax.ppermute(x, js.AXIS, [(0, 1), (1, 0)]) * 2, x)


OTHERS = {
    "a key in the carry": with_a_key,
    "ppermute": lambda x: (passed_round(x), lax.psum(x, js.AXIS)),
    "a constant": lambda x: (passed_round(x), x + lax.pmax(1.5, js.AXIS)),
    "a call": lambda x: (passed_round(x), jax.jit(lambda x: lax.all_gather(x, js.AXIS))(x)),
}


@older
@pytest.mark.parametrize("fn", OTHERS.values(), ids=OTHERS)
def test_a_users_loops_keep_their_results_and_get_an_order(fn):
    x, run = X[:2, :3], on_two(ordering.in_order(fn), out_specs=SPLIT)
    assert unordered(on_two(fn, out_specs=SPLIT).lower(x).compile())
    assert not unordered(run.lower(x).compile())
    for actual, expected in zip(run(x), jax.vmap(fn, axis_name=js.AXIS)(x[:, None]), strict=True):
        np.testing.assert_allclose(actual.ravel(), expected.ravel(), 1e-5)
    with jax.disable_jit():
        assert jax.eval_shape(on_two(ordering.in_order(fn), out_specs=SPLIT), x) == jax.eval_shape(run, x)


@older
@pytest.mark.usefixtures("quick_compiles")
def test_a_step_has_its_collectives_in_order():
    algorithm = small_ppo(Point())
    step = on_devices(algorithm.step, 2)
    assert not unordered(step.lower(jax.eval_shape(algorithm.init, jax.random.key(0))).compile())
