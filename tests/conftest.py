"""Every test sees four virtual CPU devices and one shared compilation cache."""

import importlib.metadata
import os
import random
import tempfile
from pathlib import Path

import pytest

# Set in the environment, so that the commands which tests start inherit them.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(tempfile.gettempdir()) / "jaxrl-sentinel-tests"))
os.environ["XDG_CACHE_HOME"] = str(Path(tempfile.gettempdir()) / "jaxrl-sentinel-tests-home")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
if importlib.metadata.version("jaxlib").startswith("0.10."):
    # XLA's older code generator, at a lower level, compiles far sooner. Later versions keep their defaults.
    flags = "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1"
    os.environ.setdefault("XLA_FLAGS", flags)


@pytest.fixture(scope="module")
def quick_compiles():
    """Toy programs take longer to optimise than to run. This does not reach the commands that tests start."""
    import jax

    from jaxrl_sentinel.sentinel.replay import kernels

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    kernels._kernel.cache_clear()  # unoptimised, they round differently


@pytest.fixture
def nnx():
    """NNX relies on JAX's private names, so it can lag a release: Flax 0.12.12's fails on jax 0.12.2."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def pytest_addoption(parser):
    parser.addoption("--sample", metavar="TEXT", help="Mark two `long` tests, chosen by TEXT, as `sampled`.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The sampled tests come first, so that no worker is left to run one alone at the end."""
    if config.getoption("sample") is None:
        return
    long = [
        item for item in items if item.get_closest_marker("long") and not item.get_closest_marker("heavy")
    ]
    for item in random.Random(config.getoption("sample")).sample(long, min(2, len(long))):
        item.add_marker("sampled")
        items.insert(0, items.pop(items.index(item)))
