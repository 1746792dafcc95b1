"""One version of a function: its outputs as it gives them, its program, and its tape."""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import is_array, is_float, is_numeric
from jaxrl_sentinel.sentinel.replay import rules
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.build import Builder, host_inputs
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import report_progress, tool_name
from jaxrl_sentinel.sentinel.replay.devices import to_host
from jaxrl_sentinel.sentinel.replay.program import Block
from jaxrl_sentinel.sentinel.replay.source import Frame, Site
from jaxrl_sentinel.sentinel.versions.tape import Known, Scope, Taper

Outputs = dict[str, np.ndarray]
"""By path."""


class Tape(NamedTuple):
    scope: Scope
    epsilon: float  # of the program's narrowest float


class Version:
    """It is run at once, and traced only when that is needed."""

    def __init__(
        self, fn: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> None:
        self.arguments = args, kwargs
        self._call = dataclasses.replace(Call.of(fn, args, kwargs), is_output=is_numeric)
        report_progress("running the function")
        self.outputs = _outputs(self._call)
        if not self.outputs:
            raise TypeError(f"{tool_name()} needs a function that returns arrays, and this one returns none.")

    @property
    def given(self) -> dict[str, np.ndarray]:
        """The numbers among the arguments, by path."""
        leaves = {path: to_host(x) for path, x in self._call.select(is_numeric).items()}
        return {path: x for path, x in leaves.items() if is_array(x) and not path.startswith("fn")}

    @functools.cached_property
    def traced(self) -> tuple[Block, Arrays]:
        """The program and its inputs."""
        report_progress("tracing the function")
        return self._trace()

    def _trace(self) -> tuple[Block, Arrays]:
        closed, given = self._call.trace(list(self.outputs))
        program = Builder.build(closed)
        return program, host_inputs(program, given)

    def enter_custom_rule(self, site: Site) -> None:
        rules.enter_custom_rules(self.traced[0], [site], lambda: self._trace()[0])

    def tape(self, taper: Taper) -> Tape:
        program, ins = self.traced
        dtypes = {var.dtype for op in program.walk() for var in op.outs}
        epsilon = max((float(jnp.finfo(dtype).eps) for dtype in dtypes if is_float(dtype)), default=0.0)
        report_progress("replaying the function")
        return Tape(taper.scope(program, list(map(Known.of, ins))), epsilon)

    def nudged(self, seed: int) -> Outputs | None:
        """The outputs when the arguments move by their last places, if any can."""
        rng, leaves = np.random.default_rng(seed), list(self._call.leaves)
        floats = [i for i, x in enumerate(leaves) if is_array(x) and is_float(x.dtype) and x.any()]
        for i in floats:
            share = 4 * float(jnp.finfo(leaves[i].dtype).eps) * rng.choice([-1, 1], leaves[i].shape)
            leaves[i] = leaves[i] * (1 + share).astype(leaves[i].dtype)
        return _outputs(dataclasses.replace(self._call, leaves=leaves)) if floats else None

    def packages(self) -> dict[str, str]:
        """The versions of JAX, and of each installed package that traced an operation."""
        files = {code.co_filename for op in self.traced[0].walk() for code, _ in op.site.stack()}
        paths = filter(None, (Frame(file, 0, "", "").library_path for file in files))
        names = {name for path in paths for name in _distributions().get(path.parts[0], ())}
        return {name: installed(name) for name in sorted({"jax", "jaxlib", *names})}


_distributions = functools.cache(importlib.metadata.packages_distributions)


def installed(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _outputs(call: Call) -> Outputs:
    return {path: np.array(to_host(x)) for path, x in call.run().items()}
