"""Checks a named environment's gradient, as APG does when it starts."""

import textwrap
from collections.abc import Mapping
from typing import Any

from jaxrl_sentinel.doctor.finding import Finding, Status
from jaxrl_sentinel.training import caller_state, launch
from jaxrl_sentinel.training.health import simulator
from jaxrl_sentinel.training.processes import joining
from jaxrl_sentinel.training.runs import resolve
from jaxrl_sentinel.training.sinks.base import Sink

_STATUS: dict[str, Status] = {"agrees": "ok", "kink": "warn", "wrong": "fail", "cut": "fail"}


@caller_state.borrowed()
def gradient(env: str, given: Mapping[str, Any], sink: Sink) -> Finding:
    settings, loadable = resolve(env, {**given, "algo": "apg"}, sink)
    with launch.create(settings, loadable, joining.current(), sink) as job:
        sink.phase("checking the simulator's gradient")
        try:
            report = simulator.check(job.algorithm.envs.env, settings.run.seed)
        except (TypeError, ValueError) as error:
            job.trace()  # APG's own refusal has a remedy
            return Finding(
                "gradient", "fail", str(error), "Train it with --algo ppo, which needs no gradient."
            )
    finding, _, details = str(report).partition("\n")
    return Finding("gradient", _STATUS[report.verdict], finding, textwrap.dedent(details) or None)
