"""Does each device compute the right answer, and the same one every time?

References are in float64, from `einsum`'s own loops, so they do not depend on a BLAS. The sizes are large
enough for libraries to use several threads, since some faults show only then.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_sentinel.doctor.finding import Verdict
from jaxrl_sentinel.training.devices import DETERMINISM_FLAG, is_deterministic

_TOLERANCE = 1e-4
"""Of the largest error, relative to the typical result. Rounding gives a few parts in a million."""
_REPEATS = 5
_SLOTS = 256
_SUSPECT = "Do not train on it. Reinstall JAX and the driver; if the fault stays, the hardware is at fault."


def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=layout, precision="highest")


def add_at(values: jax.Array, slots: jax.Array) -> jax.Array:
    return jnp.zeros(_SLOTS, values.dtype).at[slots].add(values)


def matmul(devices: Sequence[Any]) -> Verdict:
    a, b = _random((512, 512), (512, 512))
    return _compare(multiply, (a, b), np.einsum("ij,jk->ik", a, b, dtype=np.float64), devices)


def convolution(devices: Sequence[Any]) -> Verdict:
    x, kernel = _random((8, 32, 32, 16), (3, 3, 16, 32))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(1, 2))
    return _compare(
        convolve, (x, kernel), np.einsum("nhwiyx,yxio->nhwo", windows, kernel, dtype=np.float64), devices
    )


def host_blas(_: Sequence[Any]) -> Verdict:
    a, b = _random((512, 512), (512, 512))
    error = _error(a @ b, np.einsum("ij,jk->ik", a, b, dtype=np.float64))
    if error < _TOLERANCE:
        return "ok", f"its BLAS is within {error:.0e} of float64", None
    remedy = "Reinstall NumPy. If OMP_NUM_THREADS=1 cures it, the BLAS is broken only when threaded."
    return "fail", f"its BLAS is off by {error:.2g}", remedy


def precision(devices: Sequence[Any]) -> Verdict:
    """Multiplies 1 + 2**-k by one, and sees up to which k the small part survives."""
    values = np.tile((1 + 2.0 ** -np.arange(1, 24)).astype(np.float32)[:, None], (16, 256))
    product = jax.jit(jnp.matmul)(*jax.device_put((values, np.eye(256, dtype=np.float32)), devices[0]))
    bits = int((np.asarray(product) == values)[:23].all(1).sum())
    if bits == 23:
        return "ok", "a default matmul keeps all 23 bits of float32", None
    kind = {10: " (TF32)", 7: " (bfloat16)"}.get(bits, "")
    remedy = (
        "Networks tolerate this; simulators may not, so they train with --matmul-precision highest. "
        "For all 23 in your own programs, set JAX_DEFAULT_MATMUL_PRECISION=highest."
    )
    return "warn", f"a default matmul keeps {bits} of float32's 23 bits{kind}", remedy


def repeatability(devices: Sequence[Any]) -> Verdict:
    @jax.jit
    def gradient(x: jax.Array, kernel: jax.Array, weights: jax.Array) -> jax.Array:
        return jax.grad(lambda k: jnp.tanh(multiply(convolve(x, k).reshape(-1, 32), weights) / 64).sum())(
            kernel
        )

    return _repeat(gradient, _random((8, 32, 32, 16), (3, 3, 16, 32), (32, 64)), "gradient", devices)


def scatter(devices: Sequence[Any]) -> Verdict:
    """Hundreds of values meet in each slot, so the order in which they are added shows in the last bits."""
    (values,) = _random((2**16,))
    slots = np.random.default_rng(1).integers(_SLOTS, size=len(values), dtype=np.int32)
    verdict = _compare(add_at, (values, slots), np.bincount(slots, values, _SLOTS), devices)
    return (
        _repeat(jax.jit(add_at), (values, slots), "scatter-add", devices) if verdict[0] == "ok" else verdict
    )


def _repeat(fn: Callable[..., Any], inputs: Any, what: str, devices: Sequence[Any]) -> Verdict:
    results = [
        {np.asarray(fn(*jax.device_put(inputs, device))).tobytes() for _ in range(_REPEATS)}
        for device in devices
    ]
    if varying := [str(device) for device, seen in zip(devices, results, strict=True) if len(seen) > 1]:
        detail = f"the same {what} varies between repeats on {', '.join(varying)}"
    elif len(set.union(*results)) > 1:
        detail = f"the devices give different bits for the same {what}"
    else:
        return "ok", f"the same bits in {_REPEATS} repeats on every device", None
    if is_deterministic(devices[0]):
        return "fail", detail, _SUSPECT
    remedy = f"That is usual on a GPU. For exact replays and resumes, set XLA_FLAGS={DETERMINISM_FLAG}."
    return "warn", detail, remedy


def _random(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _error(actual: Any, expected: np.ndarray) -> float:
    """NaN if anything is, so that no comparison with a tolerance passes."""
    return float(np.abs(np.asarray(actual) - expected).max() / expected.std())


def _compare(fn: Callable[..., Any], inputs: Any, expected: np.ndarray, devices: Sequence[Any]) -> Verdict:
    errors = {
        str(device): _error(jax.jit(fn)(*jax.device_put(inputs, device)), expected) for device in devices
    }
    if wrong := [
        f"{device} is off by {error:.2g}" for device, error in errors.items() if not error < _TOLERANCE
    ]:
        return "fail", "; ".join(wrong), _SUSPECT
    return "ok", f"every device is within {max(errors.values()):.0e} of float64", None
