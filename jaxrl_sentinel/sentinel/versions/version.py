"""One version of a function: its outputs as it gives them, its program, and its tape."""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable
from typing import NamedTuple

import jax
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
from jaxrl_sentinel.sentinel.versions.values import epsilon_of, gaps

Outputs = dict[str, np.ndarray]
"""By path."""


class Tape(NamedTuple):
    scope: Scope
    epsilon: float  # of the program's narrowest float


class Version:
    """It is run at once, and traced only when that is needed."""

    def __init__(
        self,
        fn: Callable[..., PyTree],
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
        name: str = "the function",
    ) -> None:
        self.arguments, self._name = (args, kwargs), name
        self._call = dataclasses.replace(Call.of(fn, args, kwargs), is_output=is_numeric)
        report_progress("running the function")
        self.outputs = _outputs(self._call)
        if not self.outputs:
            raise TypeError(f"{tool_name()} needs a function that returns arrays, and this one returns none.")

    @property
    def given(self) -> dict[str, np.ndarray]:
        """The numbers among the arguments, and the bytes of their strings, by path."""
        leaves = {path: to_host(x) for path, x in self._call.select(is_numeric).items()}
        texts = self._call.select(lambda leaf: isinstance(leaf, str))
        leaves |= {path: np.frombuffer(text.encode(), np.uint8) for path, text in texts.items()}
        return {path: x for path, x in leaves.items() if is_array(x) and not path.startswith("fn")}

    @functools.cached_property
    def traced(self) -> tuple[Block, Arrays]:
        """The program and its inputs."""
        report_progress("tracing the function")
        return self._trace()

    def _trace(self) -> tuple[Block, Arrays]:
        closed, given = self._call.trace(
            list(self.outputs), problem=f"{tool_name()} cannot trace {self._name}."
        )
        program = Builder.build(closed)
        return program, host_inputs(program, given)

    def enter_custom_rule(self, site: Site) -> None:
        rules.enter_custom_rules(self.traced[0], [site], lambda: self._trace()[0])

    def tape(self, taper: Taper) -> Tape:
        program, ins = self.traced
        dtypes = {var.dtype for op in program.walk() for var in op.outs}
        epsilon = max(map(epsilon_of, dtypes)) or epsilon_of(np.dtype(np.float32))
        report_progress("replaying the function")
        return Tape(taper.scope(program, list(map(Known.of, ins))), epsilon)

    def nudged(self, seed: int) -> Outputs | None:
        """The outputs when the arguments move by their last places, if any can."""
        rng, leaves = np.random.default_rng(seed), list(self._call.leaves)
        floats = [i for i, x in enumerate(leaves) if is_array(x) and is_float(x.dtype) and x.any()]
        for i in floats:
            share = 4 * epsilon_of(leaves[i].dtype) * rng.choice([-1, 1], leaves[i].shape)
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
    """A Python number gets the type that it would have under `jit`."""
    arrays = {path: to_host(x) for path, x in call.run().items()}
    return {path: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for path, x in arrays.items()}


def _distance(a: np.ndarray, b: np.ndarray) -> tuple[bool, float]:
    return (False, gaps(a, b).sum()) if a.shape == b.shape else (True, 0)


def paired(new: Outputs, old: Outputs) -> tuple[dict[str, str], list[str]]:
    """The old path of each output whose values can be compared, and what has changed about the others."""
    paths = {path: path for path in new if path in old}
    # An argument that is updated in place is an output too, unless a transform such as `jit` hides that.
    added, gone = ([p for p in side if p not in paths and p.startswith("output")] for side in (new, old))
    if len(added) == len(gone) and not any(path.startswith("output") for path in paths):
        while added:  # as when a tuple's entries get names
            path = added.pop()
            distances = [_distance(new[path], old[other]) for other in gone]
            paths[path] = gone.pop(distances.index(min(distances)))
    changes = [f"{path} is new" for path in added] + [f"{path} is gone" for path in gone]
    for path, other in paths.items():
        a, b = new[path], old[other]
        if a.shape != b.shape:
            changes.append(f"{path} has shape {a.shape}, and had {b.shape}")
        elif a.dtype != b.dtype and not (0 < epsilon_of(a.dtype) < epsilon_of(b.dtype)):
            changes.append(f"{path} is {a.dtype}, and was {b.dtype}")
    return {path: other for path, other in paths.items() if new[path].shape == old[other].shape}, changes
