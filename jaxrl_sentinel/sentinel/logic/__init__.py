"""Finds mistakes that leave every number finite, from a program's data flow and a few trial steps.

    api            `check_keys` and `check_traces`, which run the checks below
    program        the replay's blocks, with nothing pruned and with constants folded
    reach          which outputs each element can reach
    traces         an environment's two programs, and the flow from step to step

    keys           key_reused, with `shared_keys` for devices
    lost_work      dropped_update, dead_randomization and out_of_bounds; `switches` excuses some
    wiring         dead_action and stale_observation
    endings        ends_at_once
    purity         impure

A false alarm is worse than a miss, so each check says nothing where it cannot tell.
"""

from jaxrl_sentinel.sentinel.logic.api import check_keys, check_traces
from jaxrl_sentinel.sentinel.logic.endings import (
    FIRST_STEPS,
    MOST_SURVIVORS,
    STARTS,
    ends_at_once,
    is_hopeless,
    plans,
)
from jaxrl_sentinel.sentinel.logic.purity import LeakedTracer, Memory, first_tracing
from jaxrl_sentinel.sentinel.logic.report import Finding, LogicReport, Origin, OwnCode, all_but
from jaxrl_sentinel.sentinel.logic.traces import Traces
from jaxrl_sentinel.sentinel.logic.wiring import dead_action

__all__ = [
    "FIRST_STEPS",
    "MOST_SURVIVORS",
    "STARTS",
    "Finding",
    "LeakedTracer",
    "LogicReport",
    "Memory",
    "Origin",
    "OwnCode",
    "Traces",
    "all_but",
    "check_keys",
    "check_traces",
    "dead_action",
    "ends_at_once",
    "first_tracing",
    "is_hopeless",
    "plans",
]
