"""A run folder under strain."""

import os
import pickle
import resource
import shutil
import signal
import tarfile
from pathlib import Path

import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.training import runs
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


def test_a_checkpoint_and_the_summary_reach_the_disk_before_their_names_do(tmp_path, monkeypatch):
    synced, folder = [], RunFolder(tmp_path)
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, target.exists()))
    )
    for target, write in (
        (folder.summary, lambda: folder.update_summary("finished", {})),
        (folder.checkpoints.folder / "1", lambda: folder.checkpoints.save(1, {"x": np.ones(2)})),
    ):
        write()
        before = {(path.stat().st_ino, False) for path in (target, *target.rglob("*"))}
        assert set(synced) == before | {(target.parent.stat().st_ino, True)}
        synced.clear()


def test_a_folder_opens_without_its_dot_files_also_from_format_1(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "run-format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = tmp_path / "format-1"
    for steps in (960, 1920):
        actions = js.load_policy(run)([0.5])
        run = shutil.copytree(run, tmp_path / str(steps), ignore=shutil.ignore_patterns(".*"))
        assert js.load_policy(run)([0.5]) == actions
        js.resume(run, steps=steps)
    assert not list(run.glob("checkpoints/damaged*"))


def test_an_extended_run_gets_the_interval_of_its_new_length_unless_one_was_chosen(tmp_path):
    def interval(**settings):
        return runs.dry_run("fast", {"config": tmp_path / "config.toml"} | settings, js.Sink())[
            "checkpoint_every"
        ]

    js.train("fast", out=tmp_path, **TINY | {"steps": STEPS, "checkpoint_every": None})
    assert (interval(), interval(steps="1M")) == (10, 100_000)
    js.resume(tmp_path, steps=2 * STEPS)
    assert interval() == 20
    js.resume(tmp_path, checkpoint_every=500)
    js.resume(tmp_path, steps=3 * STEPS)
    assert interval() == interval(steps="1M") == 500


def test_a_progress_fn_that_fails_after_ctrl_c_does_not_cost_the_checkpoint(tmp_path):
    def print_into_a_closed_pipe(steps, _):
        if steps:
            signal.raise_signal(signal.SIGINT)
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        js.train(user_envs.Reach, None, print_into_a_closed_pipe, out=tmp_path, **TINY | {"num_evals": 3})
    assert summary(tmp_path)["env_steps"] == 4 * STEPS


def test_the_memory_estimate_respects_ulimit_v(tmp_path, monkeypatch):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = {resource.RLIMIT_AS: (mapped + 2 * 10**9,) * 2}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind, (resource.RLIM_INFINITY,) * 2))
    with pytest.raises(ValueError, match="GB within the ulimit"):
        js.train(user_envs.Reach, out=tmp_path, **TINY | {"value_hidden_sizes": (8000, 8000)})


def test_a_folder_that_cannot_be_made_is_named(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["train", "brax", "fast", f"--out={tmp_path}/file/run"]) == 2
    assert f"Cannot write to {tmp_path}/file/run: Not a directory" in capsys.readouterr().err


def test_the_first_and_the_newest_incidents_are_kept(tmp_path):
    facts = {"kind": "nonfinite", "halted": False, "devices": (), "headline": "", "details": ""}
    for update in range(1, 14):
        incident = incidents.Incident(
            **facts, update=update, audit=js.audit({}), replica_digests={}, recorded=None
        )
        incident.record(RunFolder(tmp_path), {})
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
