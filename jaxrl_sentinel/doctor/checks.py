"""Runs every check in turn. One that raises has failed."""

from collections.abc import Iterator
from typing import Any

import jax

from jaxrl_sentinel.doctor import arithmetic, links, packages, simulators
from jaxrl_sentinel.doctor.finding import Finding
from jaxrl_sentinel.training import devices

_CHECKS = {
    "devices": links.inventory,
    "matmul": arithmetic.matmul,
    "convolution": arithmetic.convolution,
    "precision": arithmetic.precision,
    "numpy": arithmetic.host_blas,
    "repeatability": arithmetic.repeatability,
    "scatter": arithmetic.scatter,
    "collectives": links.collectives,
    "copies": links.copies,
}


def examine() -> Iterator[Finding]:
    yield packages.versions()
    with simulators.started() as results, jax.debug_nans(False), jax.debug_infs(False):
        for name, check in _CHECKS.items():
            try:
                yield Finding(name, *check(_own_devices()))
            except Exception as error:
                remedy = "Reinstall JAX for this hardware. If that does not help, check the driver."
                yield Finding(name, "fail", f"{type(error).__name__}: {error}", remedy)
        yield from results


def _own_devices() -> list[Any]:
    """On a TPU pod, JAX lists those of the other hosts too."""
    return [device for device in devices.choose(None) if device.process_index == jax.process_index()]
