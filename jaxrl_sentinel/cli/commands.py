"""What each command does and prints. Each returns False if it ended in a fault."""

import contextlib
import functools
import json as jsonlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from rich.console import Console
from rich.table import Table

from jaxrl_sentinel import checking, doctor, exporting, tables
from jaxrl_sentinel.cli.progress import Display, describe_evaluation
from jaxrl_sentinel.cli.streams import print_result
from jaxrl_sentinel.doctor import examine
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites import registry as suites
from jaxrl_sentinel.training import runs, seeds
from jaxrl_sentinel.training.faults import explain
from jaxrl_sentinel.training.faults.incidents import TrainingFault
from jaxrl_sentinel.training.jobs import rendering
from jaxrl_sentinel.training.metrics import SET_ASIDE
from jaxrl_sentinel.training.processes import joining
from jaxrl_sentinel.training.resolving import over_their_file, with_preset
from jaxrl_sentinel.training.settings.config import Settings
from jaxrl_sentinel.training.sinks.broadcast import Broadcast
from jaxrl_sentinel.training.storage.run_folder import RunFolder


def train(env: str, json: bool, dry_run: bool, **given: Any) -> bool:
    settings = over_their_file(given)
    several = settings.pop("seeds", None)
    if given["seed"] is not None and given["seeds"] is not None:
        raise UsageError("Give either --seed or --seeds.")
    if given["seed"] is not None:  # a flag overrides a config file
        several = None
    elif several is not None:
        settings.pop("seed", None)
    if several is None and given["seeds_at_once"] is not None:
        raise UsageError("--seeds-at-once needs --seeds.")
    limit = seeds.take_limit(settings)
    at_once = {"seeds_at_once": limit} if limit else {}
    if dry_run:
        resolved = runs.dry_run(env, settings, Display())
        if several is not None:
            resolved = {name: x for name, x in resolved.items() if name != "seed"} | {
                "seeds": seeds.parse(several),
                **at_once,
            }
        _print(tables.as_json(resolved) if json else tomli_w.dumps(resolved).rstrip())
        return True
    if several is not None:
        return _follow_seeds(functools.partial(seeds.start, env, several, settings | at_once), json)
    return _follow(lambda display: runs.start(env, settings, Broadcast(display)), json)


def resume(run_dir: str, env: str | None, json: bool, **changes: Any) -> bool:
    if RunFolder(run_dir).is_sweep:
        return _follow_seeds(functools.partial(seeds.resume, run_dir, env, changes), json)
    return _follow(lambda display: runs.resume(run_dir, env, changes, Broadcast(display)), json)


def evaluate(run_dir: str, env: str | None, json: bool, render: str | None, **changes: Any) -> bool:
    with Display() as display, runs.newest(run_dir, env, changes, display) as (job, state):
        path = render and rendering.target(job, render)
        display.phase("evaluating")
        row = {"env_steps": int(state.counters.env_steps)} | job.evaluate(state)
        if path:
            display.phase("rendering")
            rendering.draw(job, job.policy(state), path)
            display.say(f"An episode is in {path}")
    _print(row if json else f"step {row['env_steps']:,}: {describe_evaluation(row)}")
    return True


def explain_incident(run_dir: str, env: str | None, json: bool, **own_code: Any) -> bool:
    with Display() as display:
        incident, diagnosis = explain.later(run_dir, env, own_code, display)
    _print(incident.to_dict() if json else f"{incident.path}: {incident.message}\n\n{diagnosis}")
    return True


def write_report(run_dirs: Sequence[str], out: str | None, json: bool) -> bool:
    from jaxrl_sentinel.viewing.report import write  # Matplotlib is slow to import

    path = write(run_dirs, out)
    _print({"report": str(path)} if json else f"The report is in {path}")
    return True


def diff_runs(run_a: str, run_b: str, plot: str | None, json: bool) -> bool:
    from jaxrl_sentinel.viewing import diff  # likewise

    found = diff.diff(run_a, run_b)
    path = None if plot is None else str(diff.plot(found, plot))
    if json:
        _print(found.to_dict() | {"plot": path})
        return True
    encoding = sys.stdout.encoding or "utf-8"  # which may lack a character of the user's code
    _print(str(found).encode(encoding, "backslashreplace").decode(encoding))
    _print(f"The plot is in {path}" if path else "To see both curves, add: --plot diff.png")
    return True


def export(run_dir: str, out: str | None, json: bool, **own_code: Any) -> bool:
    path, interface, difference = exporting.write(run_dir, out, own_code, Display())
    inputs = {
        name: f"{x.dtype}[{', '.join(map(str, ('batch', *x.shape)))}]" for name, x in interface.inputs.items()
    }
    if json:
        _print({"model": str(path), "inputs": inputs, "outputs": interface.outputs, "difference": difference})
        return True
    takes = " and ".join(f"{name} {kind}" for name, kind in inputs.items())
    _print(f"The policy is in {path}. It takes {takes}, and gives {' and '.join(interface.outputs)}.")
    entries = interface.metadata().get("obs_entries")
    if entries:
        _print(f"obs joins these entries, flattened, with these sizes: {entries}")
    ranges = interface.metadata().get("one_hot")
    if ranges:
        _print(f"Integers go into obs as one-hot vectors, over these ranges: {ranges}")
    repeat = interface.metadata().get("action_repeat")
    if repeat:
        _print(f"Hold each action for {repeat} steps of the environment, as training did.")
    _print(f"In onnxruntime it differs from the policy in JAX by at most {difference:.1g}.")
    return True


def list_environments(library: str, json: bool) -> bool:
    suite = suites.find(library)()

    def steps(env: str, accelerator: bool) -> int:
        given = {"library": library, "env": env}
        return with_preset(Settings.parse(given), given, accelerator).run.steps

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


def _cell(value: object) -> str:
    return (
        " ".join(map(str, value)) if isinstance(value, tuple | list) else "" if value is None else str(value)
    )


def check(env: str, json: bool, **settings: Any) -> bool:
    with Display() as display:
        report = checking.examine(env, settings, display)
    _print(report.to_dict() if json else str(report))
    return report.verdict == "clean"


def run_doctor(library: str, env: str, json: bool, **settings: Any) -> bool:
    given = {name: value for name, value in settings.items() if value is not None}
    if not env and (library or given):
        raise UsageError("To check an environment, name its library and then it: doctor brax ant.")
    findings = []
    for finding in [doctor.gradient(env, given | {"library": library}, Display())] if env else examine():
        findings.append(finding)
        if not json:
            print(finding, flush=True)
    healthy = all(finding.status != "fail" for finding in findings)
    if json:
        _print({"ok": healthy, "checks": [finding._asdict() for finding in findings]})
    return healthy


COMMANDS: dict[str, Callable[..., bool]] = {
    "train": train,
    "check": check,
    "resume": resume,
    "eval": evaluate,
    "explain": explain_incident,
    "report": write_report,
    "diff": diff_runs,
    "export": export,
    "list": list_environments,
    "doctor": run_doctor,
}


def _follow(training: Callable[[Display], runs.Result], json: bool) -> bool:
    with _displayed() as display:
        try:
            outcome: seeds.Outcome = training(display)
        except TrainingFault as fault:
            display.say(f"\n{fault.diagnosis}")
            outcome = fault
    if joining.current().is_first and json:
        _print(_summary(display.run_dirs[0]))
    elif joining.current().is_first and isinstance(outcome, runs.Result):
        summary = _summary(outcome.run_dir)
        _print(f"Finished {_describe(outcome, summary)}.\nThe run is in {outcome.run_dir}")
        if "bottleneck" in summary:
            _print(summary["bottleneck"])
    return isinstance(outcome, runs.Result)


def _follow_seeds(sweep: Callable[[Broadcast, seeds.OnEnd], None], json: bool) -> bool:
    summaries: list[dict[str, Any]] = []
    lines: list[str] = []
    outcomes: list[seeds.Outcome] = []

    def note(seed: int, run_dir: Path, outcome: seeds.Outcome) -> None:
        summary = {"seed": seed} | _summary(run_dir)
        summaries.append(summary)
        outcomes.append(outcome)
        if isinstance(outcome, runs.Result):
            lines.append(f"Seed {seed} finished {_describe(outcome, summary)}.")
        else:
            display.say(f"\nSeed {seed}:\n{getattr(outcome, 'diagnosis', outcome)}\n")
            lines.append(f"Seed {seed} did not finish: {str(outcome).splitlines()[0]}")

    with _displayed(is_sweep=True) as display:
        sweep(Broadcast(display), note)
    if joining.current().is_first:
        parent = Path(summaries[0]["run_dir"]).parent
        lines.append(f"To compare them, run: jaxrl-sentinel report {parent}")
        _print(summaries if json else "\n".join(lines))
    for outcome in outcomes:
        if isinstance(outcome, UsageError):
            raise outcome
    return all(isinstance(outcome, runs.Result) for outcome in outcomes)


@contextlib.contextmanager
def _displayed(is_sweep: bool = False) -> Iterator[Display]:
    with Display() as display:
        try:
            yield display
        except KeyboardInterrupt:
            for run_dir in display.run_dirs[:1]:
                whole = run_dir.parent if is_sweep else run_dir
                display.say(f"Stopped. To continue, run: jaxrl-sentinel resume {whole}")
            raise


def _summary(run_dir: Path) -> dict[str, Any]:
    return RunFolder(run_dir).read_summary() | {"run_dir": str(run_dir)}


def _describe(result: runs.Result, summary: dict[str, Any]) -> str:
    counts = "".join(f", {summary[name]:,} {name}" for name in SET_ASIDE if summary.get(name))
    warnings = len(summary.get("warnings", ()))
    if warnings:
        counts += ", with 1 warning" if warnings == 1 else f", with {warnings} warnings"
    return f"{result.metrics['env_steps']:,} steps{counts}: {describe_evaluation(result.metrics)}"


def _print(output: object) -> None:
    print_result(output if isinstance(output, str) else jsonlib.dumps(output, allow_nan=False))
