"""Runs notebooks, first cell included, in a new environment that starts as Colab's does: with jax 0.7.2.

It stands in for the CPU runtime, and needs a package index. It exits 1 if a notebook fails.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Literal

import tyro

PROJECT = Path(__file__).resolve().parents[1]
Source = Literal["wheel", "clone", "git"]

# What Colab has of our dependencies and of Jupyter, from the list in googlecolab/backend-info.
IMAGE = """absl-py==1.4.0 etils==1.13.0 filelock==3.24.3 flax==0.11.2 fsspec==2025.3.0 gymnasium==1.2.3
    ipykernel==6.17.1 ipython==7.34.0 jax==0.7.2 jaxlib==0.7.2 jinja2==3.1.6 jupyter-client==7.4.9
    matplotlib==3.10.0 matplotlib-inline==0.2.1 ml-dtypes==0.5.4 nbclient==0.10.4 numpy==2.0.2 optax==0.2.7
    orbax-checkpoint==0.11.33 pillow==11.3.0 pip==24.1.2 protobuf==5.29.6 psutil==5.9.5 rich==13.9.4
    scipy==1.16.3 setuptools==75.2.0 tensorboard==2.19.0 tensorstore==0.1.81 tornado==6.5.1 traitlets==5.7.1
    typeguard==4.5.1 typing-extensions==4.15.0"""

# A package that the kernel has imported cannot be replaced without a restart.
BEFORE = """
import importlib.metadata as _metadata, sys as _sys
import matplotlib.pyplot
_loaded = {
    name: _metadata.version(name)
    for module, names in _metadata.packages_distributions().items() if module in _sys.modules
    for name in names if module != "google"
}
_first = _metadata.version("jax")
"""
AFTER = """
import jax
_replaced = [name for name, version in _loaded.items() if _metadata.version(name) != version]
assert jax.__version__.startswith("0.10."), jax.__version__
print(f"jax went from {_first} to {jax.__version__}. Replaced while imported: {_replaced or 'nothing'}.")
assert not {"numpy", "matplotlib", "pillow"} & set(_replaced), _replaced
"""


def run(*command: Any, **options: Any) -> None:
    """Nothing of the caller's Python may reach the new environment."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(list(map(str, command)), check=True, env=env | {"NOTEBOOK_SMALL": "1"}, **options)


def provide(source: Source, python: Path, folder: Path) -> str:
    """Does what a user does before the first cell, and returns what they set `SOURCE` to."""
    if source == "git":
        return f"git+{PROJECT.as_uri()}"
    if source == "clone":
        run("git", "clone", "--quiet", PROJECT, folder / "jaxrl-sentinel")
    else:
        run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, PROJECT)
    return ""


def execute(notebook: Path, source: str, python: Path, folder: Path) -> str:
    """Runs every cell in one kernel, and returns what the checks around them printed."""
    content, copy = json.loads(notebook.read_text()), folder / notebook.name
    setup = content["cells"][1]
    setup["source"] = "".join(setup["source"]).replace('SOURCE = ""', f"SOURCE = {source!r}")
    before, after = (setup | {"id": name, "source": code} for name, code in (("a", BEFORE), ("z", AFTER)))
    copy.write_text(json.dumps(content | {"cells": [before, *content["cells"], after]}))
    run(python.with_name("jupyter-execute"), "--inplace", "--timeout=1200", copy)
    return "".join(json.loads(copy.read_text())["cells"][-1]["outputs"][0]["text"]).strip()


def main(
    notebooks: tuple[int, ...] = (3,),
    source: Source = "wheel",
    python: str = "python3.12",
    keep: Path | None = None,
) -> None:
    """The notebooks share the environment, so only the first starts with the old JAX.

    Args:
        notebooks: their numbers.
        source: where the package comes from. A clone and a git URL hold only what is committed.
        python: a Python 3.12, as Colab has.
        keep: a new folder in which to leave the environment and the notebooks. By default they are deleted.
    """
    if shutil.which(python) is None:
        raise SystemExit(f"There is no {python}. Give the path of a Python 3.12 with --python.")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(keep or scratch).resolve()
        theirs, folder = root / "venv" / "bin" / "python", root / "content"
        folder.mkdir(parents=True)
        run(python, "-m", "venv", theirs.parents[1])
        run(theirs, "-m", "pip", "install", "--quiet", "--no-compile", *IMAGE.split())
        given = provide(source, theirs, folder)
        for number in notebooks:
            (notebook,) = PROJECT.glob(f"notebooks/{number}-*.ipynb")
            print(f"{notebook.name} ran. {execute(notebook, given, theirs, folder)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
