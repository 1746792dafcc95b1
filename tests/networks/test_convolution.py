import functools

import jax
import numpy as np
import pytest
from jax import lax

from jaxrl_sentinel.networks import convolution
from tests.toys import assert_close


@pytest.mark.parametrize(
    ("window", "stride", "padding"), [(8, 4, "VALID"), (4, 2, "VALID"), (3, 1, "SAME"), (4, 3, "SAME")]
)
def test_the_gradient_is_jaxs_own(window, stride, padding):
    rng = np.random.default_rng(0)
    x, kernel = (np.float32(rng.normal(size=shape)) for shape in [(2, 19, 14, 3), (window, window, 3, 5)])

    def gradients(convolve):
        def loss(x, kernel):
            return jax.numpy.sin(convolve(x, kernel, (stride, stride), padding)).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(x, kernel)

    plain = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))
    assert_close(gradients(convolution), gradients(plain), 1e-3)
