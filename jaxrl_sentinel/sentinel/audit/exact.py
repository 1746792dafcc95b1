"""The exact comparison of a pytree's replicas."""

import warnings

import jax
import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import is_numeric
from jaxrl_sentinel.sentinel.audit import comparing, copies
from jaxrl_sentinel.sentinel.audit.comparing import examine
from jaxrl_sentinel.sentinel.audit.report import AuditReport
from jaxrl_sentinel.sentinel.processes import spans_processes


class ReplicationError(AssertionError):
    """An audit failed. `report` holds the details."""

    report: AuditReport


class DivergedError(ReplicationError):
    """Raised by `assert_is_replicated` when replicas differ. It is an `AssertionError`.

    Args:
        *args: The message, which is the text of the audit's report.

    Attributes:
        report: The audit's report, as `audit` returns it.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> weights = jax.pmap(lambda x: x)(jnp.array([1.0, 1.0, 2.0, 1.0]))
        >>> try:
        ...     js.assert_is_replicated(weights)
        ... except js.DivergedError as error:
        ...     print(error.report.leaves[0].replicas)
        (2,)
    """


class NonFiniteError(ReplicationError):
    """Raised by `assert_is_replicated` when replicas agree but are not finite. It is an `AssertionError`.

    Args:
        *args: The message, which is the text of the audit's report.

    Attributes:
        report: The audit's report, as `audit` returns it.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> weights = jax.pmap(jnp.log)(jnp.zeros(4))
        >>> try:
        ...     js.assert_is_replicated(weights)
        ... except js.NonFiniteError as error:
        ...     print(error.report.leaves[0].first_values)
        ('-inf',)
    """


def audit(tree: PyTree, stacked: bool | None = None) -> AuditReport:
    """Checks that every device's copy of every leaf is finite, and that all copies have the same bits.

    Any NaN counts as equal to any other. If a leaf spans several processes, each of them must make this call,
    and each gets the whole report.

    Args:
        tree: Any pytree. Leaves that are not numbers are skipped.
        stacked: Whether the leading axis of each leaf indexes replicas. By default, it does for the outputs
            of `jax.pmap`. Other arrays are compared wherever their sharding repeats a block.

    Returns:
        A report to print, or to read with `to_dict()`. Its `verdict` is `"healthy"`, `"nonfinite"` or
        `"diverged"`, and `leaves` describes each unhealthy leaf.

    Raises:
        TypeError: A leaf is a tracer. Inside `pmap` or `shard_map`, use `check`.
        ValueError: A leaf has been deleted or donated.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> params = jax.pmap(lambda x: x)({"w": jnp.ones((4, 3)).at[2, 1].set(1.5)})
        >>> print(js.audit(params))
        Diverged: replicas differ in 1 of 1 leaves. Compared 4 copies of 1 of 1 leaves.
          ['w']: differs on replica 2 (...); 1 element, first at [1]: 1.5 against 1.0; largest difference 0.5
    """
    findings, counts = [], []
    leaves = [(jax.tree_util.keystr(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(tree)]
    for path, leaf in leaves:
        _require_readable(path, leaf)
    remote_counts = iter(
        copies.sound_in_all_processes([leaf for _, leaf in leaves if spans_processes(leaf)], stacked)
    )
    for path, leaf in leaves:
        count = next(remote_counts) if spans_processes(leaf) else comparing.sound_copies(leaf, stacked)
        if count is not None:
            counts.append(count)
        elif is_numeric(leaf):
            groups = copies.groups(leaf, stacked)
            counts.append(max((len({copy.replica for copy in group}) for group in groups), default=0))
            finding = examine(path, groups)
            if finding:
                findings.append(finding)
    return AuditReport(
        tuple(findings),
        len(counts),
        sum(n > 1 for n in counts),
        max(counts, default=0),
        len(leaves) - len(counts),
    )


def assert_is_replicated(tree: PyTree, debug: object = None) -> None:
    """Replaces `brax.training.pmap.assert_is_replicated`, and names the leaf and the device that are wrong.

    It warns if some leaves could not be compared.

    Args:
        tree: Any pytree. As in Brax, the leading axis is taken for the device axis if every array has one
            that fits.
        debug: Printed at the start of the error's message.

    Returns:
        None, if all replicas are finite and identical.

    Raises:
        DivergedError: The replicas differ.
        NonFiniteError: The replicas agree, but hold a NaN or an infinity.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> replicate = jax.pmap(lambda x: x)
        >>> js.assert_is_replicated({"w": replicate(jnp.ones(4))})
        >>> try:
        ...     js.assert_is_replicated({"w": replicate(jnp.ones(4).at[1].set(0))}, "step 7")
        ... except js.DivergedError as error:
        ...     print(error)
        step 7: Diverged: replicas differ in 1 of 1 leaves. ...
          ['w']: differs on replica 1 ...
    """
    arrays = [leaf for leaf in jax.tree.leaves(tree) if is_numeric(leaf) and np.ndim(leaf)]
    stacked = _has_device_axis(arrays)
    report = audit(tree, stacked=stacked or None)
    if report.verdict != "healthy":
        kind = DivergedError if report.verdict == "diverged" else NonFiniteError
        error = kind(str(report) if debug is None else f"{debug}: {report}")
        error.report = report
        raise error
    unplaced = not stacked and not all(map(copies.is_on_mesh, arrays))
    if unplaced or report.leaves_skipped or (not report.leaves_compared and jax.device_count() > 1):
        warnings.warn(f"assert_is_replicated could not compare everything. {report}", stacklevel=2)


def _has_device_axis(arrays: list[jax.Array | np.ndarray]) -> bool:
    """Brax's convention: every leading axis counts devices, wherever the arrays are."""

    def has_rows(array: jax.Array | np.ndarray) -> bool:
        if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
            return True
        return array.sharding.num_devices == 1 or array.sharding.shard_shape(array.shape)[0] == 1 < len(array)

    sizes = {len(array) for array in arrays}
    return len(sizes) == 1 and sizes.pop() <= jax.device_count() and all(map(has_rows, arrays))


def _require_readable(path: str, leaf: object) -> None:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("audit reads finished arrays. Inside jit, pmap or shard_map, use `check` instead.")
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError(f"{path or 'The array'} was deleted or donated. Audit the step's output instead.")
