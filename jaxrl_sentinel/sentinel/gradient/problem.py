"""A call, traced for checking. Its variable inputs count as one flat vector, and so do its outputs."""

import functools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.gradient import program
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.build import host_inputs
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import report_progress, tool_name
from jaxrl_sentinel.sentinel.replay.dependence import union
from jaxrl_sentinel.sentinel.replay.precision import has_fixed_dtypes, wide_dtype, widen
from jaxrl_sentinel.sentinel.replay.program import Op, Var


class Flat:
    """Lays named arrays end to end as float64 numbers. A complex element takes two."""

    def __init__(self, paths: Sequence[str], variables: Sequence[Var]) -> None:
        self.paths, self._variables = paths, variables
        self._ends = np.cumsum([0, *(math.prod(var.shape) * _width(var) for var in variables)])
        self.size = int(self._ends[-1])

    def leaves(self) -> Iterator[slice]:
        return map(slice, self._ends[:-1], self._ends[1:])

    def pack(self, arrays: Arrays) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(widen(np.ravel(x)).view(np.float64) for x in arrays)])

    def unpack(self, flat: np.ndarray) -> list[np.ndarray]:
        pairs = zip(self.leaves(), self._variables, strict=True)
        return [flat[leaf].view(wide_dtype(var.dtype)).reshape(var.shape) for leaf, var in pairs]

    def typical(self, flat: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """For each element, the root mean square of those in its leaf that count, or 0."""
        sizes = np.zeros(self.size)
        for leaf in self.leaves():
            counted = np.abs(flat[leaf][counts[leaf]])
            largest = counted.max(initial=0)
            if largest > 0:
                sizes[leaf] = largest * np.sqrt(np.square(counted / largest).mean())
        return sizes

    def place(self, positions: np.ndarray) -> tuple[str, tuple[int, ...] | None]:
        """The path of the first of these elements, and its index if it is the only one."""
        number = int(np.searchsorted(self._ends, positions[0], side="right")) - 1
        var = self._variables[number]
        index = np.unravel_index((positions[0] - self._ends[number]) // _width(var), var.shape)
        return self.paths[number], tuple(map(int, index)) if len(positions) == 1 else None


class Problem:
    def __init__(self, call: Call) -> None:
        report_progress("tracing the function")
        self.closed, self.given, paths = call.trace_with_variables()
        self.program = program.GradientBuilder.build(self.closed)
        if not any(math.prod(var.shape) for var in self.program.outs):
            raise TypeError(f"{tool_name()} needs a function that returns floats, and this one returns none.")
        self.ins = host_inputs(self.program, self.given)
        self.outputs = Flat(paths, self.program.outs)

        is_variable = call.variables()
        self.marks = [is_variable(leaf) << i for i, leaf in enumerate(self.given.values())]
        # An input with no slope, such as a flag or a label, is left as it is.
        sloped = union(program.slopes(self.program, self.marks).outs)
        self.varied = [i for i, mark in enumerate(self.marks) if mark & sloped]
        self.varied_marks = [mark & sloped for mark in self.marks]
        names = list(self.given)
        self.inputs = Flat([names[i] for i in self.varied], [self.program.ins[i] for i in self.varied])
        self.point = self.inputs.pack([self.ins[i] for i in self.varied])

    @functools.cached_property
    def unsure_stops(self) -> set[Op]:
        return program.unsure_stops(self.program)

    def with_varied(self, ins: Sequence[jax.Array], varied: Sequence[jax.Array]) -> list[jax.Array]:
        changed = dict(zip(self.varied, varied, strict=True))
        return [changed.get(i, x) for i, x in enumerate(ins)]

    def direction(self, rng: np.random.Generator) -> np.ndarray:
        """A random one, in which each element moves in proportion to its size, and so keeps its sign."""
        finite = np.isfinite(self.point)
        sizes = np.where(self.point == 0, 1, np.abs(self.point))
        return np.where(finite, sizes, 0) * random_factors(rng, self.inputs.size)

    @functools.cached_property
    def epsilon(self) -> float:
        """Of the narrowest float in the program, to which the constants in a derivative rule are rounded."""
        dtypes = {var.dtype for op in program.all_ops(self.program) for var in op.outs}
        return max(float(jnp.finfo(dtype).eps) for dtype in {np.float32, *filter(is_float, dtypes)})

    @functools.cached_property
    def rounds_on_the_way(self) -> bool:
        """Whether a varied value passes through an operation that cannot be run in float64."""
        whole = program.opened(self.program, lambda _: True)
        changes = program.values(whole, self.varied_marks)
        fixed = (op for op in whole.walk() if has_fixed_dtypes(op))
        return any(changes[x] and is_float(x.dtype) and x.dtype.itemsize < 8 for op in fixed for x in op.outs)


def random_factors(rng: np.random.Generator, size: int) -> np.ndarray:
    """Of either sign, and between 0.5 and 1.5 in size, so that no element is left out by chance."""
    factors = rng.uniform(-1, 1, size)
    return factors + np.copysign(0.5, factors)


def _width(var: Var) -> int:
    return 2 if var.dtype.kind == "c" else 1
