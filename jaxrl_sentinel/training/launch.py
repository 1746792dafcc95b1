"""Makes the job that a run's settings describe."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.config import RolloutConfig
from jaxrl_sentinel.envs import lanes
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites.base import Request
from jaxrl_sentinel.training import devices, programs
from jaxrl_sentinel.training.host.job import HostJob
from jaxrl_sentinel.training.job import DeviceJob, Job, blaming
from jaxrl_sentinel.training.processes import joining, watchdog
from jaxrl_sentinel.training.processes.single import Processes
from jaxrl_sentinel.training.settings import memory
from jaxrl_sentinel.training.settings.run import Settings
from jaxrl_sentinel.training.sinks.base import Sink


@contextlib.contextmanager
def create(settings: Settings, env: Any, processes: Processes, sink: Sink) -> Iterator[Job]:
    """`env` is a Python object to use in place of the one that the settings name, or else a name or None."""
    if env is None or isinstance(env, str):
        env = settings.run.env
        if env.startswith("<"):
            user_code.obtain("env", env)  # which says why it cannot
    sink.phase("loading the environment")
    devices.enable_compilation_cache()
    # With JAX's own checks left on, a quarantined NaN would raise before the loop could see it.
    with settings.algorithm.precision(), jax.debug_nans(False), jax.debug_infs(False):
        with programs.collector_paused():
            job = (_on_host if settings.suite.on_host else _on_device)(settings, env, processes, sink)
            memory.require_room(job)
        yield job


def settings_again(values: Mapping[str, Any], env: Any) -> Settings:
    """An earlier run's settings, with its devices chosen. A name for `env` replaces the stored one."""
    settings = Settings.parse({**values, "env": user_code.absolute(env)} if isinstance(env, str) else values)
    devices.choose(settings.run.devices, settings.suite.on_host)  # before the environment's code starts JAX
    return settings


def reopen(values: Mapping[str, Any], env: Any, sink: Sink) -> contextlib.AbstractContextManager[Job]:
    """The job of an earlier run, for evaluating it or replaying an incident."""
    settings = settings_again(values, env)
    return create(settings, env, joining.current(), sink)


def _on_device(settings: Settings, env: Any, processes: Processes, sink: Sink) -> Job:
    loaded = _load(settings, env, processes)
    checked = _with_lanes(CheckedEnv.of(loaded, settings.algorithm.dtype), settings.run.lanes, sink)
    return DeviceJob(settings, loaded, _algorithm(settings, checked), processes)


def _on_host(settings: Settings, env: Any, processes: Processes, sink: Sink) -> Job:
    config = settings.algorithm
    if not isinstance(config, RolloutConfig):
        raise UsageError(f"To run on the host, {settings.algorithm_class.__name__} needs an unroll_length.")
    if settings.run.lanes:
        raise UsageError("lanes is a setting of environments that run in JAX, and these run on the host.")
    if config.num_envs % processes.count:
        raise UsageError(
            f"num_envs ({config.num_envs}) must be divisible by the {processes.count} processes."
        )
    load = functools.partial(_load, settings, env, processes)
    task = watchdog.watched(load, settings.run.stall_timeout, "the actor", watchdog.STARTING)
    return HostJob(settings, task, _algorithm(settings, task.spec), processes)


def _load(settings: Settings, env: Any, processes: Processes) -> Any:
    config = settings.algorithm
    with user_code.blamed(f"Making {user_code.label(env)}"):
        return settings.suite.load(
            env, Request(settings.run.episode_length, config.num_envs, config.dtype, processes.count)
        )


def _algorithm(settings: Settings, env: Any) -> Algorithm:
    with blaming(settings.algorithm_class):
        config = settings.algorithm.with_own_code()
        return settings.algorithm_class(env, config, settings.run.episode_length or 1000)


def _with_lanes(env: CheckedEnv, wanted: bool | None, sink: Sink) -> CheckedEnv:
    """With `wanted` None, the environment's own `vmap` decides."""
    if not (env.vmap is lanes.vmap if wanted is None else wanted):
        return env.batched_by(jax.vmap) if env.vmap is lanes.vmap else env
    if lanes.supports(env.traced_step.jaxpr):
        return env.batched_by(lanes.vmap)
    reason = "the environment's step has a side effect, such as jax.debug.print, or uses a mutable reference"
    if wanted:
        raise UsageError(f"Lanes cannot be used, because {reason}.")
    sink.warning(
        "lanes", f"Lanes are off, so the physics is slower: {reason}. --no-lanes hides this warning."
    )
    return env.batched_by(jax.vmap)
