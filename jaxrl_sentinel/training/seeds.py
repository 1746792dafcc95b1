"""Trains and resumes a sweep of seeds: in one program where that is possible, and otherwise in turn."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.errors import TrainingStalled, UsageError
from jaxrl_sentinel.schema import Schema, setting, settings_of
from jaxrl_sentinel.training import caller_state, runs
from jaxrl_sentinel.training.faults.incidents import TrainingFault
from jaxrl_sentinel.training.jobs import init_from, stacked
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.processes import joining
from jaxrl_sentinel.training.processes.joining import Membership
from jaxrl_sentinel.training.resolving import over_their_file
from jaxrl_sentinel.training.runs import Result
from jaxrl_sentinel.training.settings.config import RESUMABLE, RunConfig
from jaxrl_sentinel.training.sinks.base import Caller, ProgressFn
from jaxrl_sentinel.training.sinks.broadcast import Broadcast, Sinks
from jaxrl_sentinel.training.storage.run_folder import PathLike, RunFolder

Outcome = Result | TrainingFault | TrainingStalled | UsageError
OnEnd = Callable[[int, Path, Outcome], None]

_MOST = 10_000


@dataclasses.dataclass(frozen=True)
class Options(Schema):
    seeds_at_once: int | None = setting(
        None, "The most seeds to train in one program. By default as many as fit in memory."
    )


@dataclasses.dataclass(frozen=True)
class _Sweep:
    """The seeds that were launched together. Each of them keeps this, as `sweep` in its summary."""

    seeds: list[int]
    at_once: int
    rations_saving: bool = False
    resumes: int = 0
    changes: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The settings that those resumes were given. They hold too for a seed that a resume did not reach."""

    @classmethod
    def of(cls, folder: RunFolder) -> Self | None:
        """None for a run in format 1, one with a damaged summary, or one that was copied or renamed."""
        try:
            told, seed = folder.read_summary()["sweep"], folder.stored_settings()["seed"]
            seeds, changes = parse(told["seeds"]), _resumable(told["changes"])
            sweep = cls(
                seeds, max(int(told["at_once"]), 1), told["rations_saving"], int(told["resumes"]), changes
            )
        except (AttributeError, KeyError, TypeError, ValueError):
            return None
        return (
            sweep
            if seed in seeds and RunFolder(folder.path.parent).of_seed(seed).path == folder.path
            else None
        )


def train_seeds(
    env: object,
    seeds: Iterable[int] | str,
    algo: str | type[Algorithm] | None = None,
    progress_fn: ProgressFn | None = None,
    *,
    sinks: Sinks | None = None,
    seeds_at_once: int | None = None,
    **settings: Any,
) -> dict[int, Result]:
    """Trains each seed into a folder of its own, `out/seed-N`, and compiles only once.

    If the environment is in JAX, the seeds train at once, under `vmap`. A fault in one gives a warning, and
    the rest go on. `js.resume(out)` finishes a sweep that was stopped.

    Args:
        env: as for `js.train`.
        seeds: numbers, or text such as "0-4" or "0,2,7".
        algo: as for `js.train`.
        progress_fn: as for `js.train`. It hears of one run after another: of seeds that train at once, it
            follows the first, and hears of the rest when they have ended.
        sinks: likewise. A `js.Sink` is started and closed for each.
        seeds_at_once: the most seeds in one program. By default as many as fit in memory. With 1, each run
            is bit for bit the one that `js.train` makes with that seed; otherwise it rounds differently.
        **settings: those of `js.train`, except `seed`.

    Returns:
        The result of each seed that finished, by seed.

    Raises:
        ValueError: the input is bad, or one of the folders is in use. Nothing was written.
        TrainingFault: no seed finished. This is the last one's fault, and may be a `TrainingStalled` too.

    Example:
        >>> import jaxrl_sentinel as js
        >>> def best_of_three(env):
        ...     results = js.train_seeds(env, range(3), out="runs/three")
        ...     return max(results.values(), key=lambda result: result.metrics["eval/episode_reward"])
    """
    given = settings | {"algo": algo, "seeds_at_once": seeds_at_once}
    return results_of(lambda *told: start(env, seeds, given, *told), progress_fn, sinks)


def results_of(
    sweep: Callable[[Broadcast, OnEnd], None], progress_fn: ProgressFn | None, sinks: Sinks | None
) -> dict[int, Result]:
    """Runs `start` or `resume` for a caller in Python."""
    caller, outcomes = Caller(progress_fn), dict[int, Outcome]()

    def note(seed: int, run_dir: Path, outcome: Outcome) -> None:
        outcomes[seed] = outcome
        if isinstance(outcome, Exception):
            caller.warning("seed", f"Seed {seed} did not finish. {outcome}")

    sweep(Broadcast(caller, sinks), note)
    results = {seed: outcome for seed, outcome in outcomes.items() if isinstance(outcome, Result)}
    _, last = outcomes.popitem()
    if not results and isinstance(last, Exception):
        raise last
    return results


@caller_state.borrowed()
def start(env: UserObject, seeds: Any, given: Mapping[str, Any], sinks: Broadcast, on_end: OnEnd) -> None:
    if given.get("seed") is not None:
        raise UsageError("Give either seed or seeds.")
    seeds, values = parse(seeds), over_their_file(given)
    sweep = _Sweep(seeds, take_limit(values) or len(seeds), rations_saving="checkpoint_every" not in values)

    def unused(out: Any, name: str) -> list[RunFolder]:
        return RunFolder.unused_for_seeds(out, name, seeds)

    with runs.new_job(env, values | {"seed": seeds[0]}, sinks, unused, traces=False) as (job, folders):
        _train(job, sweep, dict(zip(seeds, folders, strict=True)), set(), sinks, on_end)


@caller_state.borrowed()
def resume(
    path: PathLike, env: UserObject, given: Mapping[str, Any], sinks: Broadcast, on_end: OnEnd
) -> None:
    """Continues every seed in the folder, and starts those of their sweeps that have no run yet."""
    changes, parent = {name: x for name, x in given.items() if x is not None}, RunFolder(path)
    limit, membership = take_limit(changes), Membership.take_from(changes)
    for sweep, values, begun in _alike_in(parent, changes):
        settings = runs.settings_to_resume(values, env, membership, sinks)
        folders = {seed: parent.of_seed(seed) for seed in sweep.seeds}
        waiting = {seed: folder for seed, folder in folders.items() if not folder.config.exists()}
        sweep = _Sweep(
            seeds=sweep.seeds,
            at_once=limit or sweep.at_once,
            rations_saving=sweep.rations_saving and "checkpoint_every" not in changes,
            resumes=sweep.resumes + 1,
            changes=sweep.changes | {name: getattr(settings.run, name) for name in _resumable(changes)},
        )
        with joining.current().watched(), contextlib.ExitStack() as stack:
            _train(
                runs.job_to_resume(settings, stack, sinks), sweep, waiting | begun, set(begun), sinks, on_end
            )


def take_limit(values: dict[str, Any]) -> int | None:
    """Removes `seeds_at_once`."""
    given = values.pop("seeds_at_once", None)
    return None if given is None else Options.pick({"seeds_at_once": given}).seeds_at_once


def _resumable(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in values.items() if name in RESUMABLE}


class _Alike(NamedTuple):
    """Seeds of one sweep that will go on with the same settings."""

    sweep: _Sweep
    values: dict[str, Any]
    folders: dict[int, RunFolder]


def _alike_in(parent: RunFolder, changes: Mapping[str, Any]) -> list[_Alike]:
    sweeps = {folder: _Sweep.of(folder) for folder in map(RunFolder.existing, parent.seeds_within())}
    by_age = sorted(filter(None, sweeps.values()), key=lambda sweep: sweep.resumes)
    newest, found = {tuple(sweep.seeds): sweep for sweep in by_age}, dict[str, _Alike]()
    for folder, own in sweeps.items():
        sweep = own and newest[tuple(own.seeds)]
        missed = sweep.changes if sweep and own and own.resumes < sweep.resumes else {}
        values = runs.values_to_resume(folder, {**missed, **changes})
        run = RunConfig.pick(values)
        others = {name: x for name, x in values.items() if name not in settings_of(RunConfig)}
        key = repr((sweep, dataclasses.replace(run, seed=0), others))
        if key in found and run.seed in found[key].folders:  # a copy of a folder
            key += str(folder.path)
        alike = found.setdefault(key, _Alike(sweep or _Sweep([], 1), values, {}))
        alike.folders[run.seed] = folder
        if sweep is None:
            alike.sweep.seeds.append(run.seed)
    return list(found.values())


def _train(
    alone: Job,
    sweep: _Sweep,
    folders: Mapping[int, RunFolder],
    begun: set[int],
    sinks: Broadcast,
    on_end: OnEnd,
) -> None:
    """A seed's place in the sweep gives its group and its row, so a resume makes the same program."""
    with stacked.for_seeds(alone, len(sweep.seeds), sweep.at_once) as shared:
        size = shared.seeds_at_once
        facts = {"sweep": dataclasses.asdict(sweep) | {"at_once": size}}
        for first in range(0, len(sweep.seeds), size):
            rows = {
                seed: row for row, seed in enumerate(sweep.seeds[first : first + size]) if seed in folders
            }
            with contextlib.ExitStack() as stack:
                starts: dict[int, runs.Start] = {}
                for seed, row in rows.items():
                    job, folder = shared.with_seed(seed, row), folders[seed]
                    job.is_repeat = seed != sweep.seeds[0]
                    own = sinks.for_seed(seed if size > 1 else None, waits=bool(starts))
                    try:
                        runs.claim(folder, job.processes, stack, is_new=seed not in begun)
                        state = runs.stored_state(folder, job, own) if seed in begun else None
                    except UsageError as error:
                        if not sweep.resumes:
                            raise
                        on_end(seed, folder.path, error)  # which need not keep the others from finishing
                        continue
                    if state is None:
                        init_from.attach(job, own)
                    starts[seed] = runs.Start(folder, job, state, own, facts)
                outcomes = _outcomes(list(starts.values()), sweep.rations_saving and size > 1)
            for seed, outcome in zip(starts, outcomes, strict=True):
                on_end(seed, folders[seed].path, outcome)


def _outcomes(starts: list[runs.Start], rations_saving: bool) -> list[Outcome]:
    try:
        return list(runs.train_together(starts, rations_saving)) if starts else []
    except TrainingStalled as stall:
        if stall.abrupt:  # the devices may be stuck
            raise
        return [stall] * len(starts)


def parse(given: object) -> list[int]:
    if not isinstance(given, Iterable):
        raise UsageError(
            f'seeds must be a list, or text such as "0-4", not {given!r}. For one run, set seed.'
        )
    seeds: list[int] = []
    for word in given.split(",") if isinstance(given, str) else given:
        match = re.fullmatch(r"\s*(\d+)\s*(?:[-–]\s*(\d+)\s*)?", str(word))
        named = match and range(int(match[1]), int(match[2] or match[1]) + 1)
        if not named:
            raise UsageError(f"seeds must be whole numbers or ranges, as in 0-4 or 0,2,7, not {word!r}.")
        seeds += named[: _MOST + 1]
        if len(seeds) > _MOST:
            raise UsageError(f"seeds names more than {_MOST:,} runs.")
    if not seeds or len(set(seeds)) < len(seeds):
        raise UsageError(f"seeds must name at least one seed, and each only once, not {given!r}.")
    RunConfig(seed=max(seeds))  # which refuses one that is too large
    return seeds
