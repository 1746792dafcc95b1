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
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.devices import REPLICATED, SPLIT, STATE
from tests.toys import Point, small_ppo

older = pytest.mark.skipif(not ordering._LETS_THEM_RACE, reason="This jaxlib keeps the order by itself.")


def unordered(compiled):
    """The pairs of instructions that communicate and do not depend on each other, of which one is a loop."""
    bodies = {
        name: re.findall(r"^ +(?:ROOT )?%(\S+) = (.*)", text, re.MULTILINE)
        for name, text in re.findall(
            r"^(?:ENTRY )?%(\S+) .*\{\n((?: .*\n)*)", compiled.as_text(), re.MULTILINE
        )
    }

    def names(text):
        return re.findall(r"%([\w.-]+)", text)

    @functools.cache
    def is_loop(text):
        inner = (each for name in names(text) for _, each in bodies.get(name, ()))
        return any(" all-reduce(" in each or is_loop(each) for each in inner)

    pairs = []
    for body in bodies.values():
        before, loops, seen = {}, set(), set()
        for name, text in body:
            before[name] = set().union(*(before.get(each, ()) for each in names(text)))
            if is_loop(text) or " all-reduce(" in text:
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


def on_two(fn, in_specs=(SPLIT,), out_specs=REPLICATED):
    return devices.mapped(fn, devices.mesh_of(jax.devices()[:2]), in_specs, out_specs)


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


@older
@pytest.mark.usefixtures("quick_compiles")
def test_a_step_has_its_collectives_in_order():
    algorithm = small_ppo(Point())
    step = on_two(algorithm.step, (STATE,), (STATE, REPLICATED))
    assert not unordered(step.lower(jax.eval_shape(algorithm.init, jax.random.key(0))).compile())
