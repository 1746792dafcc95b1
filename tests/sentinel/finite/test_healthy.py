"""Each tool is quiet on healthy programs, and finds a fault planted at a random line of one."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend import core, source_info_util
from jax.flatten_util import ravel_pytree

import jaxrl_sentinel as js
from jaxrl_sentinel.sentinel.replay.source import Site
from tests.sentinel.finite.expect import expect
from tests.sentinel.finite.healthy import OPTIMISERS, PROGRAMS

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.slow]
SEEDS = range(int(os.environ.get("LOCATE_SEEDS", "6")))


def data_parallel(name, forgotten=None):
    """A mapped training step and its arguments. The gradient of the leaf with this number is not averaged."""
    (loss, params, batch), number = PROGRAMS[name](), list(PROGRAMS).index(name)
    optimiser = list(OPTIMISERS.values())[number % len(OPTIMISERS)]

    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        leaves, tree = jax.tree.flatten(grads)
        grads = tree.unflatten(x if i == forgotten else lax.pmean(x, "i") for i, x in enumerate(leaves))
        updates, state = optimiser.update(grads, state, params)  # origin
        return optax.apply_updates(params, updates), state, value

    copies = jax.tree.map(lambda x: np.stack([x, x]), (params, jax.jit(optimiser.init)(params)))
    return jax.pmap(step, "i"), *copies, np.stack([batch, 0.5 - 0.7 * batch])


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_tool_raises_a_false_alarm(name):
    loss, *args = PROGRAMS[name]()
    gradient = js.check_gradient(loss, *args)
    assert gradient.verdict == "agrees" and not gradient.unchecked and "reverse" in gradient.modes, gradient
    comparison = js.compare(jax.jit(jax.value_and_grad(loss)), *args)
    assert comparison.verdict == "agrees", comparison
    divergence = js.locate_divergence(*data_parallel(name))
    assert divergence.verdict == "clean", divergence


def planted(seed, fault, measure):
    """A program with `fault` applied to the result of a random equation, its arguments, and that line.

    Many results have no bearing on the loss, so the equation is one at which the fault changes `measure`.
    """
    rng = np.random.default_rng(seed)
    loss, *args = PROGRAMS[rng.choice(list(PROGRAMS))]()
    closed, args = jax.make_jaxpr(loss)(*args), jax.tree.leaves(args)

    def run(change, args):
        values = dict(zip(closed.jaxpr.constvars + closed.jaxpr.invars, [*closed.consts, *args], strict=True))
        for i, eqn in enumerate(closed.jaxpr.eqns):
            ins = [x.val if isinstance(x, core.Literal) else values[x] for x in eqn.invars]
            with source_info_util.user_context(eqn.source_info.traceback):
                outs = jax.tree.leaves(eqn.primitive.bind(*ins, **eqn.primitive.get_bind_params(eqn.params)))
                outs[0] = change(i, outs[0]) if outs[0].dtype == np.float32 else outs[0]
            values.update(zip(eqn.outvars, outs, strict=True))
        return values[closed.jaxpr.outvars[0]]

    @jax.jit
    def measured(number):
        program = functools.partial(run, lambda i, x: jnp.where(i == number, fault(x), x))
        return ravel_pytree(measure(program)(args))[0]

    healthy = measured(-1)
    numbers = rng.permutation(len(closed.jaxpr.eqns)).tolist()
    chosen = next(
        i for i in numbers if np.linalg.norm(measured(i) - healthy) > 0.01 * np.linalg.norm(healthy)
    )
    line = Site.of(closed.jaxpr.eqns[chosen], None).frames()[0]
    return functools.partial(run, lambda i, x: fault(x) if i == chosen else x), args, line


@pytest.mark.parametrize("seed", SEEDS)
def test_a_wrong_slope_at_a_random_line(seed):
    steep = jax.custom_jvp(lambda x: x)
    steep.defjvp(lambda xs, dxs: (xs[0], 2 * dxs[0]))

    faulty, args, line = planted(seed, steep, jax.grad)
    report = js.check_gradient(faulty, args)
    assert report.verdict == "wrong" and report.origin.frames[0] == line, report


@pytest.mark.parametrize("seed", SEEDS)
def test_lost_digits_at_a_random_line(seed):
    faulty, args, line = planted(seed + 1000, lambda x: lax.reduce_precision(x, 8, 1), lambda loss: loss)
    report = js.compare(faulty, args)
    assert report.verdict == "differs" and report.origin.frames[0] == line, report


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_gradient_that_is_not_averaged(seed):
    rng = np.random.default_rng(seed)
    loss, params, batch = PROGRAMS[name := rng.choice(list(PROGRAMS))]()
    grads = jax.tree.leaves_with_path(
        jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(params, jnp.stack([batch, 0.5 - 0.7 * batch]))
    )
    largest = max(np.ptp(x, axis=0).max() for _, x in grads)
    leaf = rng.choice([i for i, (_, x) in enumerate(grads) if np.ptp(x, axis=0).max() > 0.01 * largest])
    report = expect(js.locate_divergence(*data_parallel(name, leaf)), "located")
    assert any(path.endswith(jax.tree_util.keystr(grads[leaf][0])) for path in report.leaves)
    assert report.input.path == "args[2]" and 'pmean(grads, "i")' in report.remedy
