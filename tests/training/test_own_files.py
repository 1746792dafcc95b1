"""A run and the user's code that it was trained on."""

import shutil
import sys

import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel import user_files
from tests.runs import TINY, summary
from tests.toys import STEPS

pytestmark = pytest.mark.usefixtures("quick_compiles")

ENV = """
from tests.toys import Constant
from prizes import BONUS

class Paid(Constant):
    def __init__(self):
        super().__init__(terminates=True)

    def step(self, state, action):
        state, step = super().step(state, action)
        return state, step._replace(reward=1.0 + BONUS)
"""


@pytest.fixture(autouse=True)
def forgotten_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("prizes", None)


def test_a_copied_project_resumes_on_its_own_edited_file_and_says_so(tmp_path, capsys):
    (project := tmp_path / "project").mkdir()
    (project / "env.py").write_text(ENV)
    (project / "prizes.py").write_text("BONUS = 0")
    settings = TINY | {"steps": STEPS}
    js.train(f"{project}/env.py:Paid", out=project / "runs" / "a", **settings)

    copy = shutil.copytree(project, tmp_path / "copy")
    (copy / "env.py").write_text(ENV.replace("1.0", "5.0"))
    with pytest.warns(UserWarning, match=f"{copy}/env.py has changed") as said:
        assert js.resume(copy / "runs" / "a", steps=2 * STEPS).metrics["eval/episode_reward"] == 5
    assert len(said) == 1 and summary(copy / "runs" / "a")["warnings"][0]["topic"] == "code"

    alone = shutil.move(project / "runs" / "a", tmp_path / "archive")
    (project / "prizes.py").write_text("BONUS = 1")
    with pytest.warns(UserWarning, match=f"{project}/prizes.py has changed"):
        js.resume(alone)
    js.resume(alone)
    assert len(summary(alone)["warnings"]) == 1


def test_the_files_behind_an_object_are_its_own_and_its_bases_but_no_librarys():
    from tests import toys

    class Mine(toys.Point):
        pass

    files = {file.name for file in user_files.behind([Mine(), "ppo", None, js.PPO, pytest.raises])}
    assert files == {"test_own_files.py", "toys.py", "runs.py"}
