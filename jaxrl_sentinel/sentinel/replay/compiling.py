"""Shortens the compilation of a program that runs only a few times."""

from typing import Any

import jax


def quick_options() -> dict[str, Any]:
    """Compiler options for a CPU. They can change how a program rounds."""
    if jax.default_backend() != "cpu" or jax.config.values["jax_disable_most_optimizations"]:
        return {}
    options: dict[str, Any] = {"xla_backend_optimization_level": 1}  # at 0, some of MJX's steps take minutes
    # The older code generator, which later versions lack, takes half as long.
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return options
