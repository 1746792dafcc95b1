"""Runs every notebook from top to bottom, at a small size."""

from pathlib import Path

import nbclient
import nbformat
import pytest

SHOWN = {
    "1-train-humanoidstandup": ["image/png", "<iframe", "Return"],
    "2-hunt-a-nan": [
        "AssertionError: None",
        "backward pass",
        "jnp.linalg.norm",
        "was not applied",
        "0 dropped",
    ],
    "3-audit-your-own-loop": ["<b>Diverged", "<b>Healthy", "jnp.log", "applied: True"],
    "4-vtrace-on-envpool": ["Bottleneck: ", "image/png"],
}


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb")), ids=lambda p: p.stem
)
def test_a_notebook_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("NOTEBOOK_SMALL", "1")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert not [part for part in SHOWN[path.stem] if part not in shown]
