"""Works out which non-finite elements of an operation's operands affect which elements of its results.

Each family of primitives has a `Flow`. It carries tags from results to operands, and keeps the largest tag
where several meet.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.locate.nonfinite import any_nonfinite, made_finite, nans, nonfinite
from jaxrl_sentinel.sentinel.replay import devices
from jaxrl_sentinel.sentinel.replay.arrays import Arrays, align
from jaxrl_sentinel.sentinel.replay.kernels import ELEMENTWISE, Kernel, kernel, numpy_move
from jaxrl_sentinel.sentinel.replay.program import Op
from jaxrl_sentinel.upstream import quick_options

Test = Callable[[np.ndarray], np.ndarray]


class Flow(abc.ABC):
    """The dependence of results on operands, in one execution of one operation."""

    def __init__(self, op: Op, ins: Arrays, outs: Arrays) -> None:
        self.op, self.ins, self.outs, self.device_ndim = op, ins, outs, len(op.axes)

    @abc.abstractmethod
    def reached_by(self, test: Test) -> Arrays:
        """For each result, the elements that depend on an operand element which passes `test`."""

    @abc.abstractmethod
    def pull_back(self, tags: Arrays) -> Sequence[np.ndarray | None]:
        """For each operand, the tags of the results that depend on its elements, finite or not."""

    def may_absorb(self, operand: int) -> bool:
        """Whether an infinity in this operand could give a finite result."""
        return False


class Move(Flow):
    """Every result element is a copy of one operand element."""

    def reached_by(self, test: Test) -> Arrays:
        return [test(out) for out in self.outs]

    def pull_back(self, tags: Arrays) -> Arrays:
        if self.op.unmerge is not None:
            return [self.op.unmerge(tags[0])]
        move = numpy_move(self.op)
        assert move is not None
        ends = np.cumsum([x.size for x in self.ins])
        pulled = np.zeros(ends[-1], np.int32)
        for sources, tag in zip(move(*self._parts(np.arange(ends[-1]), ends)), tags, strict=True):
            np.maximum.at(pulled, sources[tag > 0], tag[tag > 0])
        return self._parts(pulled, ends)

    def _parts(self, flat: np.ndarray, ends: np.ndarray) -> Arrays:
        return [flat[end - x.size : end].reshape(x.shape) for x, end in zip(self.ins, ends, strict=True)]


class Elementwise(Flow):
    def __init__(self, op: Op, ins: Arrays, outs: Arrays) -> None:
        super().__init__(op, ins, outs)
        self.operands = [align(x, outs[0].ndim) for x in ins]
        self.matters = [
            self._matters(i, x) if any_nonfinite(x) else None for i, x in enumerate(self.operands)
        ]

    def _matters(self, i: int, x: np.ndarray) -> np.ndarray | np.bool_ | bool:
        """Where a non-finite value of operand `i` affects the result."""
        if self.op.name == "select_n":
            return np.clip(self.operands[0].astype(np.int32), 0, len(self.ins) - 2) == i - 1
        if self.op.name in ("max", "min", "clamp"):
            return nans(x) | (x == self.outs[0])
        if self.op.name == "div" and i == 1:
            return nans(x) | np.isinf(self.operands[0])
        return True

    def may_absorb(self, operand: int) -> bool:
        if self.op.name == "integer_pow":
            return self.op.params["y"] <= 0
        return operand == 1 if self.op.name == "div" else self.op.name in _ABSORBING

    def reached_by(self, test: Test) -> Arrays:
        reached = np.zeros(self.outs[0].shape, bool)
        for x, matters in zip(self.operands, self.matters, strict=True):
            if matters is not None:
                reached |= test(x) & matters
        return [reached]

    def pull_back(self, tags: Arrays) -> list[np.ndarray | None]:
        def onto(x: np.ndarray, tag: np.ndarray) -> np.ndarray:
            stretched = tuple(
                dim for dim, size in enumerate(align(x, tag.ndim).shape) if size != tag.shape[dim]
            )
            return np.asarray(tag.max(stretched)).reshape(x.shape) if stretched else tag.reshape(x.shape)

        pairs = zip(self.ins, self.matters, strict=True)
        return [None if matters is None else onto(x, np.asarray(tags[0] * matters)) for x, matters in pairs]


class Reduction(Flow):
    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(self.device_ndim + axis for axis in self.op.params["axes"])

    def reached_by(self, test: Test) -> Arrays:
        return [np.asarray(test(self.ins[0]).any(self.axes))]

    def pull_back(self, tags: Arrays) -> Arrays:
        return [np.broadcast_to(np.expand_dims(tags[0], self.axes), self.ins[0].shape)]


class Contraction(Flow):
    """`dot_general`. Seen as (batch, left, right), a result depends on one row of each operand."""

    def _rows(self, side: int) -> tuple[list[int], tuple[int, int, int]]:
        """The order and shape that show an operand as (batch, free, contracted)."""
        contracted, batch = (
            [self.device_ndim + d for d in dims[side]] for dims in self.op.params["dimension_numbers"]
        )
        batch, shape = [*range(self.device_ndim), *batch], self.ins[side].shape
        free = [dim for dim in range(len(shape)) if dim not in batch + contracted]
        b, f, c = (math.prod(shape[dim] for dim in dims) for dims in (batch, free, contracted))
        return batch + free + contracted, (b, f, c)

    def reached_by(self, test: Test) -> Arrays:
        views = [self._rows(0), self._rows(1)]
        left, right = (
            np.asarray(test(x).transpose(o).reshape(s).any(2))
            for x, (o, s) in zip(self.ins, views, strict=True)
        )
        return [(left[:, :, None] | right[:, None, :]).reshape(self.outs[0].shape)]

    def pull_back(self, tags: Arrays) -> Arrays:
        views = [self._rows(0), self._rows(1)]
        grid, pulled = tags[0].reshape(*views[0][1][:2], views[1][1][1]), []
        for x, (order, shape), other in zip(self.ins, views, (2, 1), strict=True):
            rows = np.broadcast_to(grid.max(other)[:, :, None], shape)
            pulled.append(
                rows.reshape(x.transpose(order).shape).transpose([order.index(d) for d in range(x.ndim)])
            )
        return pulled


class FixedPattern(Flow):
    """Indexing, convolution, collectives and others whose dependence pattern is the same for all values.

    The pattern is found by experiment. A NaN among operands of ones shows which results depend on it, and a
    NaN in a cotangent shows which operands a result depends on.
    """

    def __init__(self, op: Op, ins: Arrays, outs: Arrays) -> None:
        super().__init__(op, ins, outs)
        if op.name == "gather":
            # The fill value for an out-of-range index is made here, and comes from no operand.
            self.function = kernel(op, fill_value=0)
        else:
            self.function = kernel(op, _SUMS.get(op.name))

    def neutral_operands(self) -> Arrays:
        return [np.ones_like(x) if is_float(x.dtype) else x for x in self.ins]

    def reached_by(self, test: Test) -> Arrays:
        pairs = zip(self.ins, self.neutral_operands(), strict=True)
        marked = [_set_nan(test(x), plain) if is_float(x.dtype) else x for x, plain in pairs]
        return [nans(np.asarray(out)) for out in self.function(*marked)]

    def pull_back(self, tags: Arrays) -> list[np.ndarray | None]:
        pulled = {i: np.zeros(x.shape, np.int32) for i, x in enumerate(self.ins) if is_float(x.dtype)}
        floats = [(out, tag) for out, tag in zip(self.outs, tags, strict=True) if is_float(out.dtype)]
        for value in np.unique(np.concatenate([tag[tag > 0] for tag in tags])):
            cotangents = [_set_nan(tag == value, np.zeros_like(out)) for out, tag in floats]
            for i, marked in _transposed(self.function)(self.neutral_operands(), cotangents).items():
                pulled[i][nans(np.asarray(marked))] = value
        return [pulled.get(i) for i in range(len(self.ins))]


class Sorting(FixedPattern):
    """Sorting and its relatives, whose dependence pattern is decided by the values."""

    def neutral_operands(self) -> Arrays:
        return self.ins

    def reached_by(self, test: Test) -> Arrays:
        return [test(out) for out in self.outs]


class Extremum(Flow):
    """A maximum or minimum. Its pattern is that of a sum, except that a losing infinity affects nothing."""

    def __init__(self, op: Op, ins: Arrays, outs: Arrays) -> None:
        super().__init__(op, ins, outs)
        self.pattern = (Reduction if op.name in _REDUCTIONS else FixedPattern)(op, ins, outs)
        self.losing_inf = np.inf if "min" in op.name else -np.inf

    def may_absorb(self, operand: int) -> bool:
        return True

    def reached_by(self, test: Test) -> Arrays:
        return [test(out) for out in self.outs]

    def pull_back(self, tags: Arrays) -> list[np.ndarray | None]:
        unopposed = [
            np.asarray(tag * (out == self.losing_inf)) for tag, out in zip(tags, self.outs, strict=True)
        ]
        both = zip(self.ins, self.pattern.pull_back(unopposed), self.pattern.pull_back(tags), strict=True)
        return [None if a is None or b is None else np.where(x == self.losing_inf, a, b) for x, a, b in both]


class Factorisation(Flow):
    """Dense linear algebra. Within one matrix of a batch, every result depends on every operand."""

    def _per_matrix(self, arrays: Arrays) -> np.ndarray:
        batch = self.ins[0].ndim - (1 if self.op.name == "tridiagonal_solve" else 2)
        return np.max([x.max(tuple(range(batch, x.ndim)), initial=0) for x in arrays], axis=0)

    def reached_by(self, test: Test) -> Arrays:
        reached = self._per_matrix([test(x) for x in self.ins])
        return [devices.broadcast_trailing(np.asarray(reached), out.shape) for out in self.outs]

    def pull_back(self, tags: Arrays) -> Arrays:
        return [devices.broadcast_trailing(np.asarray(self._per_matrix(tags)), x.shape) for x in self.ins]


class Opaque(Flow):
    """An operation that cannot be entered. It is run again on finite operands, to see what it inherited."""

    @functools.cached_property
    def inherited(self) -> Arrays:
        if not any(map(any_nonfinite, self.ins)):
            return [np.zeros(out.shape, bool) for out in self.outs]
        rerun = kernel(self.op)(*map(made_finite, self.ins))
        return [
            nonfinite(out) & ~nonfinite(np.asarray(new)) for out, new in zip(self.outs, rerun, strict=True)
        ]

    def reached_by(self, test: Test) -> Arrays:
        return [mask & any(test(x).any() for x in self.ins) for mask in self.inherited]

    def pull_back(self, tags: Arrays) -> Arrays:
        def onto(x: np.ndarray, tag: np.ndarray, inherited: np.ndarray) -> np.ndarray:
            in_place = x.shape == tag.shape and np.array_equal(nonfinite(x), inherited)
            return tag if in_place else np.full(x.shape, (tag * inherited).max(initial=0))

        results = list(zip(tags, self.inherited, strict=True))
        return [np.max([onto(x, *result) for result in results], axis=0) for x in self.ins]


_ABSORBING = frozenset(
    "atan atan2 clamp erf erfc exp exp2 expm1 logistic max min pow rsqrt sign tanh".split()  # noqa: SIM905
)
_REDUCTIONS = {"reduce_max", "reduce_min", "reduce_prod", "reduce_sum"}

# For primitives whose derivative depends on the values, the sum with the same dependence pattern.
_SUMS = {
    **dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod"], lax.cumsum_p),
    **dict.fromkeys(["reduce_window_max", "reduce_window_min"], lax.reduce_window_sum_p),
    **dict.fromkeys(["scatter-max", "scatter-min", "scatter-mul"], lax.scatter_add_p),
    **dict.fromkeys(["pmax", "pmin"], lax.psum_p),
}

_KINDS: dict[type[Flow], str] = {
    Elementwise: " ".join([*ELEMENTWISE, "mend"]),
    Reduction: "reduce_prod reduce_sum",
    Contraction: "dot_general",
    FixedPattern: """all_gather all_gather_invariant all_to_all conv_general_dilated cumprod cumsum
        dynamic_slice dynamic_update_slice fft gather ppermute psum psum_invariant reduce_scatter
        reduce_window_sum scatter scatter-add scatter-mul scatter-sub tile triangular_solve""",
    Sorting: "approx_top_k select_and_gather_add select_and_scatter_add sort top_k",
    Extremum: """cumlogsumexp cummax cummin pmax pmin reduce_max reduce_min reduce_window_max
        reduce_window_min scatter-max scatter-min""",
    Factorisation: """cholesky cholesky_update eig eigh geqrf hessenberg householder_product lu qr schur svd
        tridiagonal tridiagonal_solve""",
}
_FLOWS = {name: kind for kind, names in _KINDS.items() for name in names.split()}


def flow_of(op: Op) -> type[Flow]:
    return Move if numpy_move(op) else _FLOWS.get(op.name, Opaque)


def _set_nan(where: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.where(where, np.asarray(np.nan, x.dtype), x)


@functools.lru_cache(maxsize=1024)
def _transposed(function: Kernel) -> Callable[[Arrays, Arrays], dict[int, jax.Array]]:
    def transposed(ins: Arrays, cotangents: Arrays) -> dict[int, jax.Array]:
        def on_floats(floats: dict[int, jax.Array]) -> list[jax.Array]:
            return [
                out for out in function(*(floats.get(i, x) for i, x in enumerate(ins))) if is_float(out.dtype)
            ]

        return jax.vjp(on_floats, {i: x for i, x in enumerate(ins) if is_float(x.dtype)})[1](cotangents)[0]

    return jax.jit(transposed, compiler_options=quick_options())
