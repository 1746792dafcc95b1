"""What each command does and prints. Each returns False if it ended in a fault."""

import json as jsonlib
from collections.abc import Callable
from typing import Any

import tomli_w
from rich.console import Console
from rich.table import Table

from jaxrl_sentinel import tables
from jaxrl_sentinel.cli.progress import Display, describe_evaluation
from jaxrl_sentinel.doctor import environment
from jaxrl_sentinel.doctor.checks import examine
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites import registry as suites
from jaxrl_sentinel.training import runs
from jaxrl_sentinel.training.faults import explain
from jaxrl_sentinel.training.faults.incidents import TrainingFault
from jaxrl_sentinel.training.metrics import SET_ASIDE
from jaxrl_sentinel.training.processes import joining
from jaxrl_sentinel.training.settings import presets
from jaxrl_sentinel.training.sinks.broadcast import Broadcast
from jaxrl_sentinel.training.storage.run_folder import RunFolder


def train(env: str, json: bool, dry_run: bool, **settings: Any) -> bool:
    if dry_run:
        resolved = runs.dry_run(env, settings, Display())
        _print(tables.as_json(resolved) if json else tomli_w.dumps(resolved).rstrip())
        return True
    return _follow(lambda display: runs.start(env, settings, Broadcast(display)), json)


def resume(run_dir: str, env: str | None, json: bool, **changes: Any) -> bool:
    return _follow(lambda display: runs.resume(run_dir, env, changes, Broadcast(display)), json)


def evaluate(run_dir: str, env: str | None, json: bool, render: str | None, **changes: Any) -> bool:
    from jaxrl_sentinel.viewing import render as rendering

    with Display() as display, runs.newest(run_dir, env, changes, display) as (job, state):
        path = render and rendering.target(render, job)
        display.phase("evaluating")
        row = {"env_steps": int(state.counters.env_steps)} | job.evaluate(state)
        if path:
            display.phase("rendering")
            rendering.draw(job, state, path)
            display.say(f"An episode is in {path}")
    _print(row if json else f"step {row['env_steps']:,}: {describe_evaluation(row)}")
    return True


def explain_incident(run_dir: str, env: str | None, json: bool, **own_code: Any) -> bool:
    with Display() as display:
        incident, diagnosis = explain.later(run_dir, env, own_code, display)
    report = incident.read()
    _print(report if json else f"{incident.path}: {report['message']}\n\n{diagnosis}")
    return True


def write_report(run_dir: str, out: str | None, json: bool) -> bool:
    from jaxrl_sentinel.viewing.report import report  # Matplotlib is slow to import

    path = report(run_dir, out)
    _print({"report": str(path)} if json else f"The report is in {path}")
    return True


def list_environments(library: str, json: bool) -> bool:
    suite = suites.find(library)()

    def steps(env: str, accelerator: bool) -> int:
        return presets.apply({"library": library, "env": env}, accelerator).run.steps

    rows: list[dict[str, Any]] = [
        {"library": library, "env": env}
        | suite.details(env)
        | {"steps": {"cpu": steps(env, False), "accelerator": steps(env, True)}}
        for env in suite.names()
    ]
    if json:
        _print(rows)
    elif not rows:
        _print(f"The library {library} has no environments by name.")
    else:
        details = [name for name in rows[0] if name not in ("library", "env", "steps")]
        table = Table(f"{library} environment", *details, "steps: CPU", "accelerator", box=None)
        for row in rows:
            cells = (_cell(row.get(name)) for name in details)
            table.add_row(row["env"], *cells, *(f"{count:,}" for count in row["steps"].values()))
        Console(width=110, markup=False).print(table)
    return True


def _cell(value: Any) -> str:
    return (
        " ".join(map(str, value)) if isinstance(value, tuple | list) else "" if value is None else str(value)
    )


def run_doctor(library: str, env: str, json: bool, **settings: Any) -> bool:
    given = {name: value for name, value in settings.items() if value is not None}
    if not env and (library or given):
        raise UsageError("To check an environment, name its library and then it: doctor brax ant.")
    findings = []
    for finding in [environment.gradient(env, given | {"library": library}, Display())] if env else examine():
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
    "doctor": run_doctor,
}


def _follow(training: Callable[[Display], runs.Result], json: bool) -> bool:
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
    if not joining.current().is_first:
        return result is not None
    assert display.run_dir is not None
    summary = RunFolder(display.run_dir).read_summary()
    if json:
        _print(summary | {"run_dir": str(display.run_dir)})
    elif result is not None:
        counts = "".join(f", {summary[name]:,} {name}" for name in SET_ASIDE if summary.get(name))
        if warnings := len(summary.get("warnings", ())):
            counts += f", with {warnings} warning{'s' * (warnings > 1)}"
        _print(f"Finished {summary['env_steps']:,} steps{counts}: {describe_evaluation(result.metrics)}.")
        _print(f"The run is in {result.run_dir}")
        if "bottleneck" in summary:
            _print(summary["bottleneck"])
    return result is not None


def _print(output: Any) -> None:
    print(output if isinstance(output, str) else jsonlib.dumps(output, allow_nan=False))
