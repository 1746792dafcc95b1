"""A function together with its arguments. Running or tracing it leaves the arguments unchanged."""

import dataclasses
import inspect
import types
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import holds_floats, is_array, is_float
from jaxrl_sentinel.sentinel import endless
from jaxrl_sentinel.sentinel.replay.context import tool_name

Test = Callable[[object], bool]


def is_float_jax_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and is_float(leaf.dtype)


def _is_float_array(leaf: object) -> bool:
    return holds_floats(leaf) and not isinstance(leaf, float) and leaf.size > 0


def inputs_of(
    fn: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[PyTree, ...]:
    """A call's inputs, as a pytree. If `fn` is a pytree, or a method of one, its arrays are inputs too."""
    return args, kwargs, fn.__self__ if inspect.ismethod(fn) else fn


@dataclasses.dataclass(frozen=True)
class Call:
    fn: Callable[..., PyTree]
    leaves: Sequence[PyTree]  # of `inputs_of` the call
    structure: jax.tree_util.PyTreeDef
    is_output: Test = holds_floats  # chooses the leaves of the result that count

    @classmethod
    def of(cls, fn: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> "Call":
        """Checks that the call can be replayed."""
        tool = tool_name()
        if not callable(fn):
            raise TypeError(
                f"{tool} needs a function and its arguments, not a {type(fn).__name__}: {tool}(fn, x)."
            )
        call = cls(fn, *jax.tree.flatten(inputs_of(fn, args, kwargs)))
        for path, leaf in call.select(is_array).items():
            if isinstance(leaf, jax.core.Tracer):
                raise TypeError(
                    f"{tool} needs concrete arguments, but {path} is being traced. Call it outside jit, grad "
                    f"and vmap, and give it the transformed function: {tool}(jax.grad(fn), x)."
                )
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise ValueError(
                    f"{path} has been deleted, probably by being donated. Keep a copy from before the "
                    "failing call, or wrap the function in debug_nans, which does."
                )
        return call

    def variables(self) -> Test:
        """Chooses the leaves that a tool may vary: float arrays, or if there are none, Python floats."""
        if self.select(_is_float_array):
            return _is_float_array
        if self.select(holds_floats):
            return holds_floats
        raise TypeError(
            f"{tool_name()} needs an argument that holds floats, and the function was given none. If it "
            f"closes over them, pass them in: {tool_name()}(lambda x: fn(x, ...), x)."
        )

    def select(self, test: Test) -> dict[str, PyTree]:
        """The leaves that pass `test`, by path."""
        leaves = _by_path(jax.tree.unflatten(self.structure, self.leaves))
        return {path: leaf for path, leaf in leaves.items() if test(leaf)}

    def outputs(self, leaves: Sequence[PyTree]) -> dict[str, PyTree]:
        """Calls the function with these leaves in place of its own."""
        args, kwargs, owner = inputs = jax.tree.unflatten(self.structure, leaves)
        fn = types.MethodType(self.fn.__func__, owner) if inspect.ismethod(self.fn) else owner
        return named_outputs(fn(*args, **kwargs), inputs, set(map(id, leaves)), self.is_output)

    def trace_with_variables(self) -> tuple[ClosedJaxpr, dict[str, PyTree], list[str]]:
        """Like `trace`, for all outputs, with the `variables` traced. Also gives the paths of the outputs."""
        varies, paths = self.variables(), list[str]()
        closed, given = self.trace(None, lambda x: varies(x) or is_array(x), varies, note_paths=paths)
        return closed, given, paths

    def run(self) -> dict[str, PyTree]:
        """The floating-point outputs, by path. The function gets copies, because it may donate them."""
        copies = [x.copy() if isinstance(x, jax.Array) else x for x in self.leaves]
        return endless.finished(
            lambda: jax.block_until_ready(self.outputs(copies)), lambda: self.trace(None)[0]
        )

    def output_paths(self) -> list[str]:
        """The keys that `run` would return."""
        return list(jax.eval_shape(lambda: self.outputs(self.leaves)))

    def trace(
        self,
        paths: Sequence[str] | None,
        traced: Test = is_array,
        fallback: Test = is_float_jax_array,
        problem: str | None = None,
        note_paths: list[str] | None = None,
    ) -> tuple[ClosedJaxpr, dict[str, PyTree]]:
        """Returns a closed jaxpr that computes the outputs at `paths`, and the leaves that it takes, by path.

        Args:
            paths: Keys of the dictionary that `run` returns, or None for all of them.
            traced: Chooses the leaves to trace. The others are passed as they are.
            fallback: Chooses fewer leaves for a second try, since some may decide a shape or a Python branch.
            problem: The first sentence of the `TypeError` that is raised if both tries fail.
            note_paths: A list to fill with the paths of all outputs.
        """
        try:
            try:
                return self._trace(paths, traced, note_paths), self.select(traced)
            except Exception:
                if self.select(fallback).keys() == self.select(traced).keys():
                    raise
                return self._trace(paths, fallback, note_paths), self.select(fallback)
        except Exception as error:
            problem = problem or f"{tool_name()} cannot trace the function."
            reason = str(error).strip().partition("\n")[0]
            raise TypeError(
                f"{problem} It must work under jax.jit: no Python branching on array values, and no "
                "conversion to NumPy or float. Pass the largest part of it that does. "
                f"Tracing raised {type(error).__name__}: {reason}"
            ) from error

    def _trace(
        self, paths: Sequence[str] | None, is_traced: Test, note_paths: list[str] | None
    ) -> ClosedJaxpr:
        def flat(*traced: jax.Array) -> list[jax.Array]:
            supply = iter(traced)
            outputs = self.outputs([next(supply) if is_traced(leaf) else leaf for leaf in self.leaves])
            if note_paths is not None:
                note_paths[:] = outputs
            return [jnp.asarray(outputs[path]) for path in (outputs if paths is None else paths)]

        def staged(function: Callable[..., list[jax.Array]]) -> Callable[..., ClosedJaxpr]:
            # The barrier makes every output, even a constant one, the result of an operation.
            return jax.make_jaxpr(lambda *xs: [lax.optimization_barrier(y) for y in function(*xs)])

        arguments = list(filter(is_traced, self.leaves))
        closed = staged(flat)(*arguments)
        return closed if jaxprs.holds_only_arrays(closed) else staged(jax.jit(flat))(*arguments)


def named_outputs(
    result: PyTree, inputs: PyTree, given: set[int], test: Test = holds_floats
) -> dict[str, PyTree]:
    """The leaves of a result that pass `test`, by path.

    NNX updates its arguments in place, so a leaf of `inputs` whose id is not in `given` counts too.
    """
    outputs = {
        f"output{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(result)
    }
    outputs |= {path: leaf for path, leaf in _by_path(inputs).items() if id(leaf) not in given}
    return {path: leaf for path, leaf in outputs.items() if test(leaf)}


def _by_path(inputs: PyTree) -> dict[str, PyTree]:
    roots, leaves = ("args", "kwargs", "fn"), jax.tree.leaves_with_path(inputs)
    return {roots[path[0].idx] + jax.tree_util.keystr(path[1:]): leaf for path, leaf in leaves}
