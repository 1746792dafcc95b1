"""A function together with its arguments, which can be run and traced without disturbing them."""

import contextlib
import contextvars
import dataclasses
import inspect
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_sentinel.sentinel.locate.arrays import is_float, nans
from jaxrl_sentinel.sentinel.replay import jaxprs

Test = Callable[[Any], bool]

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


def inputs_of(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """All that a call is given. A model that is a pytree brings its own arrays, as do its methods."""
    return args, kwargs, fn.__self__ if inspect.ismethod(fn) else fn


@dataclasses.dataclass(frozen=True)
class Call:
    fn: Callable[..., Any]
    leaves: Sequence[Any]  # of `inputs_of` the call
    structure: Any

    @classmethod
    def of(cls, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        if not callable(fn):
            raise TypeError(
                f"locate needs a function and its arguments, not a {type(fn).__name__}: locate(fn, x)."
            )
        call = cls(fn, *jax.tree.flatten(inputs_of(fn, args, kwargs)))
        for path, leaf in call.select(_is_data).items():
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

    def select(self, test: Test) -> dict[str, Any]:
        """The leaves that pass `test`, by path."""
        leaves = _by_path(jax.tree.unflatten(self.structure, self.leaves))
        return {path: leaf for path, leaf in leaves.items() if test(leaf)}

    def outputs(self, leaves: Sequence[Any]) -> dict[str, Any]:
        """Calls the function with these leaves in place of its own."""
        args, kwargs, owner = inputs = jax.tree.unflatten(self.structure, leaves)
        fn = types.MethodType(self.fn.__func__, owner) if inspect.ismethod(self.fn) else owner
        return named_outputs(fn(*args, **kwargs), inputs, set(map(id, leaves)))

    def run(self) -> dict[str, Any]:
        # The function may donate what it is given.
        return self.outputs([x.copy() if isinstance(x, jax.Array) else x for x in self.leaves])

    def trace(self, paths: Sequence[str]) -> tuple[Any, dict[str, Any]]:
        """A closed jaxpr that computes the outputs at `paths`, and the leaves it takes, by path.

        Every array is traced if the function allows. If not, those that may decide a shape or a Python branch
        stay as they are.
        """
        try:
            try:
                return self._trace(paths, _is_data), self.select(_is_data)
            except Exception:
                if self.select(_is_surely_data).keys() == self.select(_is_data).keys():
                    raise
                return self._trace(paths, _is_surely_data), self.select(_is_surely_data)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise TypeError(
                f"{paths[0]} is not finite, but locate cannot trace the function to find out why. It must "
                "work under jax.jit: no Python branching on array values, and no conversion to NumPy or "
                "float. Pass the largest part of it that does. "
                f"Tracing raised {type(error).__name__}: {reason}"
            ) from error

    def _trace(self, paths: Sequence[str], is_traced: Test) -> Any:
        def flat(*traced: Any) -> list[Any]:
            supply = iter(traced)
            outputs = self.outputs([next(supply) if is_traced(leaf) else leaf for leaf in self.leaves])
            return [jnp.asarray(outputs[path]) for path in paths]

        def staged(function: Callable[..., Any]) -> Any:
            # The barrier gives even a constant output an operation to be found at.
            return jax.make_jaxpr(lambda *xs: [lax.optimization_barrier(y) for y in function(*xs)])

        arguments = list(filter(is_traced, self.leaves))
        closed = staged(flat)(*arguments)
        return closed if jaxprs.holds_only_arrays(closed) else staged(jax.jit(flat))(*arguments)


def named_outputs(result: Any, inputs: Any, given: set[int]) -> dict[str, Any]:
    """The floating-point leaves of a result, by path.

    NNX updates its arguments in place, so a leaf of `inputs` whose id is not in `given` counts too.
    """
    outputs = {
        f"output{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(result)
    }
    outputs |= {path: leaf for path, leaf in _by_path(inputs).items() if id(leaf) not in given}
    return {path: leaf for path, leaf in outputs.items() if holds_floats(leaf)}


def _by_path(inputs: Any) -> dict[str, Any]:
    roots, leaves = ("args", "kwargs", "fn"), jax.tree.leaves_with_path(inputs)
    return {roots[path[0].idx] + jax.tree_util.keystr(path[1:]): leaf for path, leaf in leaves}


def _is_data(leaf: Any) -> bool:
    """Arrays are data. Scalars may decide shapes or Python branches, so only a non-finite one is."""
    if isinstance(leaf, float | np.floating):
        return not math.isfinite(leaf)
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm")


def _is_surely_data(leaf: Any) -> bool:
    """False also for what may be a setting: a mask, an index, a NumPy array, an infinite bound."""
    return holds_floats(leaf) and (isinstance(leaf, jax.Array) or bool(nans(np.asarray(leaf)).any()))
