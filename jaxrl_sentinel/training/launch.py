"""Makes the job that a run's settings describe."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxrl_sentinel import user_files
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training import caller_state
from jaxrl_sentinel.training.jobs import memory
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.processes import joining
from jaxrl_sentinel.training.processes.group import Processes
from jaxrl_sentinel.training.resolving import job_class, restore
from jaxrl_sentinel.training.settings.config import Settings
from jaxrl_sentinel.training.sinks.base import Sink


@contextlib.contextmanager
def jax_options(settings: Settings) -> Iterator[None]:
    """Within the block, JAX's options are those that the settings ask for."""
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
        yield


@contextlib.contextmanager
def create(settings: Settings, processes: Processes, sink: Sink) -> Iterator[Job]:
    """Within the block, `jax_options` hold."""
    sink.phase("loading the environment")
    with jax_options(settings):
        job = job_class(settings).load(settings, processes, sink)
        memory.require_room(job)
        made = settings.env, getattr(job.loaded.env, "unwrapped", None), *job.loaded.code
        job.sources = user_files.behind([*made, *settings.own_code()])
        try:
            with memory.explained(job):
                yield job
        finally:
            job.programs.close()


@contextlib.contextmanager
def reopen(stored: Mapping[str, Any], env: UserObject, sink: Sink) -> Iterator[Job]:
    """The job of an earlier run, for evaluating it or replaying an incident."""
    with caller_state.borrowed(), create(restore(stored, env), joining.current(), sink) as job:
        yield job
