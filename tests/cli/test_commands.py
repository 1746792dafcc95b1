"""The command line, called in this process."""

import pytest

from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.cli.progress import Display
from jaxrl_sentinel.training.sinks.base import RunInfo
from tests.runs import USER_ENVS, flags, incident, strict, summary

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train brax humanoidstandp", "Did you mean 'humanoidstandup'"),
        ("train brux ant", "Did you mean 'brax'"),
        ("train brax ant --steps lots", "steps must be a number"),
        ("train brax ant --steps -5", "steps must be above 0"),
        ("train brax ant --num-envs 7 --devices 2", "divisible by the 2 devices"),
        ("train brax ant --config absent.toml", "Cannot read absent.toml"),
        ("train brax ant --coordinator 127.0.0.1:1", "Give num_processes and process_id too"),
        ("train brax ant --coordinator nowhere --num-processes 2 --process-id 0", "HOST:PORT"),
        ("train brax ant --coordinator 127.0.0.1:1 --num-processes 2 --process-id 2", "below num_processes"),
        ("train brax fast --policy-hidden-sizes 1M,1M", "Most of it is for the networks"),
        ("train brax fast --num-eval-envs 2B --unroll-length 10M", "GB of memory"),
        (
            "train brax fast --algo apg --num-envs 1M --horizon-length 2000 --policy-hidden-sizes 999",
            "stored states",
        ),
        ("train envpool Pong-v5 --num-envs 10M", "Most of it is for the environments"),
        ("resume .", "not a run folder"),
        ("eval absent", "not a run folder"),
        ("explain absent", "not a run folder"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_unknown_flag_suggests_the_nearest(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "brax", "ant", "--learning-rat", "1"])
    assert "--learning-rate" in capsys.readouterr().err


def test_list(capsys):
    assert main(["list"]) == 0
    assert any("humanoidstandup" in x and "100,000,000" in x for x in capsys.readouterr().out.splitlines())
    assert main(["list", "--json"]) == 0
    backends = {row["env"]: row["backend"] for row in strict(capsys.readouterr().out)}
    assert (backends["humanoidstandup"], backends["swimmer"]) == ("positional", "generalized")


def test_train_then_eval_from_another_folder(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(USER_ENVS.read_text())
    assert main(["train", "brax", "mine.py:Reach", *flags(), "--json"]) == 0
    trained = strict(capsys.readouterr().out)
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert tmp_path / trained.pop("run_dir") == run_dir and trained == summary(run_dir)
    monkeypatch.chdir(run_dir)
    assert main(["eval", ".", "--json"]) == 0
    assert strict(capsys.readouterr().out)["eval/episode_reward"] == trained["eval/episode_reward"]
    assert main(["eval", ".", "--num-eval-envs", "3"]) == 0
    assert "over 3 episodes" in capsys.readouterr().out
    assert main(["explain", "."]) == 2
    assert "no incident" in capsys.readouterr().err


def test_too_many_quarantines_exit_3_and_name_the_line(tmp_path, capsys):
    assert main(["train", "brax", f"{USER_ENVS}:Broken", *flags(out=tmp_path)]) == 3
    printed = capsys.readouterr().err
    assert "return 0 ± 0 over 4 episodes (100% went non-finite)" in printed
    assert printed.index("max_quarantine_rate") < printed.index("replaying") < printed.index("# the NaN")
    written = summary(tmp_path)
    assert (written["status"], written["quarantined"], written["eval/episode_reward"]) == ("fault", 96, 0)
    found = incident(tmp_path)["locate"]
    assert (found["origin"]["steps"], found["probes"]["after"]["name"]) == ([0], "simulator")


def test_figures_appear_only_once_they_exist(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("jaxrl_sentinel.cli.progress._SECONDS_BETWEEN_LINES", -1)
    with Display() as display:
        display.start(RunInfo("PPO", tmp_path, {}, 0, 1000))
        display.write(0, {"env_steps": 0, "quarantined": 0})
        display.phase("training")
        display.write(500, {"env_steps": 500, "training/sps": 1234.5, "quarantined": 2})
    _, before, _, after = capsys.readouterr().err.splitlines()
    assert before == "0% of 1,000"
    assert after.startswith("50% of 1,000  1,234 steps/s  2 quarantined") and after.endswith(" left")
