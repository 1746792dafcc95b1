"""Stores a pytree with Orbax, and proves on loading that every leaf is what was stored.

Orbax by itself restores flipped bits without complaint, and writes diverged replicas as a mosaic.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import logging as absl_logging

from jaxrl_sentinel import upstream
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.leaves import is_key
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.storage.durable import put_in_place

Leaves = dict[str, np.ndarray]
"""Arrays by their path in the tree."""

_MANIFEST, _ARRAYS = "manifest.json", "arrays"
_ZARR_2 = {"zarr_format": 2, "compressor": {"id": "zstd"}, "order": "C", "fill_value": None, "filters": None}
_FORMERLY = {
    ".obs_nonfinite": ".obs_residue",
    ".counters.left_out['dropped'].low": ".counters.dropped.low",
    ".counters.left_out['dropped'].high": ".counters.dropped.high",
}
"""The leaves that format 1 may hold under another path."""
_METRIC_SUMS = ".local.episodes.metric_sums."
_ADDED = (_METRIC_SUMS, ".local.episodes.start_key", ".local.episodes.kept_steps.")
"""Format 1 may lack these leaves. As zeros, they say that nothing is known of the episodes under way."""


class DamagedError(Exception):
    """The files do not hold what was written to them."""


def flatten(tree: PyTree) -> Leaves:
    """Every process must call this, if the tree is split over several."""
    paths = [jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(tree)]
    leaves = devices.gathered([jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(tree)])
    return dict(zip(paths, map(np.asarray, leaves), strict=True))


def digest(leaves: Leaves) -> str:
    """SHA-256 over each leaf's path, type, shape and bytes."""
    hasher = hashlib.sha256()
    for path, values in leaves.items():
        hasher.update(f"{path} {values.dtype.name} {list(values.shape)}\n".encode())
        hasher.update(values.tobytes())
    return hasher.hexdigest()


def save(folder: Path, leaves: Leaves) -> None:
    """The folder appears whole or not at all. Audit replicated leaves first: one copy of each is stored."""
    manifest = [
        {"path": path, "dtype": values.dtype.name, "shape": values.shape, "sha256": digest({path: values})}
        for path, values in leaves.items()
    ]
    draft = folder.resolve().with_name(f"{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        # Orbax refuses empty arrays; the manifest says all there is to say about those.
        with checkpointer(saving=True) as orbax:
            orbax.save(draft / _ARRAYS, {str(i): x for i, x in enumerate(leaves.values()) if x.size})
        (draft / _MANIFEST).write_text(json.dumps(manifest, indent=1))
        load(draft)
    except (DamagedError, OSError, ValueError) as error:  # the last is how Orbax reports a full disk
        shutil.rmtree(draft, ignore_errors=True)
        code = re.search(r"OS error (\d+)|os_error_code='(\d+)", str(error))
        number = int(code[1] or code[2]) if code else getattr(error, "errno", None)
        raise OSError(
            number, os.strerror(number) if number else f"it cannot be read back ({error})"
        ) from error
    put_in_place(draft, folder)


def load(folder: Path) -> Leaves:
    leaves = {}
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        with checkpointer() as orbax, _with_dot_files(folder.resolve() / _ARRAYS, manifest) as path:
            arrays = orbax.restore(path)
        for i, entry in enumerate(manifest):
            empty = 0 in entry["shape"]
            values = np.zeros(entry["shape"], entry["dtype"]) if empty else np.asarray(arrays[str(i)])
            if digest({entry["path"]: values}) != entry["sha256"]:
                raise DamagedError(f"{entry['path']} does not match its digest")
            leaves[entry["path"]] = values
    except Exception as error:  # Orbax raises a bare Exception for a truncated file
        raise DamagedError(str(error).partition("\n")[0][:200] or type(error).__name__) from error
    return leaves


def rebuild(template: PyTree, leaves: Leaves) -> PyTree:
    """The stored leaves in the structure of `template`, on the devices that its shardings name."""

    def place(keys: Any, wanted: jax.ShapeDtypeStruct) -> jax.Array:
        path = jax.tree_util.keystr(keys)
        typed_key = jax.dtypes.issubdtype(wanted.dtype, jax.dtypes.prng_key)
        raw = jax.eval_shape(jax.random.key_data, wanted) if typed_key else wanted
        values = leaves.get(path, leaves.get(_FORMERLY.get(path, path)))
        if path.startswith(_METRIC_SUMS) and values is not None and values.shape[1:] != raw.shape[1:]:
            values = None  # the environment has more metrics now, or fewer
        if values is None and path.startswith(_ADDED):
            values = np.zeros(raw.shape, raw.dtype)
        if values is None or (values.shape, values.dtype) != (raw.shape, raw.dtype):
            stored = "nothing" if values is None else f"{values.dtype}{list(values.shape)}"
            raise UsageError(
                f"The stored state does not fit: {path} should be {raw.dtype}{list(raw.shape)}, but {stored} "
                "is stored. Has the environment or config.toml changed since?"
            )
        placed = devices.place(values, wanted.sharding)
        return jax.random.wrap_key_data(placed) if typed_key else placed

    return jax.tree.map_with_path(place, template)


@contextlib.contextmanager
def _with_dot_files(arrays: Path, manifest: list[dict[str, Any]]) -> Iterator[Path]:
    """`arrays`, or a mended copy if it is from an earlier release and has lost its `.zarray` files."""
    folders = {str(i): entry for i, entry in enumerate(manifest) if 0 not in entry["shape"]}
    if any((arrays / name / file).exists() for name in folders for file in ("zarr.json", ".zarray")):
        yield arrays
        return
    with tempfile.TemporaryDirectory() as scratch:
        mended = Path(shutil.copytree(arrays, Path(scratch, _ARRAYS)))
        for name, entry in folders.items():
            dtype = entry["dtype"] if entry["dtype"] == "bfloat16" else np.dtype(entry["dtype"]).str
            layout = {"shape": entry["shape"], "chunks": entry["shape"], "dtype": dtype}
            (mended / name / ".zarray").write_text(json.dumps(_ZARR_2 | layout))
        yield mended


@contextlib.contextmanager
def checkpointer(saving: bool = False) -> Iterator[Any]:
    with _orbax_quiet(), contextlib.ExitStack() as stack:
        import orbax.checkpoint as ocp  # takes seconds, which a usage error should not wait for

        # The arrays are whole and on the host by now, so the other processes need not take part.
        me = jax.process_index()
        if saving and jax.process_count() > 1 and (me != 0 or not jax.distributed.is_initialized()):
            stack.enter_context(upstream.orbax_as_only_process())
            me = 0
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        # The default OCDBT layout silently writes an unreadable checkpoint under a path with brackets in it.
        # Zarr 2 keeps its metadata in dot files, which many ways of copying a folder leave out.
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True, multiprocessing_options=alone)
        yield ocp.Checkpointer(handler, multiprocessing_options=alone)


@contextlib.contextmanager
def _orbax_quiet() -> Iterator[None]:
    """Drops what Orbax logs within the block, since its failures reach us as exceptions."""

    def not_orbax(record: logging.LogRecord) -> bool:
        return "orbax" not in Path(record.pathname).parts

    # While the root logger has no handler, absl gives it one, and a later `logging.basicConfig` does nothing.
    logger, stand_in = absl_logging.get_absl_logger(), logging.NullHandler()
    logger.addFilter(not_orbax)
    logging.root.addHandler(stand_in)
    hook = sys.unraisablehook
    if not isinstance(hook, _WithoutLateErrors):
        sys.unraisablehook = _WithoutLateErrors(hook)
    try:
        yield
        sys.unraisablehook = hook  # after a failure it has to stay, for those that are still under way
    finally:
        logging.root.removeHandler(stand_in)
        logger.removeFilter(not_orbax)


class _WithoutLateErrors:
    """Once one of Orbax's reads or writes has failed, each of the others ends with a traceback of its own."""

    def __init__(self, hook: Any) -> None:
        self._hook = hook

    def __call__(self, report: Any) -> None:
        if (report.exc_type, str(report.exc_value)) != (RuntimeError, "Event loop is closed"):
            self._hook(report)
