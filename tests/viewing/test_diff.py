"""`jaxrl-sentinel diff`, on folders that are written by hand."""

import codecs
import importlib
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from jaxrl_sentinel import user_code, user_files
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.training.storage import setups, sources
from jaxrl_sentinel.training.storage.run_folder import RunFolder
from jaxrl_sentinel.user_files import File
from tests.runs import strict

SOURCE = "# coding: utf-8\nimport math\n\nGAIN = 3  # é\n\ndef push(x):\n    return GAIN * x\n"
EDITED = SOURCE.replace("= 3", "= 4")
EDIT = ["-GAIN = 3  # é", "+GAIN = 4  # é"]


@pytest.fixture
def write(tmp_path):
    def write(name, files=None, final=5.0, updates=8, every=1, bend=99, status="finished", facts=(), **given):
        """The loss is another from update `bend` on. An evaluation comes every four updates."""
        (folder := RunFolder(tmp_path / name)).path.mkdir(parents=True, exist_ok=True)
        folder.begin({"env": "ant", "seed": 0} | given, {"hardware": {"device_kind": "cpu"}} | dict(facts))
        folder.update_summary(status, {})
        files = {"/project/env.py": SOURCE} if files is None else files
        encoded = {Path(path): File(x if isinstance(x, bytes) else x.encode()) for path, x in files.items()}
        sources.record(folder.path, encoded)
        rows = []
        for n in range(0, updates + 1, every):
            row = {"env_steps": 10 * n, "updates": n, "training/loss": n + (n >= bend)}
            row |= {"episode/sum_reward": max(n - (every - 1) / 2, 0)}
            row |= dict.fromkeys(("training/sps", "training/walltime", "time/waiting"), hash(name) % 9973)
            if n % 4 == 0:
                row |= {"eval/episodes": 4, "eval/episode_reward": final if n == 8 else float(n)}
            rows.append(str(row).replace("'", '"'))
        folder.metrics.write_text("\n".join(rows) + '\n{"env_steps": 9')
        return folder.path

    return write


@pytest.fixture
def diff(capsys):
    def diff(a, b, *flags):
        """The JSON, with the text under "text"."""
        capsys.readouterr()
        assert main(["diff", str(a), str(b), "--json", *map(str, flags)]) == 0
        found = strict(capsys.readouterr().out)
        assert main(["diff", str(a), str(b)]) == 0
        return found | {"text": capsys.readouterr().out}

    return diff


def edits(changes):
    return {
        (file["a"], file["b"]): [line for line in file["lines"] if line[0] in "+-"]
        for file in changes["code"]
    }


def test_runs_that_differ_only_in_timing_and_in_where_their_files_lay_are_the_same(write, diff):
    a = write("a", env="/project/env.py:Env")
    found = diff(a, write("b", {"/moved/env.py": SOURCE}, env="/moved/env.py:Env"))
    assert found["text"].startswith("same: ") and found["parting"] is None and found["compared_up_to"] == 8
    assert found["changes"] == {"settings": {}, "versions": {}, "hardware": {}, "code": []}


def test_each_kind_of_change_is_named_and_no_run_is_touched(write, diff, tmp_path):
    a = write("a", learning_rate=0.1, facts={"env_config": {"scales": {"up": 1}}})
    facts = {"hardware": {"device_kind": "H100"}, "env_config": {"scales": {"up": 2}}}
    b = write("b", {"/project/env.py": EDITED}, bend=3, learning_rate=0.2, facts=facts)
    for path, version in ((a, "0.10.0"), (b, "0.12.0")):
        RunFolder(path).add_to_summary({"versions": {"jax": version, "numpy": "2"}})
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    found = diff(a, b)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert found["changes"]["settings"] == {"learning_rate": [0.1, 0.2], "env_config.scales.up": [1, 2]}
    assert edits(found["changes"]) == {("env.py", "env.py"): EDIT}
    assert found["parting"] == {"update": 3, "last_agreed": 2, "values": {"training/loss": [3, 4]}}
    assert all(x in found["text"] for x in ("jax: 0.10.0 -> 0.12.0", "cpu -> H100", "part at update 3"))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.rstrip().encode(),
    ],
    ids=["CRLF", "BOM", "no last newline"],
)
def test_how_a_file_was_saved_is_no_change(write, diff, saved):
    a = write("a", facts={"code_digests": ["a"]})
    b = write("b", {"/project/env.py": saved(SOURCE)}, facts={"code_digests": ["b"]})
    assert diff(a, b)["verdict"] == "same"
    found = diff(a, write("c", {"/project/env.py": saved(EDITED)}))
    assert edits(found["changes"]) == {("env.py", "env.py"): EDIT}


def test_a_files_own_encoding_is_used(write, diff):
    a, b = ({"/env.py": x.replace("utf-8", "latin-1").encode("latin-1")} for x in (SOURCE, EDITED))
    assert edits(diff(write("a", a), write("b", b))["changes"]) == {("env.py", "env.py"): EDIT}


def test_files_are_paired_by_their_paths_and_then_by_their_lines(write, diff):
    old = {"/p/arm/util.py": "a = 1", "/p/leg/util.py": "a = 2", "/p/v1.py": SOURCE, "/p/gone.py": "x"}
    new = {"/q/leg/util.py": "a = 1", "/q/arm/util.py": "a = 1", "/q/v2.py": EDITED, "/q/new.py": "y"}
    assert edits(diff(write("a", old), write("b", new))["changes"]) == {
        ("leg/util.py", "leg/util.py"): ["-a = 2", "+a = 1"],
        ("v1.py", "v2.py"): EDIT,
        ("gone.py", None): ["-x"],
        (None, "new.py"): ["+y"],
    }


def test_a_copy_that_was_tampered_with_is_unknown_and_so_is_code_in_no_file(write, diff):
    a, b = write("a"), write("b", {"/project/env.py": EDITED})
    next((b / sources.COPIES).iterdir()).write_text("GAIN = 5")
    assert "env.py: changed, but its text was not kept" in diff(a, b)["text"]
    found = diff(*(write(name, {}, env="<Env>", facts={"code_digests": [name]}) for name in "cd"))
    assert [x["kind"] for x in found["changes"]["code"]] == ["elsewhere"] and "notebook" in found["text"]


def test_other_intervals_and_lengths_are_compared_where_both_runs_logged(write, diff):
    a = write("a")
    assert diff(a, write("b", every=4))["parting"] is None
    assert "part between updates 5 and 8" in diff(a, write("c", every=4, bend=6))["text"]
    found = diff(a, write("d", updates=6, status="fault"))
    assert found["verdict"] == "differs" and found["parting"] is None and found["compared_up_to"] == 6
    assert found["gap"]["env_steps"] == [40, 40] and "stopped at a fault after 6 updates" in found["text"]
    (killed := write("e")).joinpath("metrics.jsonl").unlink()
    (killed / "summary.json").write_text("{")
    found = diff(a, killed)
    assert [found["compared_up_to"], found["gap"], found["changes"]["versions"]] == [None] * 3


def test_a_resume_between_two_rows_is_no_parting(write, diff):
    a, b = write("a", every=4), write("b", every=4)
    (b / "metrics.jsonl").write_text((a / "metrics.jsonl").read_text().replace("6.5", "7.5"))
    assert diff(a, b)["parting"]["values"] == {"episode/sum_reward": [6.5, 7.5]}
    setups.keep(RunFolder(b), 6)
    assert diff(a, b)["verdict"] == "same"


def test_a_change_to_evaluation_alone_is_told_from_one_to_training(write, diff):
    found = diff(write("a"), write("b", final=5.000001))
    assert found["parting"]["update"] == 8 and found["training_parting"] is None
    assert "5 -> 5.000001" in found["text"] and "rounding" in found["text"]


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ([10, 11, 12], [1, 2, 4], "beyond_seeds"),
        ([10, 11, 12], [1, 2, 20], "within_seeds"),
        ([10, 11, 12, 11, 10], [1], "beyond_seeds"),
        ([0, 9, 0, 9, 0, 9, 0, 9], [9, 9], "within_seeds"),
        ([500, 500, 500], [500, 500, 500], "within_seeds"),
        ([500, 500], [9, 9], "too_few_seeds"),
        ([10], [1], "too_few_seeds"),
    ],
)
@pytest.mark.filterwarnings("ignore:Precision loss")
def test_the_gap_is_judged_only_with_enough_seeds(write, diff, tmp_path, old, new, verdict):
    for name, finals in (("old", old), ("new", new)):
        for seed, final in enumerate(finals):
            write(f"{name}/seed-{seed}", final=final, seed=seed, wandb=name)
    gap = diff(tmp_path / "old", tmp_path / "new" / "seed-0")["gap"]
    assert (gap["verdict"], gap["a"], gap["b"]) == (verdict, old, new)
    if np.ptp(old):
        tests = (stats.ttest_ind(new, old, equal_var=pooled) for pooled in (True, len(new) == 1))
        np.testing.assert_allclose(gap["interval"], min(test.confidence_interval() for test in tests))


def test_only_finished_seeds_of_the_same_experiment_count(write, diff, tmp_path):
    write("a/seed-0", {"/project/env.py": EDITED}, final=99)
    for seed in range(1, 6):
        write(f"a/seed-{seed}", final=seed, seed=seed, status="fault" if seed == 4 else "finished")
    (tmp_path / "a" / "seed-5" / "config.toml").write_text("[")
    found = diff(tmp_path / "a", write("b", seed=2, final=2))
    assert found["a"]["run_dir"].endswith("seed-2") and found["verdict"] == "same"
    assert found["gap"]["a"] == [2, 1, 3] and found["a"]["left_out"] == ["seed-0", "seed-5"]
    assert "no final return: seed-4" in found["text"]
    assert diff(tmp_path / "a/seed-1", tmp_path / "a/seed-2")["gap"]["verdict"] == "same_experiment"


def test_what_an_earlier_release_did_not_record_is_unknown(write, diff, tmp_path):
    for name in ("run-format-1", "runs-of-0dae0ad"):
        with tarfile.open(Path(__file__).parents[1] / "fixtures" / f"{name}.tar.gz") as archive:
            small = [x for x in archive if x.name.endswith((".toml", ".json", ".jsonl"))]
            archive.extractall(tmp_path, small, filter="data")
    found = diff(tmp_path / "format-1", tmp_path / "own")
    assert found["changes"]["versions"]["jaxrl-sentinel"] == ["0.1.0", "0.2.0"]
    assert "hardware   unknown" in found["text"] and "code       unknown" in found["text"]
    code = diff(tmp_path / "own", write("new", {"/elsewhere/user_envs.py": SOURCE}))["changes"]["code"]
    assert code == [{"kind": "changed", "a": "user_envs.py", "b": "user_envs.py", "lines": None}]


def test_a_runs_text_stays_text_in_a_terminal_and_a_page(write, diff, tmp_path):
    a, b = write("a"), write("b", {"/project/env.py": "x = '<script>\x1b[2J\u202e'"}, env="<b>\x07")
    text = diff(a, b, "--plot", tmp_path / "page.html")["text"]
    assert r"<script>\x1b[2J\u202e" in text and text.replace("\n", "").isprintable()
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and page.count("<svg") == 4


def test_the_plot_has_both_curves_and_overwrites_no_file_of_a_run(write, diff, tmp_path, capsys):
    a, b = write("a"), write("b", final=1)
    with Image.open(diff(a, b, "--plot", tmp_path / "diff.png")["plot"]) as image:
        assert {(31, 119, 180), (255, 127, 14)} <= {x[:3] for _, x in image.getcolors(2**20)}
    for arguments, message in [
        ([b, "--plot", a / "config.toml"], "must end in one of .png"),
        ([b, "--plot", tmp_path / "nowhere" / "diff.svg"], "another file with --plot"),
        ([tmp_path / "typo"], "typo is not a run folder"),
    ]:
        assert main(["diff", str(a), *map(str, arguments)]) == 2 and message in capsys.readouterr().err


def test_going_back_to_a_checkpoint_forgets_the_setups_after_it(write):
    folder = RunFolder(write("a", steps=1))
    for updates, steps in ((4, 2), (6, 3), (5, 4)):
        setups.keep(folder, updates)
        write("a", steps=steps)
    assert [(x.after, x.settings["steps"]) for x in setups.read(folder)] == [(0, 1), (4, 2), (5, 4)]


@pytest.mark.parametrize(
    "edited", [EDITED, SOURCE.replace("*", "+"), "def ("], ids=["number", "code", "typo"]
)
def test_the_text_of_a_module_is_what_was_imported_or_is_marked(tmp_path, monkeypatch, edited):
    (file := tmp_path / "edited_gains.py").write_text(SOURCE, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    importlib.import_module(file.stem)
    module = sys.modules.pop(file.stem)
    monkeypatch.setitem(sys.modules, file.stem, module)
    user_code.load(f"{file}:push")
    assert user_files.behind([module.push]) == {file: File(SOURCE.encode())}
    file.write_text(edited, encoding="utf-8")
    assert user_files.behind([module.push]) == user_files.behind([f"{file}:push"])
    assert user_files.behind([module.push]) == {file: File(SOURCE.encode())}

    file.write_text(SOURCE, encoding="utf-8")
    importlib.reload(module)
    file.write_text(edited, encoding="utf-8")
    assert user_files.behind([module.push]) == {file: File(edited.encode(), is_as_loaded=False)}


def test_no_code_of_a_run_is_run_or_can_be_imported_from_it(write, diff, tmp_path):
    (file := tmp_path / "planted.py").write_text(source := f"open({str(tmp_path / 'ran')!r}, 'w')")
    named = dict.fromkeys(("env", "algo", "library", "network"), f"{file}:Own")
    found = diff(write("a"), write("b", {file: source}, **named))
    assert edits(found["changes"])[None, "planted.py"] == [f"+{source}"] and not (tmp_path / "ran").exists()
    assert not list((tmp_path / "b").rglob("*.py"))
