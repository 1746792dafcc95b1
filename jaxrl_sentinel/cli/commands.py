"""What each command does and prints. Each returns False if it ended in a fault."""

import json as jsonlib
from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.table import Table

from jaxrl_sentinel.cli.progress import Display, describe_evaluation
from jaxrl_sentinel.doctor.checks import examine
from jaxrl_sentinel.envs import brax
from jaxrl_sentinel.training import api, cluster, explain, presets
from jaxrl_sentinel.training.incidents import TrainingFault
from jaxrl_sentinel.training.metrics import SET_ASIDE
from jaxrl_sentinel.training.run_folder import RunFolder
from jaxrl_sentinel.training.settings import Settings


def train(env: str, json: bool, **settings: Any) -> bool:
    return _follow(lambda display: api.start(env, settings, display), json)


def resume(run_dir: str, env: str | None, json: bool, **changes: Any) -> bool:
    return _follow(lambda display: api.restart(run_dir, env, changes, display), json)


def evaluate(run_dir: str, env: str | None, json: bool, render: str | None, **changes: Any) -> bool:
    from jaxrl_sentinel.viewing import render as rendering

    with Display() as display, api.newest(run_dir, env, display, **changes) as (job, state):
        film = render and rendering.target(render, job.settings.run.on_host)
        display.phase("evaluating")
        row = {"env_steps": int(state.counters.env_steps)} | job.evaluate(state)
        if film:
            display.phase("rendering")
            rendering.draw(job, state, film)
            display.say(f"An episode is in {film}")
    _print(row if json else f"step {row['env_steps']:,}: {describe_evaluation(row)}")
    return True


def explain_incident(run_dir: str, env: str | None, json: bool, **parts: Any) -> bool:
    with Display() as display:
        incident, diagnosis = explain.later(run_dir, env, display, **parts)
    report = incident.read()
    _print(report if json else f"{incident.path}: {report['message']}\n\n{diagnosis}")
    return True


def write_report(run_dir: str, out: str | None, json: bool) -> bool:
    from jaxrl_sentinel.viewing.report import report  # Matplotlib is slow to import

    path = report(run_dir, out)
    _print({"report": str(path)} if json else f"The report is in {path}")
    return True


def list_environments(json: bool) -> bool:
    rows: list[dict[str, Any]] = []
    for name, backends in brax.BUNDLED.items():
        cpu, accelerator = (
            Settings.parse(presets.lookup("brax", name, "ppo", accelerator)).run
            for accelerator in (False, True)
        )
        default = cpu.backend or next(iter(backends), None)
        steps = {"cpu": cpu.steps, "accelerator": accelerator.steps}
        rows.append(
            {"library": "brax", "env": name, "backend": default, "backends": backends, "steps": steps}
        )
    if json:
        _print(rows)
        return True
    table = Table("brax environment", "backend", "also runs on", "steps: CPU", "accelerator", box=None)
    for row in rows:
        others = " ".join(backend for backend in row["backends"] if backend != row["backend"])
        table.add_row(row["env"], row["backend"], others, *(f"{steps:,}" for steps in row["steps"].values()))
    Console(width=100).print(table)
    return True


def examine_machine(json: bool) -> bool:
    findings = []
    for finding in examine():
        findings.append(finding)
        if not json:
            print(finding, flush=True)
    healthy = all(finding.status != "fail" for finding in findings)
    if json:
        _print({"ok": healthy, "checks": [finding._asdict() for finding in findings]})
    return healthy


COMMANDS: dict[str, Callable[..., bool]] = {
    "train": train,
    "resume": resume,
    "eval": evaluate,
    "explain": explain_incident,
    "report": write_report,
    "list": list_environments,
    "doctor": examine_machine,
}


def _follow(training: Callable[[Display], api.Result], json: bool) -> bool:
    with Display() as display:
        try:
            result = training(display)
        except TrainingFault as fault:
            display.say(f"\n{fault.diagnosis}")
            result = None
        except KeyboardInterrupt:
            if display.run_dir is not None:
                display.say(f"Stopped. To continue, run: jaxrl-sentinel resume {display.run_dir}")
            raise
    if not cluster.leads():
        return result is not None
    assert display.run_dir is not None
    summary = RunFolder(display.run_dir).read_summary()
    if json:
        _print(summary | {"run_dir": str(display.run_dir)})
    elif result is not None:
        counts = "".join(f", {summary[name]:,} {name}" for name in SET_ASIDE if summary.get(name))
        _print(f"Finished {summary['env_steps']:,} steps{counts}: {describe_evaluation(result.metrics)}.")
        _print(f"The run is in {result.run_dir}")
        if "bottleneck" in summary:
            _print(summary["bottleneck"])
    return result is not None


def _print(output: Any) -> None:
    print(output if isinstance(output, str) else jsonlib.dumps(output, allow_nan=False))
