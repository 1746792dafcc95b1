"""Which non-finite elements of an operation's operands are behind which elements of its results.

The search marks elements with tags: positive integers, with 0 for no tag. A `Flow` carries them from results
to operands, keeping the largest where several meet.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxrl_sentinel.sentinel.locate import devices
from jaxrl_sentinel.sentinel.locate.arrays import Arrays, align, any_bad, bad, is_float, nans
from jaxrl_sentinel.sentinel.locate.kernels import ELEMENTWISE, Kernel, kernel
from jaxrl_sentinel.sentinel.locate.moves import host_move
from jaxrl_sentinel.sentinel.locate.program import Op

Test = Callable[[np.ndarray], np.ndarray]


class Flow(abc.ABC):
    def __init__(self, op: Op, ins: Arrays, outs: Arrays) -> None:
        self.op, self.ins, self.outs, self.lead = op, ins, outs, len(op.axes)

    @abc.abstractmethod
    def fed(self, test: Test) -> Arrays:
        """For each result, where it takes in an operand element that passes `test`."""

    @abc.abstractmethod
    def pull(self, tags: Arrays) -> Sequence[np.ndarray | None]:
        """For each operand, the tags of the results that its elements feed, finite or not."""

    def may_absorb(self, operand: int) -> bool:
        """Whether an infinity in this operand could give a finite result."""
        return False


class Move(Flow):
    """Every result element is a copy of one operand element."""

    def fed(self, test: Test) -> Arrays:
        return [test(out) for out in self.outs]

    def pull(self, tags: Arrays) -> Arrays:
        if self.op.spread is not None:
            return [self.op.spread(tags[0])]
        move = host_move(self.op)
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
        self.counts = [self._counts(i, x) if any_bad(x) else None for i, x in enumerate(self.operands)]

    def _counts(self, i: int, x: np.ndarray) -> Any:
        """Where a non-finite value of operand `i` has a say in the result."""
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

    def fed(self, test: Test) -> Arrays:
        fed = np.zeros(self.outs[0].shape, bool)
        for x, counts in zip(self.operands, self.counts, strict=True):
            if counts is not None:
                fed |= test(x) & counts
        return [fed]

    def pull(self, tags: Arrays) -> list[np.ndarray | None]:
        def onto(x: np.ndarray, tag: np.ndarray) -> np.ndarray:
            stretched = tuple(
                dim for dim, size in enumerate(align(x, tag.ndim).shape) if size != tag.shape[dim]
            )
            return np.asarray(tag.max(stretched)).reshape(x.shape) if stretched else tag.reshape(x.shape)

        pairs = zip(self.ins, self.counts, strict=True)
        return [None if counts is None else onto(x, np.asarray(tags[0] * counts)) for x, counts in pairs]


class Reduction(Flow):
    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(self.lead + axis for axis in self.op.params["axes"])

    def fed(self, test: Test) -> Arrays:
        return [np.asarray(test(self.ins[0]).any(self.axes))]

    def pull(self, tags: Arrays) -> Arrays:
        return [np.broadcast_to(np.expand_dims(tags[0], self.axes), self.ins[0].shape)]


class Contraction(Flow):
    """`dot_general`. Seen as (batch, left, right), a result takes in a row of each operand."""

    def _rows(self, side: int) -> tuple[list[int], tuple[int, int, int]]:
        """The order and shape that show an operand as (batch, free, contracted)."""
        contracted, batch = (
            [self.lead + d for d in dims[side]] for dims in self.op.params["dimension_numbers"]
        )
        batch, shape = [*range(self.lead), *batch], self.ins[side].shape
        free = [dim for dim in range(len(shape)) if dim not in batch + contracted]
        b, f, c = (math.prod(shape[dim] for dim in dims) for dims in (batch, free, contracted))
        return batch + free + contracted, (b, f, c)

    def fed(self, test: Test) -> Arrays:
        views = [self._rows(0), self._rows(1)]
        left, right = (
            np.asarray(test(x).transpose(o).reshape(s).any(2))
            for x, (o, s) in zip(self.ins, views, strict=True)
        )
        return [(left[:, :, None] | right[:, None, :]).reshape(self.outs[0].shape)]

    def pull(self, tags: Arrays) -> Arrays:
        views = [self._rows(0), self._rows(1)]
        grid, pulled = tags[0].reshape(*views[0][1][:2], views[1][1][1]), []
        for x, (order, shape), other in zip(self.ins, views, (2, 1), strict=True):
            rows = np.broadcast_to(grid.max(other)[:, :, None], shape)
            pulled.append(
                rows.reshape(x.transpose(order).shape).transpose([order.index(d) for d in range(x.ndim)])
            )
        return pulled


class Wiring(Flow):
    """Indexing, convolution, collectives and the like: whatever is wired the same way for all values.

    NaN serves as a dye. Put into otherwise harmless operands, it shows in the results they feed; put into a
    cotangent, it shows in the operands behind it.
    """

    def __init__(self, op: Op, ins: Arrays, outs: Arrays) -> None:
        super().__init__(op, ins, outs)
        if op.name == "gather":
            # What an out-of-range index yields is made here, not fed.
            self.function = kernel(op, fill_value=0)
        else:
            self.function = kernel(op, _SUMS.get(op.name))

    def harmless(self) -> Arrays:
        return [np.ones_like(x) if is_float(x.dtype) else x for x in self.ins]

    def fed(self, test: Test) -> Arrays:
        pairs = zip(self.ins, self.harmless(), strict=True)
        dyed = [_dye(test(x), plain) if is_float(x.dtype) else x for x, plain in pairs]
        return [nans(np.asarray(out)) for out in self.function(*dyed)]

    def pull(self, tags: Arrays) -> list[np.ndarray | None]:
        pulled = {i: np.zeros(x.shape, np.int32) for i, x in enumerate(self.ins) if is_float(x.dtype)}
        floats = [(out, tag) for out, tag in zip(self.outs, tags, strict=True) if is_float(out.dtype)]
        for value in np.unique(np.concatenate([tag[tag > 0] for tag in tags])):
            cotangents = [_dye(tag == value, np.zeros_like(out)) for out, tag in floats]
            for i, dyed in _transposed(self.function)(self.harmless(), cotangents).items():
                pulled[i][nans(np.asarray(dyed))] = value
        return [pulled.get(i) for i in range(len(self.ins))]


class Ranking(Wiring):
    """Sorting and its relatives, which are wired by the values themselves."""

    def harmless(self) -> Arrays:
        return self.ins

    def fed(self, test: Test) -> Arrays:
        return [test(out) for out in self.outs]


class Extremum(Flow):
    """A maximum or minimum. It is wired like a sum, but an infinity that loses has no say."""

    def __init__(self, op: Op, ins: Arrays, outs: Arrays) -> None:
        super().__init__(op, ins, outs)
        self.wiring = (Reduction if op.name in _REDUCTIONS else Wiring)(op, ins, outs)
        self.loser = np.inf if "min" in op.name else -np.inf

    def may_absorb(self, operand: int) -> bool:
        return True

    def fed(self, test: Test) -> Arrays:
        return [test(out) for out in self.outs]

    def pull(self, tags: Arrays) -> list[np.ndarray | None]:
        unopposed = [np.asarray(tag * (out == self.loser)) for tag, out in zip(tags, self.outs, strict=True)]
        both = zip(self.ins, self.wiring.pull(unopposed), self.wiring.pull(tags), strict=True)
        return [None if a is None or b is None else np.where(x == self.loser, a, b) for x, a, b in both]


class Factorisation(Flow):
    """Dense linear algebra. Within one matrix of a batch, everything feeds everything."""

    def _per_matrix(self, arrays: Arrays) -> np.ndarray:
        batch = self.ins[0].ndim - (1 if self.op.name == "tridiagonal_solve" else 2)
        return np.max([x.max(tuple(range(batch, x.ndim)), initial=0) for x in arrays], axis=0)

    def fed(self, test: Test) -> Arrays:
        fed = self._per_matrix([test(x) for x in self.ins])
        return [devices.stretch(np.asarray(fed), out.shape) for out in self.outs]

    def pull(self, tags: Arrays) -> Arrays:
        return [devices.stretch(np.asarray(self._per_matrix(tags)), x.shape) for x in self.ins]


class Opaque(Flow):
    """An operation that cannot be entered. All that can be done is to run it again on finite operands."""

    @functools.cached_property
    def inherited(self) -> Arrays:
        if not any(map(any_bad, self.ins)):
            return [np.zeros(out.shape, bool) for out in self.outs]
        healed = kernel(self.op)(*map(_healed, self.ins))
        return [bad(out) & ~bad(np.asarray(new)) for out, new in zip(self.outs, healed, strict=True)]

    def fed(self, test: Test) -> Arrays:
        return [mask & any(test(x).any() for x in self.ins) for mask in self.inherited]

    def pull(self, tags: Arrays) -> Arrays:
        def behind(x: np.ndarray, tag: np.ndarray, inherited: np.ndarray) -> np.ndarray:
            in_place = x.shape == tag.shape and np.array_equal(bad(x), inherited)
            return tag if in_place else np.full(x.shape, (tag * inherited).max(initial=0))

        results = list(zip(tags, self.inherited, strict=True))
        return [np.max([behind(x, *result) for result in results], axis=0) for x in self.ins]


_ABSORBING = frozenset(
    "atan atan2 clamp erf erfc exp exp2 expm1 logistic max min pow rsqrt sign tanh".split()  # noqa: SIM905
)
_REDUCTIONS = {"reduce_max", "reduce_min", "reduce_prod", "reduce_sum"}

# For primitives whose derivative depends on the values, the sum that is wired the same way.
_SUMS = {
    **dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod"], lax.cumsum_p),
    **dict.fromkeys(["reduce_window_max", "reduce_window_min"], lax.reduce_window_sum_p),
    **dict.fromkeys(["scatter-max", "scatter-min", "scatter-mul"], lax.scatter_add_p),
    **dict.fromkeys(["pmax", "pmin"], lax.psum_p),
}

_KINDS: dict[type[Flow], str] = {
    Elementwise: " ".join(ELEMENTWISE),
    Reduction: "reduce_prod reduce_sum",
    Contraction: "dot_general",
    Wiring: """all_gather all_gather_invariant all_to_all conv_general_dilated cumprod cumsum dynamic_slice
        dynamic_update_slice fft gather ppermute psum psum_invariant reduce_scatter reduce_window_sum scatter
        scatter-add scatter-mul scatter-sub tile triangular_solve""",
    Ranking: "approx_top_k select_and_gather_add select_and_scatter_add sort top_k",
    Extremum: """cumlogsumexp cummax cummin pmax pmin reduce_max reduce_min reduce_window_max
        reduce_window_min scatter-max scatter-min""",
    Factorisation: """cholesky cholesky_update eig eigh geqrf hessenberg householder_product lu qr schur svd
        tridiagonal tridiagonal_solve""",
}
_FLOWS = {name: kind for kind, names in _KINDS.items() for name in names.split()}


def flow_of(op: Op) -> type[Flow]:
    return Move if host_move(op) else _FLOWS.get(op.name, Opaque)


def _dye(where: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.where(where, np.asarray(np.nan, x.dtype), x)


def _healed(x: np.ndarray) -> np.ndarray:
    """`x` with a typical element of its own in place of each non-finite one."""
    if not any_bad(x):
        return x
    finite = x[np.isfinite(x)]
    return np.where(bad(x), finite[finite.size // 2] if finite.size else np.ones((), x.dtype), x)


@functools.lru_cache(maxsize=1024)
def _transposed(function: Kernel) -> Callable[[Arrays, Arrays], dict[int, jax.Array]]:
    def transposed(ins: Any, cotangents: Any) -> dict[int, jax.Array]:
        def on_floats(floats: dict[int, jax.Array]) -> list[jax.Array]:
            return [
                out for out in function(*(floats.get(i, x) for i, x in enumerate(ins))) if is_float(out.dtype)
            ]

        return jax.vjp(on_floats, {i: x for i, x in enumerate(ins) if is_float(x.dtype)})[1](cotangents)[0]

    return jax.jit(transposed)
