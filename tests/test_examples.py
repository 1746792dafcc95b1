"""The programs in `examples/`, shortened."""

import ast
import functools
import runpy
from pathlib import Path

import jax.numpy as jnp
import pytest

import jaxrl_sentinel as js
from tests.user_algorithms import Target

pytestmark = pytest.mark.usefixtures("quick_compiles")

EXAMPLES = Path(__file__).parents[1] / "examples"
BRIEF = {"devices": 2, "num_evals": 1, "checkpoint_every": "1M"}


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.long] if path.stem == "week" else [])
        for path in sorted(EXAMPLES.glob("*.py"))
    ],
)
def test_an_example_runs_on_the_public_interface_alone(path, tmp_path, monkeypatch, capsys):
    imports = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
    assert not [node.module for node in imports if node.module.startswith("jaxrl_sentinel")]

    def briefly(train, env, *arguments, **settings):
        env = "fast" if isinstance(env, str) and "library" not in settings else env
        return train(env, *arguments, **settings | BRIEF | {"steps": 2048})

    monkeypatch.chdir(tmp_path)
    for name in ("train", "train_seeds"):
        monkeypatch.setattr(js, name, functools.partial(briefly, getattr(js, name)), raising=False)
    defined = runpy.run_path(str(path), run_name="__main__")
    assert "return " in capsys.readouterr().out
    if path.stem == "week":
        assert defined["in_onnx"] == pytest.approx(defined["in_jax"], rel=1e-3)


def test_a2c_learns_and_fits_in_80_lines(tmp_path):
    assert len((EXAMPLES / "a2c.py").read_text().splitlines()) < 80
    result = js.train(
        Target(), algo=f"{EXAMPLES}/a2c.py:A2C", out=tmp_path, steps="200k", discounting=0.5, **BRIEF
    )
    assert result.policy(jnp.zeros(1)) == pytest.approx(0.5, abs=0.1)


def test_a_nan_planted_in_an_examples_loss_is_traced_to_its_line(tmp_path):
    sound, planted = "0.5 * advantage**2", "jnp.sqrt(advantage)"
    source = (EXAMPLES / "a2c.py").read_text()
    (tmp_path / "a2c.py").write_text(source.replace(sound, planted))
    line = source[: source.index(sound)].count("\n") + 1
    with pytest.raises(js.TrainingFault, match=rf"sqrt made nan at \S*a2c.py:{line}\b"):
        js.train(Target(), algo=f"{tmp_path}/a2c.py:A2C", out=tmp_path / "run", **BRIEF)
