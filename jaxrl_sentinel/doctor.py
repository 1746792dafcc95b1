"""A self-test: does each device compute the right answer, the same one every time, and pass it on intact?

References are in float64, from `einsum`'s own loops, so they do not depend on a BLAS. The sizes are large
enough for libraries to use several threads, since some faults show only then.
"""

import collections
import itertools
import shutil
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_sentinel import installation
from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.installation import Finding, Status, Verdict
from jaxrl_sentinel.training import caller_state, launch
from jaxrl_sentinel.training.devices import DETERMINISM_FLAG, SPLIT, choose, is_deterministic, mapped, mesh_of
from jaxrl_sentinel.training.health import monitor
from jaxrl_sentinel.training.processes import joining
from jaxrl_sentinel.training.resolving import resolve
from jaxrl_sentinel.training.sinks.base import Sink


def examine() -> Iterator[Finding]:
    """Runs every check in turn. One that raises has failed."""
    yield installation.versions()
    with installation.simulators_started() as results, jax.debug_nans(False), jax.debug_infs(False):
        for name, check in _CHECKS.items():
            try:
                yield Finding(name, *check(_own_devices()))
            except Exception as error:
                remedy = "Reinstall JAX for this hardware. If that does not help, check the driver."
                yield Finding(name, "fail", f"{type(error).__name__}: {error}", remedy)
        yield from results


def _own_devices() -> list[jax.Device]:
    """On a TPU pod, JAX lists those of the other hosts too."""
    return [device for device in choose(None) if device.process_index == jax.process_index()]


_STATUS: dict[str, Status] = {"agrees": "ok", "kink": "warn", "wrong": "fail", "cut": "fail"}


@caller_state.borrowed()
def gradient(env: str, given: Mapping[str, object], sink: Sink) -> Finding:
    """Checks a named environment's gradient, as APG does when it starts."""
    settings = resolve({**given, "env": env, "algo": "apg"}, sink)
    with launch.create(settings, joining.current(), sink) as job:
        sink.phase("checking the simulator's gradient")
        try:
            report = monitor.simulator_report(job.algorithm.envs.env, settings.run.seed)
        except (TypeError, ValueError) as error:
            job.trace()  # APG's own refusal has a remedy
            return Finding(
                "gradient", "fail", str(error), "Train it with --algo ppo, which needs no gradient."
            )
    finding, _, details = str(report).partition("\n")
    return Finding("gradient", _STATUS[report.verdict], finding, textwrap.dedent(details) or None)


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


def matmul(devices: Sequence[jax.Device]) -> Verdict:
    a, b = _random((512, 512), (512, 512))
    return _compare(multiply, (a, b), np.einsum("ij,jk->ik", a, b, dtype=np.float64), devices)


def convolution(devices: Sequence[jax.Device]) -> Verdict:
    x, kernel = _random((8, 32, 32, 16), (3, 3, 16, 32))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(1, 2))
    return _compare(
        convolve, (x, kernel), np.einsum("nhwiyx,yxio->nhwo", windows, kernel, dtype=np.float64), devices
    )


def host_blas(_: Sequence[jax.Device]) -> Verdict:
    a, b = _random((512, 512), (512, 512))
    error = _error(a @ b, np.einsum("ij,jk->ik", a, b, dtype=np.float64))
    if error < _TOLERANCE:
        return "ok", f"its BLAS is within {error:.0e} of float64", None
    remedy = "Reinstall NumPy. If OMP_NUM_THREADS=1 cures it, the BLAS is broken only when threaded."
    return "fail", f"its BLAS is off by {error:.2g}", remedy


def precision(devices: Sequence[jax.Device]) -> Verdict:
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


def repeatability(devices: Sequence[jax.Device]) -> Verdict:
    @jax.jit
    def slope(x: jax.Array, kernel: jax.Array, weights: jax.Array) -> jax.Array:
        def loss(kernel: jax.Array) -> jax.Array:
            return jnp.tanh(multiply(convolve(x, kernel).reshape(-1, 32), weights) / 64).sum()

        return jax.grad(loss)(kernel)

    return _repeat(slope, _random((8, 32, 32, 16), (3, 3, 16, 32), (32, 64)), "gradient", devices)


def scatter(devices: Sequence[jax.Device]) -> Verdict:
    """Hundreds of values meet in each slot, so the order in which they are added shows in the last bits."""
    (values,) = _random((2**16,))
    slots = np.random.default_rng(1).integers(_SLOTS, size=len(values), dtype=np.int32)
    verdict = _compare(add_at, (values, slots), np.bincount(slots, values, _SLOTS), devices)
    if verdict[0] != "ok":
        return verdict
    return _repeat(jax.jit(add_at), (values, slots), "scatter-add", devices)


def _repeat(
    fn: Callable[..., jax.Array], inputs: Sequence[np.ndarray], what: str, devices: Sequence[jax.Device]
) -> Verdict:
    results = [
        {np.asarray(fn(*jax.device_put(inputs, device))).tobytes() for _ in range(_REPEATS)}
        for device in devices
    ]
    varying = [str(device) for device, seen in zip(devices, results, strict=True) if len(seen) > 1]
    if varying:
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


def _error(actual: jax.Array | np.ndarray, expected: np.ndarray) -> float:
    """NaN if anything is, so that no comparison with a tolerance passes."""
    return float(np.abs(np.asarray(actual) - expected).max() / expected.std())


def _compare(
    fn: Callable[..., jax.Array],
    inputs: Sequence[np.ndarray],
    expected: np.ndarray,
    devices: Sequence[jax.Device],
) -> Verdict:
    errors = {
        str(device): _error(jax.jit(fn)(*jax.device_put(inputs, device)), expected) for device in devices
    }
    wrong = [f"{device} is off by {error:.2g}" for device, error in errors.items() if not error < _TOLERANCE]
    if wrong:
        return "fail", "; ".join(wrong), _SUSPECT
    return "ok", f"every device is within {max(errors.values()):.0e} of float64", None


_ONE_DEVICE: Verdict = "skip", "there is only one device", None
_BAD_LINK = (
    "Train with --devices 1 until this is mended. On NVIDIA GPUs, try NCCL_P2P_DISABLE=1, and turn off the "
    "IOMMU or PCI ACS, which can corrupt copies between cards."
)


def inventory(devices: Sequence[jax.Device]) -> Verdict:
    kinds = collections.Counter(device.device_kind for device in devices)
    detail = ", ".join(f"{count} × {kind}" for kind, count in kinds.items())
    if devices[0].platform == "cpu" and shutil.which("nvidia-smi"):
        return "warn", f"{detail}, though NVIDIA's driver is installed", "Install JAX's build for CUDA."
    if len(kinds) > 1:
        return "warn", detail, "Different models round differently, so replicas will part. Use one model."
    return "ok", detail, None


def exchange(row: jax.Array) -> dict[str, jax.Array]:
    count = lax.axis_size(AXIS)
    return {
        "psum": lax.psum(row, AXIS),
        "all_gather": lax.all_gather(row, AXIS).reshape(1, -1),
        "ppermute": lax.ppermute(row, AXIS, [(i, (i + 1) % count) for i in range(count)]),
    }


def collectives(devices: Sequence[jax.Device]) -> Verdict:
    if len(devices) == 1:
        return _ONE_DEVICE
    # Whole numbers, whose sum is exact in any order.
    rows = np.float32(np.random.default_rng(0).integers(1000, size=(len(devices), 2**14)))
    expected = {"psum": rows.sum(0), "all_gather": rows.ravel(), "ppermute": np.roll(rows, 1, axis=0)}
    actual = jax.device_get(mapped(exchange, mesh_of(devices), SPLIT, SPLIT)(rows))
    wrong = [
        f"{name} is wrong on {devices[i]}"
        for name, values in expected.items()
        for i in np.flatnonzero((actual[name] != values).any(1)).tolist()
    ]
    if wrong:
        return "fail", "; ".join(wrong), _BAD_LINK
    return "ok", f"{', '.join(expected)} are exact", None


def send(array: jax.Array, device: jax.Device) -> jax.Array:
    return jax.device_put(array, device, may_alias=False)


def copies(devices: Sequence[jax.Device]) -> Verdict:
    if len(devices) == 1:
        return _ONE_DEVICE
    words = np.random.default_rng(0).integers(2**32, size=2**16, dtype=np.uint32)
    wrong = [
        f"{source} to {target}"
        for source, target in itertools.permutations(devices, 2)
        if not np.array_equal(send(jax.device_put(words, source), target), words)
    ]
    if wrong:
        return "fail", f"a copy changed on the way from {', '.join(wrong)}", _BAD_LINK
    return "ok", "exact between every pair of devices", None


_CHECKS = {
    "devices": inventory,
    "matmul": matmul,
    "convolution": convolution,
    "precision": precision,
    "numpy": host_blas,
    "repeatability": repeatability,
    "scatter": scatter,
    "collectives": collectives,
    "copies": copies,
}
