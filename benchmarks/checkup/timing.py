"""The sentinel's cost, and PPO as a contestant for each trainer. Each resolves its own settings."""

import time
from collections.abc import Iterator
from typing import Any

import jax

from checkup.learning import PENDULUM
from checkup.rows import Outcome, Skipped, Status, attempted, devices_present, require
from jaxrl_sentinel.training.jobs.base import Job
from speed import our_trainer
from speed.figures import Figure
from speed.settings import for_both, job_of, settings_for
from speed.turns import Report

_FEWEST_PAIRS = 4


def results(small: bool) -> Iterator[tuple[str, Status, str]]:
    return attempted([("the sentinel's cost", lambda: _sentinel_cost(small))])


def our_ppo(report: Report, small: bool) -> None:
    env, settings, _ = _task(small)
    our_trainer.throughput(_labelled(report, env), settings, _updates_in_a_turn())


def brax_ppo(report: Report, small: bool) -> None:
    env, settings, without_brax = _task(small)
    if without_brax:
        report(skipped=without_brax)
        return
    from speed import brax_trainer

    brax_trainer.ppo(_labelled(report, env), settings, _updates_in_a_turn())


def _task(small: bool) -> tuple[str, dict[str, Any], str | None]:
    """Its name, PPO's settings for it and, if it is not Brax's, why."""
    try:
        require("brax.envs", "brax")
    except Skipped as reason:
        return "a pendulum", settings_for(PENDULUM, library="jax"), str(reason)
    env = "fast" if small else "humanoidstandup"
    return env, for_both(env), None


def _updates_in_a_turn() -> int:
    """An update of an accelerator's preset has about a hundred times the steps."""
    return 4 if jax.default_backend() == "cpu" else 1


def _labelled(report: Report, env: str) -> Report:
    return lambda **figures: report(**figures, env=env, devices=devices_present())


def _sentinel_cost(small: bool) -> Outcome:
    """Both steps are in one process, so that they can take turns on a TPU too."""
    env, settings, _ = _task(small)
    with job_of(settings) as checked:
        state = checked.begin()
        with our_trainer.sentinel_switched(False), job_of(settings) as unchecked:
            unchecked.compile()
        times = _in_turns((checked, unchecked), state, seconds=2 if small else 20)
    cost = Figure("sentinel", env, "s", *times, None)
    low, high = (ratio - 1 for ratio in cost.spread)
    spread = f"spread {low:+.1%} to {high:+.1%} over {len(cost.ours)} pairs"
    return "ok", f"{cost.ratio - 1:+.1%} on the time of PPO's compiled step on {env}; {spread}"


def _in_turns(jobs: tuple[Job, Job], state: Any, seconds: float) -> tuple[list[float], list[float]]:
    """The two of a pair start from the same state. The first pair warms up, and is left out."""
    times, end = ([], []), time.perf_counter() + seconds
    while (done := len(times[0])) <= _FEWEST_PAIRS or time.perf_counter() < end:
        after = {}
        for side in (done % 2, 1 - done % 2):
            began = time.perf_counter()
            after[side], _ = jax.block_until_ready(jobs[side].step(state, None))
            times[side].append(time.perf_counter() - began)
        state = after[0]
    return times[0][1:], times[1][1:]
