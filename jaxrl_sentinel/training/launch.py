"""Makes the job that a run's settings describe."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax

from jaxrl_sentinel.algorithms import apg, ppo, vtrace
from jaxrl_sentinel.envs import brax, playground, user_code
from jaxrl_sentinel.envs.host.envpool import EnvPoolTask
from jaxrl_sentinel.envs.host.pool import Task
from jaxrl_sentinel.errors import UsageError, missing_extra
from jaxrl_sentinel.training import devices, liveness, memory, programs
from jaxrl_sentinel.training.host.job import HostJob
from jaxrl_sentinel.training.job import DeviceJob, Job
from jaxrl_sentinel.training.observer import Observer
from jaxrl_sentinel.training.run_folder import RunFolder
from jaxrl_sentinel.training.settings import Settings

_ALGORITHMS: dict[str, Any] = {"ppo": ppo.PPO, "apg": apg.APG, "vtrace": vtrace.VTrace}


def precision(settings: Settings) -> contextlib.AbstractContextManager[Any]:
    return jax.enable_x64(True) if settings.float64 else contextlib.nullcontext()


@contextlib.contextmanager
def create(settings: Settings, env: Any, observer: Observer) -> Iterator[Job]:
    """`env`, unless None, is a Python object to use in place of the one that the settings name."""
    run = settings.run
    if env is None and run.env.startswith("<"):
        user_code.obtain("env", run.env)  # which says why it cannot
    observer.phase("loading the environment")
    devices.choose(run.devices, run.on_host)  # before the environment's code starts JAX
    devices.enable_compilation_cache()
    # With JAX's own checks left on, a quarantined NaN would raise before the loop could see it.
    with precision(settings), jax.debug_nans(False), jax.debug_infs(False):
        with programs.collector_paused():
            job = (_on_host if run.on_host else _on_device)(settings, run.env if env is None else env)
            memory.require_room(job)
        yield job


def reopen(
    folder: RunFolder, env: Any, observer: Observer, **changes: Any
) -> contextlib.AbstractContextManager[Job]:
    """The job of an earlier run. An `env` that is given replaces the one that the run names."""
    named = isinstance(env, str)
    settings = folder.read_settings(env=user_code.absolute(env) if named else None, **changes)
    return create(settings, None if named else env, observer)


def _on_device(settings: Settings, env: Any) -> Job:
    run, dtype = settings.run, "float64" if settings.float64 else "float32"
    options = brax.Options(run.solver_iterations, run.randomization_fn, dtype)
    loaded = brax.load(env, run.backend, options) if run.library == "brax" else playground.load(env, options)
    algorithm = _ALGORITHMS[run.algo](loaded, settings.algorithm, run.episode_length or 1000)
    return DeviceJob(settings, algorithm, algorithm.envs)


def _on_host(settings: Settings, env: Any) -> Job:
    run = settings.run
    for name, size in {"num_envs": settings.algorithm.num_envs, "env_batch_size": run.env_batch_size}.items():
        if (size or 0) % jax.process_count():
            raise UsageError(f"{name} ({size}) must be divisible by the {jax.process_count()} processes.")
    if run.library == "envpool":
        task: Task = EnvPoolTask(
            env, run.episode_length, (run.env_batch_size or 0) // jax.process_count() or None
        )
    else:
        try:
            from jaxrl_sentinel.envs.host.gymnasium import GymnasiumTask
        except ImportError as error:
            raise missing_extra("gymnasium", error) from error
        make = functools.partial(GymnasiumTask, env, run.episode_length, bool(run.subprocesses))
        task = liveness.watched(make, run.stall_timeout, "the actor", liveness.STARTING)
    return HostJob(settings, _ALGORITHMS[run.algo](task.spec, settings.algorithm), task)
