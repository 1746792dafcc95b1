"""Starting, resuming and evaluating runs."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxrl_sentinel.algorithms.agent import Policy
from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.envs import user_code
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training import (
    cluster,
    config_file,
    devices,
    explain,
    launch,
    liveness,
    loop,
    store,
    versions,
)
from jaxrl_sentinel.training.cluster import Membership
from jaxrl_sentinel.training.incidents import TrainingFault
from jaxrl_sentinel.training.job import Job
from jaxrl_sentinel.training.observer import Observer, ProgressFn
from jaxrl_sentinel.training.recovery import Halted
from jaxrl_sentinel.training.run_folder import RunFolder
from jaxrl_sentinel.training.settings import OWN_PARTS, RESUMABLE, Settings, resolve

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Result:
    policy: Policy = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    metrics: dict[str, Any]
    """The last row of `metrics.jsonl`, which holds the final evaluation."""
    run_dir: Path


def train(
    env: Any, algo: str | None = None, progress_fn: ProgressFn | None = None, **settings: Any
) -> Result:
    """Trains a policy, auditing every update.

    Args:
        env: a name, "module:attr" or "file.py:attr"; or an environment, its class, or a factory. It is
            Brax's unless `library` is "envpool", "gymnasium" or "playground".
        algo: "ppo", which is the default, "apg" or "vtrace".
        progress_fn: called as `progress_fn(env_steps, metrics)` after each evaluation.
        **settings: the command line's flags, with underscores: `steps="10M"`, `out="runs/a"`, and so on.

    Raises:
        ValueError: the input is bad. Nothing was written.
        TrainingFault: an update was not finite, or replicas diverged. The message holds the diagnosis.
        TrainingStalled: an environment raised, or something made no progress for `stall_timeout` seconds.
    """
    return start(env, settings | {"algo": algo}, Observer(progress_fn))


def resume(
    run_dir: PathLike, env: Any = None, progress_fn: ProgressFn | None = None, **settings: Any
) -> Result:
    """Continues a run from its newest intact checkpoint, exactly as if it had never stopped.

    `env` is needed only if `train` was given a Python object, or the environment's file has moved.
    The same goes for `network`, `optimizer` and `randomization_fn`.
    `settings` may raise `steps`, or change the devices, processes, checkpoints or handling of faults.
    """
    return restart(run_dir, env, settings, Observer(progress_fn))


def start(env: Any, given: Mapping[str, Any], observer: Observer) -> Result:
    values = {name: value for name, value in given.items() if value is not None}
    if (config := values.pop("config", None)) is not None:
        values = config_file.read(Path(config).expanduser()) | values
    out, membership = values.pop("out", None), Membership.take_from(values)
    if not isinstance(out, str | os.PathLike | None) or out == "":
        raise UsageError(f"out must be the path of a folder, not {out!r}.")
    values["env"] = env if isinstance(env, str) else user_code.stand_in(env)
    _join(membership, Settings.parse(values), observer)
    with liveness.peers_watched(), contextlib.ExitStack() as stack:
        with cluster.together():
            settings = resolve(values)
        cluster.require_same(settings.to_dict() | versions.installed())
        folder = RunFolder(cluster.lead(lambda: str(RunFolder.unused(out, settings.run.env).path)))
        with cluster.together():
            job = stack.enter_context(
                launch.create(settings, None if isinstance(env, str) else env, observer)
            )
            observer.phase("compiling")
            job.trace()
        cluster.lead(lambda: stack.enter_context(folder.claimed()))
        cluster.lead(folder.require_empty)
        return run(job, folder, None, observer)


def restart(run_dir: PathLike, env: Any, given: Mapping[str, Any], observer: Observer) -> Result:
    changes = dict(given)
    membership = Membership.take_from(changes)
    if fixed := sorted(set(changes) - {*RESUMABLE, *OWN_PARTS}):
        raise UsageError(f"{', '.join(fixed)} cannot change on resuming. These can: {', '.join(RESUMABLE)}.")
    folder = RunFolder.existing(run_dir)
    _join(membership, folder.read_settings(**changes), observer)
    with liveness.peers_watched(), contextlib.ExitStack() as stack:
        cluster.lead(lambda: stack.enter_context(folder.claimed()))
        with cluster.together():
            job = stack.enter_context(launch.reopen(folder, env, observer, **changes))
            job.settings.algorithm.require_divisible(job.mesh.size, job.settings.run.on_host)
            leaves = folder.checkpoints.newest(observer.warn)
            if leaves is None and folder.read_summary().get("env_steps"):
                raise UsageError(f"The run's checkpoints are missing from {folder.checkpoints.folder}.")
        loaded = {"the checkpoint": leaves and store.digest(leaves)}
        cluster.require_same(job.settings.to_dict() | versions.installed() | loaded)
        state = None if leaves is None else store.rebuild(job.template, leaves)
        if state is not None:
            if int(state.counters.updates) > job.settings.total_updates:
                raise UsageError(f"steps is {job.settings.run.steps:,}, but the run has already taken more.")
            cluster.lead(lambda: folder.checkpoints.set_aside_after(int(state.counters.env_steps)))
        return run(job, folder, state, observer)


@contextlib.contextmanager
def newest(run_dir: PathLike, env: Any, observer: Observer, **changes: Any) -> Iterator[tuple[Job, State]]:
    """A run's job, and the replicated state of its newest intact checkpoint."""
    folder = RunFolder.existing(run_dir)
    with launch.reopen(folder, env, observer, **changes) as job:
        leaves = folder.checkpoints.require_newest(observer.warn)
        yield job, store.rebuild(job.template._replace(local=None), leaves)


def run(job: Job, folder: RunFolder, state: State | None, observer: Observer) -> Result:
    """Trains in a claimed folder, from `state` or from the start, and explains a fault before raising it."""
    settings = job.settings
    cluster.lead(folder.writing()(lambda: folder.begin(settings, job.algorithm.agent.spec)))
    cluster.connect(job.mesh)
    description = str(job) + ", with environments started afresh" * (settings.run.on_host and bool(state))
    total_steps = settings.total_updates * job.algorithm.steps_per_update
    observer.started(description, folder.path, int(state.counters.env_steps) if state else 0, total_steps)
    observer.phase("compiling")
    if state is None:  # several processes compile the step inside the loop, where a signal waits for all
        state = job.init() if cluster.several() else job.begin()
    try:
        state, metrics = loop.run(job, folder, state, observer)
    except Halted as halted:
        fault, incident = halted.fault, halted.incident
        observer.halted(f"{fault}\nThe last good state and the report are in {incident.path}")
        diagnosis = explain.after_halt(job, fault, incident, observer)
        raise TrainingFault(f"{fault}\n\n{diagnosis}", incident.path, diagnosis) from None
    return Result(job.algorithm.policy(jax.device_get(state.learner)), state, metrics, folder.path)


def _join(membership: Membership, settings: Settings, observer: Observer) -> None:
    if membership != Membership():
        observer.phase("waiting for the other processes")
        membership.join(settings.run.stall_timeout)
    devices.choose(settings.run.devices, settings.run.on_host)  # before anything else starts JAX
    cluster.connect()
