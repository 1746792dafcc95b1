"""Refuses settings that cannot fit in memory, from shapes alone, and says what to lower if a run runs out."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training.jobs import buffers
from jaxrl_sentinel.training.jobs.base import Job, size_of

_EVALUATION = "evaluation: lower num_eval_envs"
_EXHAUSTED = re.compile(r"RESOURCE_EXHAUSTED.*|Out of memory.*")


def require_room(job: Job) -> None:
    """The estimate is a lower bound, so whatever is refused would have failed."""
    needs, room = _needs(job), _room(job.mesh, job.footprint().needs_host)
    total = sum(needs.values())
    if total > room:
        largest = max(needs, key=needs.__getitem__)
        where = " within the ulimit" if _within_ulimits() < 1.01 * room else ""
        raise UsageError(
            f"These settings need at least {total / 1e9:,.1f} GB of memory, and there are "
            f"{room / 1e9:,.1f} GB{where}. Most of it is for {largest}."
        )


def room_for_seeds(mesh: jax.sharding.Mesh) -> float:
    """Bytes. Some are left for evaluating, for replaying a fault, and for the process itself."""
    return 0.75 * _room(mesh, needs_host=False)


@contextlib.contextmanager
def explained(job: Job, evaluating: bool = False) -> Iterator[None]:
    """XLA says only how much it asked for, and not what to lower."""
    try:
        yield
    except UsageError:
        raise
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        said = _EXHAUSTED.search(str(error))
        if said is None:
            raise
        needs = {need: size for need, size in _needs(job).items() if need != _EVALUATION}
        largest = max(needs, key=needs.__getitem__)
        if evaluating:
            advice = f"It was needed for {_EVALUATION}. Most of the rest is for {largest}."
        elif job.seeds_at_once > 1:
            advice = f"They held {job.seeds_at_once} seeds: lower seeds_at_once."
        else:
            advice = f"Most of what can be counted is for {largest}. Scratch memory falls with num_envs."
        raise UsageError(f"The devices ran out of memory. {advice}\n{said[0]}") from error


def _needs(job: Job) -> dict[str, float]:
    run, config, spec = job.settings.run, job.algorithm.config, job.algorithm.spec
    observation = math.prod(spec.packed_shape) * np.dtype(spec.observation_dtype).itemsize
    buffer = size_of(buffers.of(job.template))
    environment, pending_steps, _ = job.footprint()
    pending = observation * pending_steps
    step, batch = config.batch_memory(observation, environment)
    return {
        # The last good state is kept beside the new one.
        "the networks: lower their hidden sizes": 2 * size_of(job.template.learner) * job.mesh.size,
        "the replay buffer: lower max_replay_size": buffer if job.overwrites_buffer else 3 * buffer,
        "the environments: lower num_envs": config.num_envs * (environment + pending),
        _EVALUATION: run.num_eval_envs * environment,
        batch: config.steps_per_update * step,
    }


def _room(
    mesh: jax.sharding.Mesh, needs_host: bool, limit_file: Path = Path("/sys/fs/cgroup/memory.max")
) -> float:
    """Over all processes, taking each to have what this one has."""
    accelerators = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", 0) * mesh.size
    if accelerators and not needs_host:
        return accelerators
    room = math.inf
    with contextlib.suppress(AttributeError, OSError, ValueError):  # not every system has these
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        room = min(room, int(limit_file.read_text()))
    return accelerators + min(room, _within_ulimits()) * jax.process_count()


def _within_ulimits() -> float:
    """What `ulimit -v` and `ulimit -d` leave, beyond what the process has mapped already."""
    with contextlib.suppress(ImportError, OSError):
        import resource

        pages = list(map(int, Path("/proc/self/statm").read_text().split()))
        used = {resource.RLIMIT_AS: pages[0], resource.RLIMIT_DATA: pages[5]}
        limits = {kind: resource.getrlimit(kind)[0] for kind in used}
        left = (
            x - used[kind] * resource.getpagesize()
            for kind, x in limits.items()
            if x != resource.RLIM_INFINITY
        )
        return max(min(left, default=math.inf), 0)
    return math.inf
