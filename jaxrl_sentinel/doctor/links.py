"""The devices, and what passes between them."""

import collections
import itertools
import shutil
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.doctor.finding import Verdict
from jaxrl_sentinel.training.devices import SPLIT, mapped, mesh_of

_ONE_DEVICE: Verdict = "skip", "there is only one device", None
_BAD_LINK = (
    "Train with --devices 1 until this is mended. On NVIDIA GPUs, try NCCL_P2P_DISABLE=1, and turn off the "
    "IOMMU or PCI ACS, which can corrupt copies between cards."
)


def inventory(devices: Sequence[Any]) -> Verdict:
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


def collectives(devices: Sequence[Any]) -> Verdict:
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
    return (
        ("fail", "; ".join(wrong), _BAD_LINK) if wrong else ("ok", f"{', '.join(expected)} are exact", None)
    )


def send(array: jax.Array, device: Any) -> jax.Array:
    return jax.device_put(array, device, may_alias=False)


def copies(devices: Sequence[Any]) -> Verdict:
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
