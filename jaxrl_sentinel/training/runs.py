"""Starts, resumes and reopens runs. The Python functions and the command line both come here."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_sentinel import tables, user_files
from jaxrl_sentinel.algorithms import privileged
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.errors import NoLegalAction, UsageError, require_extra
from jaxrl_sentinel.schema import parts_of
from jaxrl_sentinel.training import caller_state, launch, loop
from jaxrl_sentinel.training.faults import explain
from jaxrl_sentinel.training.faults.incidents import TrainingFault
from jaxrl_sentinel.training.faults.recovery import Diagnoses
from jaxrl_sentinel.training.jobs import buffers, init_from, rendering
from jaxrl_sentinel.training.jobs.base import Job, blaming
from jaxrl_sentinel.training.processes import joining
from jaxrl_sentinel.training.processes.group import Processes
from jaxrl_sentinel.training.processes.joining import Membership
from jaxrl_sentinel.training.resolving import over_their_file, resolve, restore
from jaxrl_sentinel.training.settings import schedule
from jaxrl_sentinel.training.settings.config import FOR_EVALUATION, RESUMABLE, RunConfig, Settings
from jaxrl_sentinel.training.sinks.base import RunInfo, Sink
from jaxrl_sentinel.training.sinks.broadcast import Broadcast
from jaxrl_sentinel.training.storage import setups, sources, store, trust, versions
from jaxrl_sentinel.training.storage.checkpoints import Checkpoint
from jaxrl_sentinel.training.storage.run_folder import PathLike, RunFolder

_WRONG_LANES = (
    "Lanes are off, so the physics is slower: in a short check, their steps were not those of jax.vmap. To "
    "skip the check, train with --no-lanes."
)


@dataclasses.dataclass(frozen=True)
class Result:
    """What `js.train` and `js.resume` return."""

    policy: Policy = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    metrics: dict[str, Any]
    """The last row of `metrics.jsonl`, which holds the final evaluation."""
    run_dir: Path


class Start(NamedTuple):
    """A run that is ready to train, in a folder that it has claimed."""

    folder: RunFolder
    job: Job
    state: State | None
    """None for the beginning."""
    sinks: Broadcast
    facts: Mapping[str, Any] = {}
    """To add to its summary."""


@caller_state.borrowed()
def start(
    env: UserObject,
    given: Mapping[str, Any],
    sinks: Broadcast,
    warm_start: Callable[[PyTree], PyTree] | None = None,
) -> Result:
    """`warm_start` makes the first learner from a newly initialised one."""
    with new_job(env, given, sinks, lambda out, name: [RunFolder.unused(out, name)]) as (job, (folder,)):
        job.warm_starts += (warm_start,) if warm_start else ()
        return train_new(folder, job, sinks)


@contextlib.contextmanager
def new_job(
    env: UserObject,
    given: Mapping[str, Any],
    sink: Sink,
    unused: Callable[[Any, str], list[RunFolder]],
    traces: bool = True,
) -> Iterator[tuple[Job, list[RunFolder]]]:
    """The job, and the folders that `unused(out, env)` finds for it. Nothing has been written.

    Tracing finds bad input, so unless this `traces`, the caller must before it writes.
    """
    values = over_their_file(given)
    out, membership = values.pop("out", None), Membership.take_from(values)
    if not isinstance(out, str | os.PathLike | None) or out == "":
        raise UsageError(f"out must be the path of a folder, not {out!r}.")
    with _joining(membership, values, sink):
        settings = resolve(values | {"env": env}, sink)
    if settings.run.wandb:
        require_extra("wandb", "wandb")
    processes = joining.current()
    with processes.watched(), contextlib.ExitStack() as stack:
        processes.require_same(settings.to_dict() | versions.installed())
        paths = processes.on_first(lambda: [str(folder.path) for folder in unused(out, settings.run.env)])
        with processes.together():
            job = _job_to_train(settings, stack, sink, compiles=traces)
            init_from.attach(job, sink)
            sink.phase("compiling")
            if traces:
                job.trace()
            with blaming(type(job.algorithm)):
                privileged.require_unread(job.algorithm)
        yield job, list(map(RunFolder, paths))


def _job_to_train(settings: Settings, stack: contextlib.ExitStack, sink: Sink, compiles: bool) -> Job:
    """If lanes have to be checked and this `compiles`, the step does so meanwhile."""
    job = stack.enter_context(launch.create(settings, joining.current(), sink))
    if not job.doubts_lanes(*["step"] if compiles else []):
        return job
    sink.warning("lanes", _WRONG_LANES)
    return stack.enter_context(launch.create(settings.with_run(lanes=False), joining.current(), sink))


def train_new(folder: RunFolder, job: Job, sinks: Broadcast) -> Result:
    with contextlib.ExitStack() as stack:
        claim(folder, job.processes, stack, is_new=True)
        return train_in(folder, job, None, sinks)


def claim(folder: RunFolder, processes: Processes, stack: contextlib.ExitStack, is_new: bool) -> None:
    """Keeps other runs out of the folder until `stack` closes."""
    processes.on_first(lambda: stack.enter_context(folder.claimed()))
    if is_new:
        processes.on_first(folder.require_empty)


@caller_state.borrowed()
def dry_run(env: UserObject, given: Mapping[str, Any], sink: Sink) -> dict[str, Any]:
    """The settings that `start` would use. A named environment is not loaded."""
    values = over_their_file(given)
    values.pop("out", None)
    Membership.take_from(values)
    return resolve(values | {"env": env}, sink).to_dict()


@caller_state.borrowed()
def resume(run_dir: PathLike, env: UserObject, given: Mapping[str, Any], sinks: Broadcast) -> Result:
    folder = RunFolder.existing(run_dir)
    changes = dict(given)
    membership = Membership.take_from(changes)
    settings = settings_to_resume(values_to_resume(folder, changes), env, membership, sinks)
    processes = joining.current()
    with processes.watched(), contextlib.ExitStack() as stack:
        claim(folder, processes, stack, is_new=False)
        job = job_to_resume(settings, stack, sinks)
        return train_in(folder, job, stored_state(folder, job, sinks), sinks)


def values_to_resume(folder: RunFolder, changes: Mapping[str, Any]) -> dict[str, Any]:
    if changes.get("seeds_at_once") is not None:
        raise UsageError(f"seeds_at_once is for a folder of seeds, and {folder.path} is one run.")
    values = folder.read_settings(changes, may_change=RESUMABLE)
    if (
        changes.get("steps") is not None
        and changes.get("checkpoint_every") is None
        and schedule.is_default_interval(folder.stored_settings())
    ):
        values["checkpoint_every"] = schedule.default_interval(RunConfig.pick(values).steps)
    return values


def settings_to_resume(
    values: Mapping[str, Any], env: UserObject, membership: Membership, sink: Sink
) -> Settings:
    with _joining(membership, values, sink):
        return restore(values, env)


def job_to_resume(settings: Settings, stack: contextlib.ExitStack, sink: Sink) -> Job:
    processes = joining.current()
    with processes.together():
        job = _job_to_train(settings, stack, sink, compiles=False)
        settings.algorithm.require_divisible(job.layout(job.mesh.size))
    return job


def stored_state(folder: RunFolder, job: Job, sink: Sink) -> State | None:
    """Of the newest intact checkpoint in a claimed folder. With None, the run starts from the beginning."""
    settings, processes = job.settings, job.processes
    with processes.together():
        checkpoint = folder.checkpoints.newest(sink)
        if checkpoint is None and folder.read_summary().get("env_steps"):
            raise UsageError(f"The run's checkpoints are missing from {folder.checkpoints.folder}.")
        if checkpoint is not None:
            _stored_learner(job, checkpoint, sink)
        else:
            init_from.attach(job, sink)
        sources.warn_of_changes(folder.path, job.sources, sink)
    loaded = {"the checkpoint": checkpoint and store.digest(checkpoint.leaves)}
    processes.require_same(settings.to_dict() | versions.installed() | loaded)
    if checkpoint is None:
        return None
    state = store.rebuild(job.template, checkpoint.leaves)
    if int(state.counters.updates) > settings.total_updates:
        raise UsageError(f"steps is {settings.run.steps:,}, but the run has already taken more.")
    processes.on_first(lambda: folder.checkpoints.set_aside_after(int(state.counters.env_steps)))
    return state


@contextlib.contextmanager
def newest(
    run_dir: PathLike, env: UserObject, changes: Mapping[str, Any], sink: Sink
) -> Iterator[tuple[Job, State]]:
    """A run's job, and the replicated state of its newest intact checkpoint."""
    folder = RunFolder.existing(run_dir)
    values = folder.read_settings(changes, may_change=FOR_EVALUATION) | {"run_evals": True}
    with launch.reopen(values, env, sink) as job:
        state = _stored_learner(job, folder.checkpoints.require_newest(sink), sink)
        sources.warn_of_changes(folder.path, job.sources, sink)
        yield job, state


def _stored_learner(job: Job, checkpoint: Checkpoint, sink: Sink) -> State:
    """A checkpoint's replicated state, if today's code makes the same policy of it."""
    state, config = store.rebuild(job.template.replicated, checkpoint.leaves), job.settings.algorithm
    code = [job.settings.run.algo, *(getattr(config, name) for name in parts_of(type(config)))]
    job.witness.require_same(state.learner, checkpoint.path, user_files.behind(code), sink)
    return state


def train_in(folder: RunFolder, job: Job, state: State | None, sinks: Broadcast) -> Result:
    """Trains in a claimed folder, from `state` or from the start, and explains a fault before raising it."""
    (outcome,) = train_together([Start(folder, job, state, sinks)])
    if isinstance(outcome, TrainingFault):
        raise outcome
    return outcome


def train_together(starts: Sequence[Start], rations_saving: bool = False) -> list[Result | TrainingFault]:
    """One run, or several seeds whose jobs share a program. Faults are explained once all have ended."""
    first = starts[0].job
    stopper = first.processes.stopper(first.mesh, first.watchdog)
    with contextlib.ExitStack() as stack:
        for start in reversed(starts):  # so that they close in order
            stack.enter_context(contextlib.closing(start.sinks))
        runs = []
        for start in starts:
            folder, job, state, sinks, _ = start
            info = _begin(start)
            diagnoses = stack.enter_context(contextlib.closing(Diagnoses(job, folder, sinks)))
            with job.processes.together():
                sinks.open(info, job.processes.is_first)
            sinks.phase("compiling")
            runs.append(loop.Run(job, folder, state, diagnoses, sinks, stopper))
        loop.train(runs, rations_saving)
        return [_outcome(run, start.folder) for run, start in zip(runs, starts, strict=True)]


def _begin(start: Start) -> RunInfo:
    """Writes what the run is about to train with."""
    folder, job, state, _, more = start
    settings, processes = job.settings, job.processes
    facts = {"spec": job.algorithm.spec._asdict(), "lanes": job.uses_lanes, **more}
    facts["env_config"] = tables.as_json(job.loaded.config or {})
    facts["hardware"] = setups.hardware(job.mesh, job.seeds_at_once)

    def write() -> None:
        earlier = folder.read_summary().get("code_digests", []) if state else []
        if not earlier or state is None or int(state.counters.updates) < settings.total_updates:
            facts["code_digests"] = list(dict.fromkeys([*earlier, job.code_digest]))
        if folder.config.exists():
            setups.keep(folder, int(state.counters.updates) if state else 0)
        folder.begin(settings.to_dict(), facts)
        sources.record(folder.path, job.sources)
        trust.remember(folder.path, folder.stored_settings())

    processes.on_first(folder.writing()(write))
    processes.connect(job.mesh)
    return RunInfo(
        description=job.describe(is_resumed=state is not None),
        run_dir=folder.path,
        settings=settings.to_dict(),
        env_steps=int(state.counters.env_steps) if state else 0,
        total_steps=settings.total_updates * job.algorithm.steps_per_update,
        notes=(*job.loaded.notes, *processes.notes()),
        render=functools.partial(rendering.draw, job),
    )


def _outcome(run: loop.Run, folder: RunFolder) -> Result | TrainingFault:
    if isinstance(run.fault, NoLegalAction):
        return TrainingFault(str(run.fault), diagnosis=str(run.fault))
    run.diagnoses.finish()
    if run.fault is not None:
        incident = run.fault.incident
        diagnosis = explain.in_training(run.job, incident, run.sink)
        return TrainingFault(f"{incident.message}\n\n{diagnosis}", incident.path, diagnosis)
    state = buffers.given_back(run.state, buffers.of(run.job.template))
    return Result(run.job.policy(state), state, run.history.latest("eval/episodes"), folder.path)


def _joining(
    membership: Membership, values: Mapping[str, Any], sink: Sink
) -> contextlib.AbstractContextManager[None]:
    if membership != Membership():
        sink.phase("waiting for the other processes")
    return membership.joining(RunConfig.pick(values).stall_timeout)
