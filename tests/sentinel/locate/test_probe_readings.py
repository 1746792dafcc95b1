"""A diagnosis says between which probes a value or its cotangent went bad."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxrl_sentinel import probe
from tests.sentinel.locate.expect import expect


def sides(diagnosis):
    readings = diagnosis.probes.before, diagnosis.probes.after
    return [r and (r.name, r.role, r.steps, pytest.approx(r.magnitude), r.nonfinite) for r in readings]


def pipeline(x):
    state = probe({"q": 4 * x, "count": jnp.arange(2), "v": -9 * x}, "simulator")
    aside = probe(x + 100, "unrelated")
    action = probe(jnp.sqrt(state["q"]), "policy")  # origin
    return probe(3 * action + aside + state["v"], "loss").sum()


def test_value_between_two_probes_of_a_function_that_jit_has_cached():
    cached = jax.jit(pipeline)
    assert jnp.isfinite(cached(jnp.ones(2)))
    diagnosis = expect(cached, jnp.array([1.0, -1.0]))
    assert sides(diagnosis) == [("simulator", "value", (), 9, 0), ("policy", "value", (), 2, 1)]
    assert "after  'simulator'" in str(diagnosis) and "before 'policy'" in str(diagnosis)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "remat"])
def test_cotangent_between_two_probes(wrap):
    diagnosis = expect(jax.grad(wrap(pipeline)), jnp.array([1.0, 0.0]), phase="backward")
    before, after = sides(diagnosis)
    assert before == ("policy", "cotangent", (), 3, 0)
    assert (*after[:2], after[4]) == ("simulator", "cotangent", 1)


def test_tangent_under_jvp():
    diagnosis = expect(lambda x: jax.jvp(pipeline, (x,), (x + 1,)), jnp.array([1.0, 0.0]))
    assert (diagnosis.probes.after.name, diagnosis.probes.after.role) == ("policy", "tangent")


def test_the_probes_may_lie_in_neighbouring_steps():
    def at_start(x, u):
        return probe(x, "state") + jnp.sqrt(u), None  # origin

    def at_end(x, u):
        return probe(jnp.sqrt(u * x) ** 2 + 1, "state"), None  # origin

    inputs = jnp.ones(40).at[7].set(-1.0)
    assert sides(expect(lambda u: lax.scan(at_start, 1.0, u)[0], inputs))[1] == ("state", "value", (8,), 0, 1)
    assert sides(expect(lambda u: lax.scan(at_end, 1.0, u)[0], inputs)) == [
        ("state", "value", (6,), 8, 0),
        ("state", "value", (7,), 0, 1),
    ]


def test_a_probe_inside_an_earlier_loop_on_several_devices():
    def step(x):
        total = lax.fori_loop(0, 5, lambda _, x: probe(x + 1, "simulator"), x)
        return lax.pmean(lax.map(lambda k: jnp.log(total - k), jnp.arange(3.0)), "i")  # origin

    diagnosis = expect(jax.pmap(step, "i"), jnp.array([1.0, -3.5, 2.0, 0.0]), replica=1, steps=(2,))
    assert sides(diagnosis) == [("simulator", "value", (4,), 7, 0), None]


def test_without_probes_there_is_nothing_to_say():
    def f(x):
        return jnp.log(x)  # origin

    assert expect(f, jnp.zeros(2)).probes is None
