"""Compares the copies of one leaf.

A large leaf is compared on its devices first, so that a healthy one is never sent to the host. Any other is
compared with NumPy, a piece at a time, so that it needs little memory.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.audit import copies
from jaxrl_sentinel.sentinel.audit.copies import Copy, finite
from jaxrl_sentinel.sentinel.audit.in_step import words
from jaxrl_sentinel.sentinel.audit.report import LeafFinding, dissenters, majority

_LARGE = 2**23
"""A smaller leaf is quicker to read than to compile a comparison for, which each new shape needs."""
_READ_IN_PLACE = {"cpu"}
"""NumPy reads these platforms' buffers without a copy, and compares them faster."""
_DEVICE_PIECE, _HOST_PIECE = 2**20, 2**14
_TYPES = ("bool", "int", "uint", "float16", "bfloat16", "float32", "float64", "complex")


def sound_copies(leaf: object, stacked: bool | None) -> int | None:
    """The leaf's number of copies if all are finite and identical. None means that the host must check."""
    if not _is_suitable(leaf):
        return None
    stacked = copies.is_stacked(leaf, stacked)
    blocks: dict[Hashable, list[jax.Shard]] = {}
    for shard in leaf.addressable_shards:
        blocks.setdefault(tuple(part.start for part in shard.index[stacked:]), []).append(shard)
    try:
        no_mesh = jax.set_mesh(None)
    except ValueError:  # the caller is being traced, so the comparison would only be staged
        return None
    with (
        no_mesh,
        jax.enable_x64(True),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        if not all(_agree(block, stacked) for block in blocks.values()):
            return None
    return len(leaf) if stacked else max(map(len, blocks.values()))


def _is_suitable(leaf: object) -> TypeGuard[jax.Array]:
    return (
        isinstance(leaf, jax.Array)
        and leaf.size >= _LARGE
        and leaf.dtype.name.startswith(_TYPES)
        and leaf.dtype.name not in ("int2", "int4", "uint2", "uint4")
        and next(iter(leaf.devices())).platform not in _READ_IN_PLACE
        and leaf.sharding.memory_kind == "device"
    )


def _agree(shards: list[jax.Shard], stacked: bool) -> bool:
    """Whether the shards are finite and identical. They are compared in pieces, to limit memory."""
    block = [jax.device_put(shard.data, shard.device) for shard in shards]  # off any mesh, without a copy
    rows = len(block[0]) if stacked else 1
    for start in range(0, block[0].size // rows, _DEVICE_PIECE):
        reference, *others = (_piece(copy, start, rows) for copy in block)
        pieces = (jax.device_put(other, reference.sharding) for other in others)
        if not all(_is_finite_and_equal(reference, piece) for piece in itertools.chain([reference], pieces)):
            return False
    return True


@functools.partial(jax.jit, static_argnums=2)
def _piece(copy: jax.Array, start: int, rows: int) -> jax.Array:
    """`[rows, columns]`. The last piece overlaps the one before, so that all have the same shape."""
    table = copy.reshape(rows, -1)
    return jax.lax.dynamic_slice_in_dim(table, start, min(_DEVICE_PIECE, table.shape[1]), axis=1)


@jax.jit
def _is_finite_and_equal(reference: jax.Array, piece: jax.Array) -> jax.Array:
    return (words(piece) == words(reference[:1])).all() & jnp.isfinite(piece).all()


class _Evidence:
    """The wrong elements. One counts once, however many replicas have it wrong."""

    def __init__(self) -> None:
        self.count, self.gaps = 0, list[float]()
        self.first: tuple[tuple[int, ...], tuple[str, ...]] | None = None

    def add(self, suspects: list[Copy], reference: Copy | None) -> None:
        """Of one block: where the suspects differ from the reference, or without one, are not finite."""
        for piece in _pieces(suspects[0]):
            wrong, others = np.False_, [] if reference is None else [reference]
            for copy in suspects:
                own, *theirs = (_read(side, piece) for side in (copy, *others))
                mask = _differs(own, *theirs) if theirs else ~finite(own)
                if mask.any():
                    wrong = wrong | mask
                    self._note_first(piece.start + int(mask.argmax()), [copy, *others])
                    self.gaps += [gap for x in theirs for gap in _largest_gap(own[mask], x[mask])]
            self.count += int(np.count_nonzero(wrong))

    def _note_first(self, position: int, sides: list[Copy]) -> None:
        local = np.unravel_index(position, sides[0].values.shape)
        index = tuple(int(start + i) for start, i in zip(sides[0].offset, local, strict=True))
        if self.first is None or index < self.first[0]:
            self.first = index, tuple(str(side.values[local]) for side in sides)


def examine(path: str, groups: list[list[Copy]]) -> LeafFinding | None:
    """Compares a leaf's copies with the majority, or with the first copy if there is no majority."""
    minority: list[Copy] = []
    nonfinite: list[list[Copy]] = []
    evidence, has_majority = _Evidence(), True
    for group in groups:
        votes = _votes(group)
        if any(votes):
            winner = majority(votes)
            has_majority &= winner is not None
            minority += [group[i] for i in dissenters(votes)]
            evidence.add(
                [x for x, vote in zip(group, votes, strict=True) if vote != (winner or 0)], group[winner or 0]
            )
        unsound = {vote for vote in set(votes) if not _is_finite(group[vote])}
        nonfinite.append([copy for copy, vote in zip(group, votes, strict=True) if vote in unsound])
    for block in filter(None, [] if minority else nonfinite):
        evidence.add(block[:1], None)  # since none differ, one stands for all
    if evidence.first is None:
        return None
    culprits = minority or [copy for block in nonfinite for copy in block]
    return LeafFinding(
        path=path,
        verdict="diverged" if minority else "nonfinite",
        replicas=tuple(sorted({copy.replica for copy in culprits})),
        nonfinite_replicas=tuple(sorted({copy.replica for block in nonfinite for copy in block})),
        majority=has_majority,
        devices=tuple(dict.fromkeys(c.device for c in sorted(culprits, key=lambda c: c.replica) if c.device)),
        processes=tuple(sorted({copy.process for copy in culprits if copy.process is not None})),
        count=evidence.count,
        first_index=evidence.first[0],
        first_values=evidence.first[1],
        max_difference=max(evidence.gaps, default=None),
    )


def _pieces(copy: Copy) -> Iterator[slice]:
    return (slice(start, start + _HOST_PIECE) for start in range(0, copy.values.size, _HOST_PIECE))


def _read(copy: Copy, piece: slice) -> np.ndarray:
    values = copy.values
    return values.reshape(-1)[piece] if values.flags.c_contiguous else values.flat[piece]


def _is_finite(copy: Copy) -> bool:
    return all(finite(_read(copy, piece)).all() for piece in _pieces(copy))


def _votes(group: list[Copy]) -> list[int]:
    """For each copy, the position of the first one that equals it."""

    def are_equal(a: Copy, b: Copy) -> bool:
        return not any(_differs(_read(a, piece), _read(b, piece)).any() for piece in _pieces(a))

    votes: list[int] = []
    for position, copy in enumerate(group):
        votes.append(next((vote for vote in set(votes) if are_equal(copy, group[vote])), position))
    return votes


def _differs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if np.iscomplexobj(a):
        return _differs(a.real, b.real) | _differs(a.imag, b.imag)
    if not is_float(a.dtype):
        return a != b
    mask = a.view(f"u{a.itemsize}") != b.view(f"u{a.itemsize}")
    return mask & ~(np.isnan(a) & np.isnan(b)) if mask.any() else mask


def _largest_gap(a: np.ndarray, b: np.ndarray) -> list[float]:
    """Of |a - b| where both are finite, if they are anywhere, in a type in which integers do not wrap."""
    both = finite(a) & finite(b)
    wide = (
        np.complex128 if np.iscomplexobj(a) else object if a.dtype.kind in "iu" and a.itemsize == 8 else float
    )
    with np.errstate(over="ignore"):
        return [float(np.abs(a[both].astype(wide) - b[both].astype(wide)).max())] if both.any() else []
