"""A function together with its arguments, which can be run and traced without disturbing them."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_sentinel.sentinel.locate import jaxprs
from jaxrl_sentinel.sentinel.locate.arrays import is_float

# True while `locate` is running a function, so that a `debug_nans` inside it stands aside.
locating = contextvars.ContextVar("locating", default=False)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Turns off everything that would object to the NaNs under study."""
    token = locating.set(True)
    try:
        with (
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
            np.errstate(all="ignore"),
        ):
            yield
    finally:
        locating.reset(token)


def holds_floats(leaf: Any) -> bool:
    return isinstance(leaf, float) or (
        isinstance(leaf, jax.Array | np.ndarray | np.generic) and is_float(leaf.dtype)
    )


@dataclasses.dataclass(frozen=True)
class Call:
    fn: Callable[..., Any]
    leaves: Sequence[Any]  # of (args, kwargs)
    structure: Any

    @classmethod
    def of(cls, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        if not callable(fn):
            raise TypeError(
                f"locate needs a function and its arguments, not a {type(fn).__name__}: locate(fn, x)."
            )
        call = cls(fn, *jax.tree.flatten((args, kwargs)))
        for path, leaf in call.traced().items():
            if isinstance(leaf, jax.core.Tracer):
                raise TypeError(
                    f"locate needs concrete arguments, but {path} is being traced. Call it outside jit, grad "
                    "and vmap, and give it the transformed function: locate(jax.grad(fn), x)."
                )
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise ValueError(
                    f"{path} has been deleted, probably by being donated. Keep a copy from before the "
                    "failing call, or wrap the function in debug_nans, which does."
                )
        return call

    def traced(self) -> dict[str, Any]:
        """The arguments that become inputs of the jaxpr, by path. All others stay Python values."""
        numbered = _by_path(jax.tree.unflatten(self.structure, self.leaves))
        return {path: leaf for path, leaf in numbered.items() if _is_traced(leaf)}

    def outputs(self, traced: Sequence[Any]) -> dict[str, Any]:
        """Calls the function with these values for the traced arguments."""
        supply = iter(traced)
        leaves = [next(supply) if _is_traced(leaf) else leaf for leaf in self.leaves]
        args, kwargs = jax.tree.unflatten(self.structure, leaves)
        return named_outputs(self.fn(*args, **kwargs), (args, kwargs), set(map(id, leaves)))

    def run(self) -> dict[str, Any]:
        # The function may donate what it is given.
        return self.outputs([x.copy() if isinstance(x, jax.Array) else x for x in self.traced().values()])

    def trace(self, paths: Sequence[str]) -> Any:
        """A closed jaxpr from the traced arguments to the outputs at `paths`."""

        def flat(*traced: Any) -> list[Any]:
            outputs = self.outputs(traced)
            return [jnp.asarray(outputs[path]) for path in paths]

        def staged(function: Callable[..., Any]) -> Any:
            # The barrier gives even a constant output an operation to be found at.
            return jax.make_jaxpr(lambda *xs: [lax.optimization_barrier(y) for y in function(*xs)])

        arguments = self.traced().values()
        try:
            closed = staged(flat)(*arguments)
            return closed if jaxprs.holds_only_arrays(closed) else staged(jax.jit(flat))(*arguments)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise TypeError(
                f"{paths[0]} is not finite, but locate cannot trace the function to find out why. It must "
                "work under jax.jit: no Python branching on array values, and no conversion to NumPy or "
                "float. Pass the largest part of it that does. "
                f"Tracing raised {type(error).__name__}: {reason}"
            ) from error


def named_outputs(result: Any, arguments: Any, given: set[int]) -> dict[str, Any]:
    """The floating-point leaves of a result, by path.

    NNX updates its arguments in place, so a leaf of `arguments` whose id is not in `given` counts too.
    """
    outputs = {
        f"output{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(result)
    }
    outputs |= {path: leaf for path, leaf in _by_path(arguments).items() if id(leaf) not in given}
    return {path: leaf for path, leaf in outputs.items() if holds_floats(leaf)}


def _by_path(arguments: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(arguments)
    return {("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:]): leaf for path, leaf in leaves}


def _is_traced(leaf: Any) -> bool:
    """Arrays are traced. Scalars may decide shapes or Python branches, so only a non-finite one is."""
    if isinstance(leaf, float | np.floating):
        return not math.isfinite(leaf)
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm")
