"""Each tool says why it cannot work on a function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js

TOOLS = [js.check_gradient, js.compare, js.locate_divergence]


@pytest.mark.parametrize("tool", TOOLS)
def test_a_function_that_cannot_be_traced(tool):
    with pytest.raises(TypeError, match=f"{tool.__name__} .*trace"):
        tool(lambda x: np.sin(np.asarray(x)), jnp.ones(4))


@pytest.mark.parametrize("tool", TOOLS)
def test_no_float_argument(tool):
    with pytest.raises(TypeError, match=f"{tool.__name__} .*float"):
        tool(jax.pmap(lambda n: n * 0.5), jnp.arange(4))


def test_no_float_output():
    with pytest.raises(TypeError, match="returns none"):
        js.check_gradient(jnp.argmax, jnp.ones(4))


def test_no_finite_output():
    with pytest.raises(ValueError, match=r"js\.locate"):
        js.check_gradient(jnp.log, -jnp.ones(4))


def test_no_derivative():
    def on_the_host(x):
        return jax.pure_callback(np.sin, x, x)

    with pytest.raises(TypeError, match="cannot differentiate"):
        js.check_gradient(on_the_host, jnp.ones(4))
