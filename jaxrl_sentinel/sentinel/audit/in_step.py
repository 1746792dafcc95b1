"""A cheap audit that runs inside a mapped step.

It rests on two scalars that summarise an array on its device: a hash of its bits, and a sum of its non-finite
values.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import is_key, is_numeric
from jaxrl_sentinel.sentinel.audit.report import AuditReport, LeafFinding, dissenters, majority

_SMALL = 2**16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Check:
    """The result of `check`. Every device holds the same one. It is a pytree, so a step can return it."""

    table: jax.Array
    """`[devices, leaves, 2]`: each leaf's fingerprint, and whether it is non-finite."""
    paths: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    compared: int = dataclasses.field(metadata={"static": True})
    """How many of the leaves have a fingerprint."""

    @property
    def ok(self) -> jax.Array:
        """True if everything is finite and all replicas agree. Every device gets the same answer."""
        fingerprints, nonfinite = self.table[..., 0], self.table[..., 1]
        return ((fingerprints == fingerprints[..., :1, :]) & (nonfinite == 0)).all(axis=(-2, -1))

    def report(self) -> AuditReport:
        """Names the faulty leaves and replicas, on the host. Of stacked checks, the first bad one is used."""
        # Every buffer is read: along mesh axes that were not checked, devices hold different tables.
        buffers = (
            [s.data for s in self.table.addressable_shards]
            if isinstance(self.table, jax.Array)
            else [self.table]
        )
        tables = np.concatenate(
            [np.reshape(x, (math.prod(x.shape[:-3]), *x.shape[-3:])) for x in jax.device_get(buffers)]
        )
        table = tables[np.argmin(dataclasses.replace(self, table=tables).ok)]  # type: ignore[arg-type]
        findings = (_finding(path, *table[:, i].T.tolist()) for i, path in enumerate(self.paths))
        devices = len(table)
        return AuditReport(
            tuple(filter(None, findings)), len(self.paths), self.compared * (devices > 1), devices
        )


def check(replicated: PyTree, axis_name: Hashable, finite: PyTree = None) -> Check:
    """Audits replicas from inside `pmap` or `shard_map`, with one collective and no transfer to the host.

    Replicas are compared by a 32-bit fingerprint of each leaf, so the result names leaves and replicas but
    not elements. For those, call `audit`.

    Args:
        replicated: A pytree that must be finite, and the same on every device.
        axis_name: The mapped axis, or a tuple of mesh axes.
        finite: A pytree that must be finite but may differ between devices, such as local gradients.

    Returns:
        A pytree that the step can return. Its `ok` is a boolean array that is the same on every device. On
        the host, its `report()` gives a report like that of `audit`.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> def step(params, grads):
        ...     return js.check({"params": params}, "i", finite={"grads": grads})
        >>> result = jax.pmap(step, "i")(jnp.ones(4), jnp.ones(4).at[3].set(jnp.nan))
        >>> print(result.ok)
        [False False False False]
        >>> print(result.report().leaves[0])
        ['grads']: not finite on replica 3
    """
    return checks(axis_name, (replicated, finite))[0]


def checks(axis_name: Hashable, *pairs: tuple[PyTree, PyTree]) -> list[Check]:
    """A `check` for each pair of `replicated` and `finite`, with one collective for them all."""
    rows, labels = [], []
    for replicated, finite in pairs:
        same, others = _by_path(replicated), _by_path(finite)
        if same.keys() & others.keys():  # gradients have the structure of their parameters
            others = {f"finite{path}": leaf for path, leaf in others.items()}
        rows += [_summarize(others, compare=False), _summarize(same, compare=True)]
        labels.append(((*others, *same), len(same)))
    # This psum acts as an all_gather, whose result shard_map would not accept as replicated.
    mine = jnp.arange(lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    table = lax.psum(jnp.where(mine[:, None, None], jnp.concatenate(rows), jnp.uint32(0)), axis_name)
    tables = lax.split(table, [len(paths) for paths, _ in labels], axis=1)
    return [Check(table, *label) for table, label in zip(tables, labels, strict=True)]


def _by_path(tree: PyTree) -> dict[str, ArrayLike]:
    return {jax.tree_util.keystr(keys): x for keys, x in jax.tree.leaves_with_path(tree) if is_numeric(x)}


def _summarize(leaves: dict[str, ArrayLike], compare: bool) -> jax.Array:
    """`[leaves, 2]`. Small leaves of one shape and type share their kernels, which saves compile time."""
    arrays = [jnp.asarray(leaf) for leaf in leaves.values()]
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for i, x in enumerate(arrays):
        groups[(x.shape, x.dtype) if x.size <= _SMALL else i].append(i)

    def summary(x: jax.Array) -> jax.Array:
        return jnp.array([fingerprint(x) if compare else 0, nonfinite_sum(x) != 0], jnp.uint32)

    rows = [jax.vmap(summary)(jnp.stack([arrays[i] for i in group])) for group in groups.values()]
    order = np.argsort([i for group in groups.values() for i in group])
    return jnp.concatenate(rows)[order] if rows else jnp.zeros((0, 2), jnp.uint32)


def _finding(path: str, fingerprints: list[int], nonfinite: list[int]) -> LeafFinding | None:
    flagged = tuple(replica for replica, flag in enumerate(nonfinite) if flag)
    minority = dissenters(fingerprints)
    if minority:
        return LeafFinding(path, "diverged", tuple(minority), flagged, majority(fingerprints) is not None)
    return LeafFinding(path, "nonfinite", flagged, flagged) if flagged else None


def fingerprint(tree: PyTree) -> jax.Array:
    """A 32-bit hash that depends on every bit and on its position. All NaNs hash alike.

    Each word goes through a bijection keyed by its position before the words are summed. So a change to
    one word always shows, and any other change is missed about once in 2**32.
    """
    total = jnp.uint32(0)
    for leaf in jax.tree.leaves(tree):
        total = _hash_into(total, jax.random.key_data(leaf) if is_key(leaf) else jnp.asarray(leaf))
    return total


@jax.jit  # so that leaves of one shape are traced once
def _hash_into(total: jax.Array, leaf: jax.Array) -> jax.Array:
    bits = words(leaf).ravel()
    salt = lax.iota(jnp.uint32, bits.size) * jnp.uint32(0x9E3779B9)
    return _mix(total) + _mix(bits + salt).sum(dtype=jnp.uint32)


def nonfinite_sum(tree: PyTree) -> PyTree:
    """One float32 for each leaf: zero if the leaf is finite, else infinity or NaN.

    Unlike a boolean flag, this sum is computed from the faulty values, so `locate` can follow it back.
    """
    return jax.tree.map(_nonfinite_sum, tree)


def _nonfinite_sum(leaf: ArrayLike) -> jax.Array:
    if is_key(leaf) or not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
        return jnp.float32(0)
    if jnp.iscomplexobj(leaf):
        return _nonfinite_sum(jnp.real(leaf)) + _nonfinite_sum(jnp.imag(leaf))
    # Absolute values are summed, so that opposite infinities do not make a new NaN here.
    return jnp.where(jnp.isfinite(leaf), jnp.zeros_like(leaf), jnp.abs(leaf)).astype(jnp.float32).sum()


def words(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return jnp.stack([words(x.real), words(x.imag)])
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{jnp.finfo(x.dtype).bits}"))
        x = jnp.where(jnp.isnan(x), ~jnp.zeros_like(bits), bits)
    return lax.bitcast_convert_type(x, jnp.uint32) if x.dtype.itemsize >= 4 else x.astype(jnp.uint32)


def _mix(x: jax.Array) -> jax.Array:
    """The finaliser of MurmurHash3: a bijection in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
