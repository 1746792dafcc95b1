"""Runs every notebook from top to bottom, at a small size, and its first cell with pip mocked."""

import importlib.metadata
import shlex
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import nbclient
import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from IPython.utils.text import DollarFormatter
from packaging.requirements import Requirement

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
COLAB = ("jax==0.7.2", "jaxlib==0.7.2", "numpy==2.0.2")
WHEEL = "jaxrl_sentinel-0.1.0-py3-none-any.whl"
GIT_URL = "git+https://example.invalid/project.git@main"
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
    "5-a-wrong-gradient-in-mjx": ["spin of 0.00", "<b>wrong", "math.py", "<b>agrees", "spin of 3.00"],
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda p: p.stem)
@pytest.mark.long
def test_a_notebook_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("NOTEBOOK_SMALL", "1")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    monkeypatch.delenv("MPLBACKEND", raising=False)  # which EnvPool sets, if an earlier test has used it
    if "gradient" in path.stem:  # it needs float64, so it must choose the CPU over any other default
        monkeypatch.setenv("JAX_PLATFORMS", "absent")
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert not [part for part in SHOWN[path.stem] if part not in shown]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs a first cell where these packages are installed, and returns what it asked of pip, if anything."""
    monkeypatch.chdir(tmp_path)

    def run(*installed, source="", notebook=NOTEBOOKS[0]):
        pins = (pin.split("==") for pin in installed)
        packages = [SimpleNamespace(name=name, version=version) for name, version in pins]
        cell = first_cell(notebook).replace('SOURCE = ""', f"SOURCE = {source!r}")
        shell, commands = mock.Mock(), []
        names = {"get_ipython": lambda: shell}

        def magic(name, line):
            commands.append([name, *shlex.split(DollarFormatter().vformat(line, [], names))])

        shell.run_line_magic = magic
        with mock.patch("importlib.metadata.distributions", return_value=packages):
            exec(TransformerManager().transform_cell(cell), names)
        assert [command[:2] for command in commands] in ([], [["pip", "install"]])
        return commands[0][2:] if commands else None

    return run


def first_cell(path):
    return next(cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code")


def test_the_first_cells_differ_only_in_their_extra():
    assert len({first_cell(path).replace("envpool", "brax") for path in NOTEBOOKS}) == 1


@pytest.mark.parametrize(
    ("runtime", "build"),
    [
        ([], "cpu"),
        (["jax-cuda12-pjrt==0.7.2", "jax-cuda12-plugin==0.7.2"], "cuda12"),
        (["jax_cuda13_plugin==0.7.2"], "cuda13"),
        (["nvidia-cudnn-cu12==9.10", "cuda-python==12.9"], "cpu"),
        (["libtpu==0.0.21"], "tpu"),
    ],
)
def test_jax_is_upgraded_in_the_runtimes_build_and_numpy_stays(install, runtime, build):
    assert install(*COLAB, *runtime, source=GIT_URL)[1:3] == [f"jax[{build}]==0.10.*", "numpy==2.0.2"]
    assert build in importlib.metadata.metadata("jax").get_all("Provides-Extra")


def test_an_empty_environment_gets_jax_for_the_cpu(install):
    assert install(source=GIT_URL)[1:3] == ["jax[cpu]==0.10.*", "numpy==2.*"]


@pytest.mark.parametrize(
    ("present", "source", "chosen"),
    [
        ([WHEEL], "", WHEEL),
        (["jaxrl-sentinel"], "", "jaxrl-sentinel"),
        ([WHEEL, "jaxrl_sentinel-0.0.9-py3-none-any.whl", "jaxrl-sentinel"], "", WHEEL),
        ([WHEEL, "my clone"], "my clone", "my clone"),
        (["jaxrl-sentinel"], "jaxrl-sentinel", "jaxrl-sentinel"),
        ([], "..", ".."),
    ],
)
def test_a_wheel_or_a_clone_is_installed_by_its_path(install, tmp_path, present, source, chosen):
    for name in present:
        (tmp_path / name).touch() if name.endswith(".whl") else (tmp_path / name).mkdir()
    wanted = Requirement(install(*COLAB, source=source)[0])
    assert (wanted.name, wanted.url) == ("jaxrl-sentinel", (tmp_path / chosen).resolve().as_uri())


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda p: p.stem)
def test_a_git_url_is_installed_with_the_notebooks_extra(install, notebook):
    extra = "envpool" if "envpool" in notebook.stem else "brax"
    assert install(*COLAB, source=GIT_URL, notebook=notebook)[0] == f"jaxrl-sentinel[{extra}] @ {GIT_URL}"


@pytest.mark.parametrize("source", ["", "jaxrl-sentinel", "missing.whl"])
def test_with_no_source_the_package_is_not_sought_by_its_name(install, source):
    with pytest.raises(FileNotFoundError, match=source or "jaxrl-sentinel"):
        install(*COLAB, source=source)


def test_pip_runs_only_while_the_package_or_its_extra_is_missing(install):
    installed = ["jax==0.12.1", "jaxrl_sentinel==0.1.0", "brax==0.14.2"]
    assert install(*installed) is None
    assert "[envpool]" in install(*installed, source=GIT_URL, notebook=NOTEBOOKS[3])[0]
