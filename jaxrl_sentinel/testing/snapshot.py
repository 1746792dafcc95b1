"""A pytree as named arrays on the host, and a series of those as a golden file."""

import importlib.metadata
import json
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import is_key, is_numeric

FORMAT_VERSION = 1


class UnreadableError(Exception):
    pass


class Snapshot(NamedTuple):
    leaves: dict[str, np.ndarray]
    structure: str
    """The containers' types, which paths do not show."""

    @classmethod
    def of(cls, tree: PyTree) -> "Snapshot":
        named, structure = jax.tree.flatten_with_path(tree)
        paths = [jax.tree_util.keystr(keys) for keys, _ in named]
        if len(set(paths)) < len(paths):
            raise ValueError("Two leaves of the tree have the same path, so they cannot be told apart.")
        return cls(
            {path: _array(path, x) for path, (_, x) in zip(paths, named, strict=True)},
            _outline(structure, iter(leaf for _, leaf in named)),
        )


def versions() -> str:
    packages = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "numpy"))
    return f"{', '.join(packages)}, Python {platform.python_version()}, on {jax.default_backend()}"


def write(path: Path, series: list[Snapshot]) -> None:
    """Arrays are stored as bytes, because NumPy's own format does not know types such as bfloat16."""
    described = [
        {
            "structure": snapshot.structure,
            "leaves": [[name, _type_name(x), x.shape] for name, x in snapshot.leaves.items()],
        }
        for snapshot in series
    ]
    header = json.dumps({"format_version": FORMAT_VERSION, "versions": versions(), "snapshots": described})
    data = b"".join(x.tobytes() for snapshot in series for x in snapshot.leaves.values())
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.partial")
    with draft.open("wb") as file:
        np.savez_compressed(
            file, header=np.frombuffer(header.encode(), np.uint8), data=np.frombuffer(data, np.uint8)
        )
    draft.replace(path)


def read(path: Path) -> tuple[list[Snapshot], str]:
    """The snapshots, and the versions that wrote them."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            header = json.loads(archive["header"].tobytes())
            version = header["format_version"]
            if version != FORMAT_VERSION:
                raise ValueError(f"it has format_version {version}, and this release reads {FORMAT_VERSION}")
            data, series = archive["data"].tobytes(), []
        start = 0
        for snapshot in header["snapshots"]:
            leaves = {}
            for name, dtype, shape in snapshot["leaves"]:
                leaves[name] = np.frombuffer(data, dtype, int(np.prod(shape)), start).reshape(shape)
                start += leaves[name].nbytes
            series.append(Snapshot(leaves, snapshot["structure"]))
        return series, header["versions"]
    except Exception as error:  # zipfile, zlib, NumPy and json each have their own
        raise UnreadableError(f"Cannot read the golden file {path}: {error}.") from error


def _array(path: str, leaf: ArrayLike) -> np.ndarray:
    # A copy, since the next step may be given this buffer to overwrite.
    values = np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf)
    if not (is_numeric(values) or values.dtype.kind == "U"):
        raise TypeError(
            f"{path or 'The tree'} is a {type(leaf).__name__} that no array of numbers or text holds."
        )
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))


def _type_name(values: np.ndarray) -> str:
    return values.dtype.str if values.dtype.kind == "U" else values.dtype.name


def _outline(structure: jax.tree_util.PyTreeDef, leaves: Iterator[jax.Array]) -> str:
    node = structure.node_data()
    if node is None:
        leaf = next(leaves)
        return str(leaf.dtype) if is_key(leaf) else "*"
    children = [_outline(child, leaves) for child in structure.children()]
    if node[0] is dict:
        children = [f"{key}: {child}" for key, child in zip(node[1], children, strict=True)]
    return f"{node[0].__name__}({', '.join(children)})"
