"""The `numerics` fixture and its options."""

import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from jaxrl_sentinel.testing.numerics import Numerics

_DEVICES = "Give JAX this many virtual CPU devices."


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("numerics", "jaxrl-sentinel's numerical checks")
    group.addoption(
        "--numerics-update", action="store_true", help="Write the golden files of numerics.check."
    )
    group.addoption("--numerics-devices", metavar="N", help=_DEVICES)
    parser.addini("numerics_devices", _DEVICES)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Sets the number of CPU devices before a conftest can start JAX, after which it cannot change."""
    count = early_config.known_args_namespace.numerics_devices or early_config.getini("numerics_devices")
    if not count:
        return
    if not (str(count).isdecimal() and int(count) > 0):
        raise pytest.UsageError(f"--numerics-devices must be a whole number above 0, not {count!r}.")
    os.environ["JAX_NUM_CPU_DEVICES"] = str(count)
    if "jax" in sys.modules:
        try:
            sys.modules["jax"].config.update("jax_num_cpu_devices", int(count))
        except RuntimeError as error:
            raise pytest.UsageError("--numerics-devices came too late: a plugin has started JAX.") from error


@pytest.fixture
def numerics(request: pytest.FixtureRequest) -> Iterator["Numerics"]:
    """Golden files for pytrees, and assertions about finiteness, replicas and devices.

    The test multiplies matrices at the highest precision, so that a golden from a CPU holds on a GPU or TPU.
    """
    import jax

    from jaxrl_sentinel.testing.numerics import Numerics

    test = ".".join(
        node.name for node in request.node.listchain() if isinstance(node, pytest.Class | pytest.Item)
    )
    folder = request.path.parent / "goldens" / request.path.stem
    with jax.default_matmul_precision(jax.config.values["jax_default_matmul_precision"] or "highest"):
        yield Numerics(folder, test, update=request.config.getoption("numerics_update"))
