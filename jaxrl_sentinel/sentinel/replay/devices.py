"""Replays a program for many devices on a single one. The devices become leading axes of every value."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.jaxprs import Params
from jaxrl_sentinel.sentinel.replay.arrays import Array, ArrayFunction, SameArray, align
from jaxrl_sentinel.sentinel.replay.context import tool_name
from jaxrl_sentinel.sentinel.replay.program import Axes

# The copies of a replicated array can differ. A `Prefer` takes one copy, as a NumPy or JAX array, and marks
# the elements that should survive when the copies are merged. Elsewhere, the first device's copy is used.
Prefer = ArrayFunction


_Label = str | int  # a mesh axis by its name, or a dimension of an array by its number


def array_module(x: Array) -> ModuleType:
    return jnp if isinstance(x, jax.Array) else np


def broadcast_trailing(x: SameArray, shape: tuple[int, ...]) -> SameArray:
    """Broadcasts `x`, whose axes are the leading ones of `shape`."""
    return array_module(x).broadcast_to(align(x, len(shape)), shape)


def to_host(x: ArrayLike, prefer: Prefer | None = None) -> np.ndarray:
    """`x` as a NumPy array. PRNG keys become their raw data."""
    if not isinstance(x, jax.Array):
        return np.asarray(x)
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    if not (x.is_fully_addressable or x.is_fully_replicated):
        raise ValueError(
            f"{tool_name()} replays in one process, and an array is spread over several. Gather the "
            "arguments to the host and call it on a function that uses this process's devices only."
        )
    whole = np.asarray(x)
    if prefer is not None and len(x.addressable_shards) > 1:
        whole = whole.copy()
        for shard in x.addressable_shards:
            copy = np.asarray(shard.data)
            whole[shard.index] = np.where(prefer(copy), copy, whole[shard.index])
    return whole


def platform_branch(platforms: Sequence[Sequence[str] | None]) -> int:
    """Which branch of a `lax.platform_dependent` runs here."""
    client = jax.devices()[0].client
    here = {client.platform} | {name for name in ("cuda", "rocm") if name in client.platform_version.lower()}
    return next(i for i, names in enumerate(platforms) if names is None or here.intersection(names))


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a `shard_map` divides one array. The first `outer` axes belong to enclosing ones."""

    outer: int
    axes: Axes
    spec: tuple[str | tuple[str, ...] | None, ...]
    prefer: Prefer | None = None

    @property
    def copied(self) -> frozenset[str]:
        """The mesh axes along which every device has the same part of the array."""
        return frozenset(dict(self.axes)).difference(*self._sharded_over(len(self.spec)))

    def _sharded_over(self, ndim: int) -> list[list[str]]:
        """For each dimension of the array, the mesh axes that divide it, major first."""
        entries = [entry if isinstance(entry, tuple) else (entry,) for entry in self.spec]
        entries += [()] * (ndim - len(entries))
        return [[name for name in entry if name in dict(self.axes)] for entry in entries]

    def shard(self, x: SameArray) -> SameArray:
        """From the whole array to one shard per device."""
        sizes, outer, whole = dict[_Label, int](self.axes), x.shape[: self.outer], x.shape[self.outer :]
        labels: list[_Label] = []
        for dim, names in enumerate(self._sharded_over(len(whole))):
            sizes[dim] = whole[dim] // math.prod(sizes[name] for name in names)
            labels += [*names, dim]
        copied = [name for name, _ in self.axes if name not in labels]
        x = x.reshape(*outer, *(1 for _ in copied), *(sizes[label] for label in labels))
        order: list[_Label] = [*(name for name, _ in self.axes), *range(len(whole))]
        x = self._reorder(x, copied + labels, order)
        return array_module(x).broadcast_to(x, (*outer, *(sizes[label] for label in order)))

    def unshard(self, x: SameArray) -> SameArray:
        """From one shard per device to the whole array."""
        shard = x.shape[self.outer + len(self.axes) :]
        sharded_over, sizes = self._sharded_over(len(shard)), dict(self.axes)
        order: list[_Label] = []
        for dim, names in enumerate(sharded_over):
            order += [*names, dim]
        copied = [name for name in sizes if name not in order]
        x = self._reorder(x, [*sizes, *range(len(shard))], copied + order)
        for _ in copied:
            x = _merge_copies(x, self.outer, self.prefer)
        whole = [
            n * math.prod(sizes[name] for name in names) for n, names in zip(shard, sharded_over, strict=True)
        ]
        return x.reshape((*x.shape[: self.outer], *whole))

    def _reorder(self, x: SameArray, have: Sequence[_Label], want: Sequence[_Label]) -> SameArray:
        return x.transpose((*range(self.outer), *(self.outer + have.index(label) for label in want)))


def _merge_copies(x: SameArray, axis: int, prefer: Prefer | None) -> SameArray:
    """Removes an axis of copies that ought to be equal."""
    xp = array_module(x)
    merged, *others = xp.moveaxis(x, axis, 0)
    if prefer is not None:
        for copy in others:
            merged = xp.where(prefer(copy) & ~prefer(merged), copy, merged)
    return merged


def on_every_device(function: Callable[..., PyTree], axes: Axes) -> Callable[..., PyTree]:
    for name, size in reversed(axes):
        function = jax.vmap(function, axis_name=name, axis_size=size)
    return function


def bind_collective(primitive: Primitive, x: jax.Array, params: Params) -> jax.Array | list[jax.Array]:
    """Binds a collective under `vmap`, which by itself knows neither groups nor partial permutations."""
    names = params.get("axis_name", params.get("axes"))
    if primitive.name == "psum_invariant":
        return lax.psum(x, names)
    if primitive.name == "all_gather_invariant":
        return lax.all_gather(x, names, axis=params["all_gather_dimension"], tiled=params["tiled"])
    if primitive.name == "ppermute":
        sources = np.full(lax.axis_size(names), -1)
        for source, destination in params["perm"]:
            sources[destination] = source
        mine = jnp.asarray(sources)[lax.axis_index(names)]
        return jnp.where(mine < 0, jnp.zeros_like(x), lax.all_gather(x, names)[mine])
    if params.get("axis_index_groups") is None:
        return primitive.bind(x, **params)
    groups = np.array(params["axis_index_groups"])
    group, place = divmod(jnp.asarray(np.argsort(groups, axis=None))[lax.axis_index(names)], groups.shape[1])
    within = params | {"axis_index_groups": None, "axes" if "axes" in params else "axis_name": ("group",)}
    members = lax.all_gather(x, names)[jnp.asarray(groups)[group]]
    results = jax.vmap(lambda member: primitive.bind(member, **within), axis_name="group")(members)
    return jax.tree.map(lambda result: result[place], results)
