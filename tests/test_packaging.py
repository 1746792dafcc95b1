"""The package works outside its checkout, installed from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import strict

PROJECT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files_of(root):
    found = (path for path in root.glob("jaxrl_sentinel/**/*") if path.suffix in (".py", ".jinja"))
    return {path.relative_to(root) for path in found}


def as_wheel(source):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=source)
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run("git", *identity, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("publish", [as_wheel, as_git_url])
def test_the_installed_command_runs(publish, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(PROJECT / "jaxrl_sentinel", source / "jaxrl_sentinel")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(PROJECT / name, source)
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, publish(source))
    shutil.rmtree(source)

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(
        sys.executable, "-c", "import jaxrl_sentinel as js; print(js.__file__)", **outside
    )
    listed = strict(run(site / "bin" / "jaxrl-sentinel", "list", "--json", **outside))
    assert "humanoidstandup" in [row["env"] for row in listed]
    assert files_of(site) == files_of(PROJECT)

    # The plugin, in a project of its own.
    def pytest_with(weight, *flags):
        test = f"def test_weights(numerics):\n    numerics.check({{'bias': 1.0, 'weight': {weight}}})"
        (tmp_path / "test_theirs.py").write_text(test)
        command = [sys.executable, "-B", "-m", "pytest", "test_theirs.py", *flags]
        return subprocess.run(command, capture_output=True, text=True, **outside)

    if publish is as_wheel:
        assert pytest_with(2.0, "--numerics-update").returncode == pytest_with(2.0).returncode == 0
        changed = pytest_with(2.02)
        assert changed.returncode == 1 and "['weight']: moved by up to 0.02 (1% of" in changed.stdout
