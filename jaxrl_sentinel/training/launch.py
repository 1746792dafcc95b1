"""Makes the job that a run's settings describe."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxrl_sentinel import user_code, user_files
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.config import RolloutConfig
from jaxrl_sentinel.envs import lanes
from jaxrl_sentinel.envs.checked import CheckedEnv, Rules
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites.base import Loaded, Request
from jaxrl_sentinel.training import caller_state, devices
from jaxrl_sentinel.training.host.job import HostJob
from jaxrl_sentinel.training.job import DeviceJob, Job, blaming
from jaxrl_sentinel.training.processes import joining, watchdog
from jaxrl_sentinel.training.processes.single import Processes
from jaxrl_sentinel.training.settings import memory
from jaxrl_sentinel.training.settings.run import Settings
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage import code_digest, sources

_ON_DEVICE_ONLY = {
    "lanes": False,
    "action_repeat": 1,
    "resets": "fresh",
    "reset_every": None,
    "eval_env": None,
    "deterministic_eval": True,
}
"""Settings that environments on the host do not have, with the value that holds for them."""


@contextlib.contextmanager
def create(settings: Settings, env: Any, processes: Processes, sink: Sink) -> Iterator[Job]:
    """`env` is a Python object to use in place of the one that the settings name, or else a name or None."""
    if env is None or isinstance(env, str):
        env = _by_name("env", settings.run.env)
    sink.phase("loading the environment")
    if settings.algorithm.dtype == "float64" and jax.default_backend() == "tpu":
        raise UsageError(
            "float64 cannot be used on a TPU, which has no double precision. Use a GPU or a CPU."
        )
    matmuls = settings.run.matmul_precision or jax.config.values["jax_default_matmul_precision"]
    # With JAX's own checks left on, a quarantined NaN would raise before the loop could see it.
    with (
        settings.algorithm.precision(),
        jax.default_matmul_precision(matmuls),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        job = (_on_host if settings.suite.on_host else _on_device)(settings, env, processes, sink)
        memory.require_room(job)
        job.sources = sources.digests(
            user_files.behind(
                [env, getattr(job.loaded.env, "unwrapped", None), *job.loaded.code, *settings.own_code()]
            )
        )
        try:
            yield job
        finally:
            job.programs.release()


def settings_again(values: Mapping[str, Any], env: Any) -> Settings:
    """An earlier run's settings, with its devices chosen. A name for `env` replaces the stored one."""
    settings = Settings.parse({**values, "env": user_code.absolute(env)} if isinstance(env, str) else values)
    devices.choose(settings.run.devices, settings.suite.on_host)  # before the environment's code starts JAX
    return settings


@contextlib.contextmanager
def reopen(values: Mapping[str, Any], env: Any, sink: Sink) -> Iterator[Job]:
    """The job of an earlier run, for evaluating it or replaying an incident."""
    with caller_state.borrowed(), create(settings_again(values, env), env, joining.current(), sink) as job:
        yield job


def _on_device(settings: Settings, env: Any, processes: Processes, sink: Sink) -> Job:
    loaded, run = _load(settings, env, processes), settings.run
    own = {"episode_length": 1000, "action_repeat": 1} | loaded.settings
    settings = settings.with_run(**{name: x for name, x in own.items() if getattr(run, name) is None})
    if run.reset_every is not None and run.resets != "cached":
        raise UsageError("reset_every says when cached starts are replaced, so it needs resets to be cached.")
    rules = Rules(settings.run.action_repeat or 1, run.resets or "fresh", run.reset_every)

    def prepared(one: Loaded) -> CheckedEnv:
        return _with_lanes(CheckedEnv.of(one.env, settings.algorithm.dtype), run.lanes, sink).under(rules)

    for_evaluation = prepared(loaded)
    for_training = for_evaluation.under(rules._replace(keeps_steps=True))
    if run.eval_env is not None:
        for_evaluation = prepared(_load(settings, _by_name("eval_env", run.eval_env), processes))
        if for_evaluation.spec != for_training.spec:
            raise UsageError(
                f"eval_env has {for_evaluation.spec}, but the environment has {for_training.spec}."
            )
    return DeviceJob(settings, loaded, _algorithm(settings, for_training), processes, for_evaluation)


def _on_host(settings: Settings, env: Any, processes: Processes, sink: Sink) -> Job:
    config = settings.algorithm
    if not isinstance(config, RolloutConfig):
        raise UsageError(f"To run on the host, {settings.algorithm_class.__name__} needs an unroll_length.")
    for name, holds in _ON_DEVICE_ONLY.items():
        if getattr(settings.run, name) not in (None, holds):
            raise UsageError(
                f"{name} is a setting of environments that run in JAX, and these run on the host."
            )
    if config.num_envs % processes.count:
        raise UsageError(
            f"num_envs ({config.num_envs}) must be divisible by the {processes.count} processes."
        )
    load = functools.partial(_load, settings, env, processes)
    loaded = watchdog.watched(load, settings.run.stall_timeout, "the actor", watchdog.STARTING)
    job = HostJob(settings, loaded, _algorithm(settings, loaded.env.spec), processes)
    job.untraced = [] if isinstance(env, str) else [code_digest.of_object(env)]
    return job


def _by_name(setting: str, env: Any) -> Any:
    if isinstance(env, str) and env.startswith("<"):
        user_code.obtain(setting, env)  # which says why it cannot
    return env


def _load(settings: Settings, env: Any, processes: Processes) -> Loaded:
    run, config, algorithm = settings.run, settings.algorithm, settings.algorithm_class
    request = Request(
        episode_length=run.episode_length,
        num_envs=config.num_envs,
        dtype=config.dtype,
        processes=processes.count,
        algo=algorithm.name,
        differentiable=algorithm.differentiates_env,
        preset=run.preset,
        resets=run.resets or "fresh",
        action_repeat=run.action_repeat or 1,
    )
    with user_code.blamed(f"Making {user_code.label(env)}"):
        loaded = settings.suite.load(env, request)
    return loaded if isinstance(loaded, Loaded) else Loaded(loaded)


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
        "lanes", f"Lanes are off, so the physics is slower: {reason}. To hide this, train with --no-lanes."
    )
    return env.batched_by(jax.vmap)
