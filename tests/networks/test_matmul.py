"""The dense layer's own derivative, against JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_sentinel import networks

AXES = (((1,), (0,)), ((), ()))


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 4), (9, 2)])
def test_both_modes_and_a_gradient_for_each_example_are_jaxs(inputs, outputs):
    random = np.random.default_rng(0)
    x, weights = (
        random.normal(size=shape).astype(np.float32) for shape in ((2, 5, inputs), (inputs, outputs))
    )

    def derivatives(dot_general):
        def loss(x, weights):
            return jnp.sin(dot_general(x, weights, AXES)).sum()

        each = jax.vmap(jax.grad(loss, (0, 1)), (0, None))(x, weights)
        return *each, jax.jvp(loss, (x[0], weights), (x[1], weights))[1], jax.hessian(loss, 1)(x[0], weights)

    for ours, theirs in zip(derivatives(networks.dot_general), derivatives(jax.lax.dot_general), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, strict=True)
