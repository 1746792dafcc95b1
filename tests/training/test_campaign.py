"""A few of each fault in `benchmarks/fault_campaign.py`."""

from pathlib import Path

import pytest


@pytest.mark.long
def test_every_planted_fault_is_caught(quick_compiles, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")  # so that the killed runs round alike
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from fault_campaign import campaign

    counts = campaign(flips=30, updates=100, signals=4, damaged=6, seed=1)
    assert counts["bit flips"] == {"caught, with the right leaf and device": 30}
    assert (counts["healthy run"]["updates"], counts["healthy run"]["false alarms"]) == (100, 0)
    assert (
        "FAILED" not in counts["interruptions"]
        and counts["interruptions"]["resumed to the unbroken digest"] == 4
    )
    damaged = counts["damaged checkpoints"]
    assert "FAILED" not in damaged and damaged["passed over, with a warning"] >= 3
