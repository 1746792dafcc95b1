"""What the `numerics` fixture gives a test."""

import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_sentinel.sentinel.audit import audit
from jaxrl_sentinel.sentinel.locate import locate
from jaxrl_sentinel.testing import snapshot
from jaxrl_sentinel.testing.compare import Tolerance, differences
from jaxrl_sentinel.testing.snapshot import Snapshot

__tracebackhide__ = True

_UPDATE = "run pytest with --numerics-update"


class Numerics:
    def __init__(self, folder: Path, test: str, update: bool) -> None:
        self._folder, self._test, self._update = folder, test, update
        self._names: list[str | None] = []

    def check(
        self,
        tree: Any,
        name: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        *,
        allow_nan: bool = False,
    ) -> None:
        """Compares a pytree with its golden file. `name` tells several checks in one test apart."""
        self._against_golden([_snapshot(tree)], name, Tolerance(rtol, atol, allow_nan), stepped=False)

    def check_steps(
        self,
        step: Callable[[Any], Any],
        state: Any,
        steps: int,
        name: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        *,
        keep: Callable[[Any], Any] = lambda state: state,
        allow_nan: bool = False,
    ) -> Any:
        """Repeats `state = step(state)`, and compares each `keep(state)`. Returns the last state."""
        if steps < 1:
            raise ValueError(f"steps must be at least 1, not {steps}.")
        series = []
        for number in range(1, steps + 1):
            state = step(state)
            series.append(_snapshot(keep(state), f"After step {number}: "))
        self._against_golden(series, name, Tolerance(rtol, atol, allow_nan), stepped=True)
        return state

    def assert_finite(self, fn: Callable[..., Any], *args: Any, gradient: bool = True) -> None:
        """`fn(*args)` is finite, and so is its gradient by every float array among the arguments."""
        leaves, structure = jax.tree.flatten(args)
        floats = {i: x for i, x in enumerate(leaves) if _is_float_array(x)}

        def output(floats: dict[int, Any]) -> Any:
            given = [floats.get(i, x) for i, x in enumerate(leaves)]
            # Copies, which `fn` may donate.
            return fn(
                *jax.tree.unflatten(structure, [x.copy() if isinstance(x, jax.Array) else x for x in given])
            )

        def total(floats: dict[int, Any]) -> jax.Array:
            outputs = filter(_is_float_array, jax.tree.leaves(output(floats)))
            return sum((jnp.real(x).sum() for x in outputs), jnp.float32(0))

        def slopes(floats: dict[int, Any]) -> Any:
            found = jax.grad(total)(floats)
            return jax.tree.unflatten(structure, [found.get(i) for i in range(len(leaves))])

        _require_finite("The output", lambda: output(floats), lambda: locate(fn, *args))
        if gradient and not floats:
            raise ValueError(
                "No argument is an array of floats to differentiate by. Pass one, or gradient=False."
            )
        if gradient:
            _require_finite("The gradient", lambda: slopes(floats), lambda: locate(slopes, floats))

    def assert_replicated(self, tree: Any, stacked: bool | None = None) -> None:
        """Every array has several copies, as `audit` finds them, and they are finite and identical."""
        if (report := audit(tree, stacked)).verdict != "healthy":
            raise AssertionError(str(report))
        arrays = [(keys, x) for keys, x in jax.tree.leaves_with_path(tree) if getattr(x, "size", 0)]
        single = [
            jax.tree_util.keystr(keys) or "the array" for keys, x in arrays if audit(x, stacked).copies < 2
        ]
        if single or not arrays:
            raise AssertionError(
                f"There is only one copy of {', '.join(single) or 'anything'}, so nothing to compare. "
                "If replicas are stacked in rows, pass stacked=True. For CPU devices, use --numerics-devices."
            )

    def assert_same_on_devices(
        self,
        run: Callable[[Sequence[Any]], Any],
        count: int | None = None,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        """`run(devices)` gives the same pytree on one device and on `count`, which by default is all."""
        devices = jax.local_devices()
        if not 2 <= (count := count or max(len(devices), 2)) <= len(devices):
            raise AssertionError(
                f"Cannot compare one device with {count}, when JAX has {len(devices)}. For more CPU devices, "
                "use --numerics-devices."
            )
        one, many = _snapshot(run(devices[:1])), _snapshot(run(devices[:count]))
        if found := differences(many, one, Tolerance(rtol, atol)):
            raise AssertionError(f"{found}\nThat is on {count} devices, against one.")

    def _against_golden(
        self, series: list[Snapshot], name: str | None, tolerance: Tolerance, stepped: bool
    ) -> None:
        path = self._path(name)
        if self._update:
            if nans := _drift(series, series, tolerance, stepped):
                raise AssertionError(f"{nans}\nTo store a NaN, pass allow_nan=True.")
            if not _holds(path, series):  # so that version control shows only what changed
                snapshot.write(path, series)
            return
        if not path.exists():
            raise AssertionError(f"There is no golden file {path}. To make it, {_UPDATE}.")
        try:
            golden, written_by = snapshot.read(path)
        except snapshot.UnreadableError as error:
            raise AssertionError(f"{error} To write it again, {_UPDATE}.") from None
        if found := _drift(series, golden, tolerance, stepped):
            raise AssertionError(
                f"{found}\nGolden file: {path}\nWritten by:  {written_by}\n"
                f"This run:    {snapshot.versions()}\nIf the change is intended, {_UPDATE}."
            )

    def _path(self, name: str | None) -> Path:
        name = None if name is None else str(name)
        if name is not None and name in self._names:
            raise ValueError(f"This test already has a check named {name!r}.")
        self._names.append(name)
        number = self._names.count(None)
        label = self._test + (f".{name}" if name is not None else f"#{number}" * (number > 1))
        # Names that differ only in case, or in what is replaced here, must not share a file.
        if (safe := re.sub(r"[^a-z0-9_.#\[\]-]", "_", label.lower())[:100]) != label:
            safe += "-" + hashlib.sha256(label.encode()).hexdigest()[:8]
        return self._folder / f"{safe}.npz"


def _snapshot(tree: Any, when: str = "") -> Snapshot:
    """An array that is declared replicated shows only its first copy, so the others are compared first."""
    if (report := audit(tree, stacked=False)).verdict == "diverged":
        raise AssertionError(f"{when}{report}")
    if not (taken := Snapshot.of(tree)).leaves:
        raise ValueError("The tree has no leaves, so there is nothing to check.")
    return taken


def _drift(series: list[Snapshot], golden: list[Snapshot], tolerance: Tolerance, stepped: bool) -> str:
    for number, (actual, expected) in enumerate(zip(series, golden, strict=False), start=1):
        if found := differences(actual, expected, tolerance):
            return f"First at step {number} of {len(series)}: " * stepped + found
    return (
        "" if len(series) == len(golden) else f"There are {len(series)} steps, and there were {len(golden)}."
    )


def _holds(path: Path, series: list[Snapshot]) -> bool:
    try:
        return not _drift(series, snapshot.read(path)[0], Tolerance(0, 0, allow_nan=True), stepped=False)
    except snapshot.UnreadableError:
        return False


def _is_float_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _require_finite(what: str, compute: Callable[[], Any], diagnose: Callable[[], Any]) -> None:
    with jax.debug_nans(False), jax.debug_infs(False):
        report = audit(tree := compute(), stacked=False)
    if report.leaves_skipped or not report.leaves_checked:
        raise TypeError(
            f"{what} must be a pytree of arrays and numbers, and not a {type(tree).__name__} like this."
        )
    if unsound := [leaf for leaf in report.leaves if leaf.nonfinite_replicas]:
        raise AssertionError(f"{what} is not finite. {diagnose()}\n{unsound[0]}")
