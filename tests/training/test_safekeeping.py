"""A run folder under strain."""

import pickle
import resource
import tarfile
from pathlib import Path

import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.training.faults import incidents
from jaxrl_sentinel.training.storage.run_folder import RunFolder
from tests import user_envs
from tests.runs import TINY, summary
from tests.toys import STEPS

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("room", [100, 4000], ids=["the log", "a checkpoint"])
def test_a_full_disk_is_named_and_keeps_the_earlier_checkpoints(tmp_path, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(steps, _):
        if steps == 2 * STEPS:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    settings = TINY | {"steps": 4 * STEPS, "num_evals": 3, "checkpoint_every": STEPS}
    try:
        with pytest.raises(ValueError, match=r"Cannot write to .*: File too large. Earlier checkpoints"):
            js.train(user_envs.Reach, progress_fn=fill_the_disk, out=tmp_path, **settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [str(STEPS)]
    assert js.resume(tmp_path, env=user_envs.Reach).metrics["env_steps"] == 4 * STEPS


def test_a_folder_that_cannot_be_made_is_named(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["train", "brax", "fast", f"--out={tmp_path}/file/run"]) == 2
    assert f"Cannot write to {tmp_path}/file/run: Not a directory" in capsys.readouterr().err


def test_the_first_and_the_newest_incidents_are_kept(tmp_path):
    for update in range(1, 14):
        incidents.Incident.record(RunFolder(tmp_path), {"update": update}, {})
    assert sorted(int(path.name) for path in (tmp_path / "incidents").iterdir()) == [1, *range(5, 14)]


def test_opening_a_run_folder_unpickles_nothing(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "run-format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, lambda *_, **__: pytest.fail("unpickled"))
    js.load_policy(tmp_path / "format-1")
    assert (
        js.resume(tmp_path / "format-1").metrics["env_steps"] == summary(tmp_path / "format-1")["env_steps"]
    )
