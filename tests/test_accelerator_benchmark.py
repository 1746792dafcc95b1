"""`benchmarks/accelerator.py` goes on after a failure, keeps to its time, and leaves the devices alone."""

import importlib
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests.toys import Point, on_devices, small_ppo

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"

STAND_INS = """
import os, sys, time

def dies(report, small):
    report(row=["first", "ok", ""])
    print("the last words", file=sys.stderr, flush=True)
    os._exit(7)

def hangs(report, small):
    time.sleep(600)

def works(report, small):
    report(row=["last", "ok", ""])
"""


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_a_part_that_dies_or_hangs_does_not_stop_the_rest(load, tmp_path, monkeypatch):
    accelerator = load("accelerator")
    (tmp_path / "stand").mkdir()
    (tmp_path / "stand" / "ins.py").write_text(STAND_INS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def part(name, turns):
        def rows(session):
            with session.process(f"stand.ins:{name}") as process:
                for turn in range(turns):
                    yield accelerator.Row(*(process.turn() if turn else process.read())["row"])

        return rows

    parts = {"dies": (part("dies", 2), 0), "hangs": (part("hangs", 1), 0), "works": (part("works", 1), 1.6)}
    monkeypatch.setattr(accelerator, "PARTS", parts)
    with (tmp_path / "log").open("w") as log:
        rows = list(accelerator.run(tuple(parts), small=True, seconds=20, log=log))
    assert [row[:2] for row in rows] == [
        ("first", "ok"),
        ("dies", "FAILED"),
        ("hangs", "FAILED"),
        ("last", "ok"),
    ]
    assert "the last words" in rows[1].detail and "out of time" in rows[2].detail


def test_a_check_that_raises_or_lacks_its_library_does_not_stop_the_next(load, monkeypatch):
    rows = load("checkup.rows")
    monkeypatch.setitem(sys.modules, "brax", None)
    checks = {"a": lambda: 1 / 0, "b": lambda: rows.require("brax", "brax"), "c": lambda: ("ok", "fine")}
    failed, skipped, last = rows.attempted(checks.items())
    assert failed == ("a", "FAILED", "ZeroDivisionError: division by zero")
    assert skipped[1] == "skipped" and "brax cannot be imported" in skipped[2]
    assert last == ("c", "ok", "fine")


def test_a_diagnosis_that_differs_from_the_planted_fault_fails(load):
    faults, case = load("checkup.faults"), load("checkup.programs").CASES[0]
    assert faults.located(case)[0] == "ok"
    assert faults.located(case._replace(origin={"phase": "forward"}))[0] == "FAILED"
    assert faults.located(case._replace(verdict="clean"))[0] == "FAILED"


def test_the_benchmarks_can_still_take_the_sentinel_out(load):
    def checks(on):
        with load("speed.our_trainer").sentinel_switched(on):
            ppo = small_ppo(Point())
            state = jax.eval_shape(ppo.init, jax.random.key(0))
            return on_devices(ppo.step, 2).lower(state).as_text().count("is_finite")

    assert checks(on=False) < checks(on=True) / 4


def test_the_commands_own_process_does_not_import_jax():
    program = "import sys, accelerator; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=BENCHMARKS, text=True) == "False\n"
