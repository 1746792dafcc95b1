"""What SLURM's environment variables say about this process: its fellow tasks, and its GPUs."""

import os
import re

import jax

from jaxrl_sentinel.errors import UsageError


def own_gpus() -> list[int] | None:
    """This task's GPUs, as `local_device_ids`. An empty list stands for all, and None leaves it to JAX.

    JAX would take the one GPU that has the task's number on its node. That wastes the others if the node has
    fewer tasks than GPUs, and names no GPU at all if SLURM shows each task only its own.
    """
    tasks = None if "JAX_LOCAL_DEVICE_IDS" in os.environ else _tasks_on_this_node()
    if tasks is None:
        return None
    visible = _visible_gpus()
    if not visible:
        return [] if tasks == 1 else None
    bound = visible < _count("SLURM_GPUS_ON_NODE") or visible <= _count("SLURM_GPUS_PER_TASK")
    if bound or visible < tasks:
        return list(range(visible))
    each = visible // tasks
    first = each * _count("SLURM_LOCALID")
    return list(range(first, first + each))


def notes() -> list[str]:
    """What SLURM gave, and the run does not use."""
    if jax.process_count() == 1:
        tasks = _count("SLURM_STEP_NUM_TASKS")
        alone = f"SLURM started {tasks} tasks, and each trains alone. To join them, pass --detect-cluster."
        return [alone] if tasks > 1 else []
    given, used = own_gpus() or [], jax.local_device_count()
    if jax.default_backend() != "gpu" or used >= len(given):
        return []
    return [
        f"SLURM gave this task {len(given)} GPUs, and JAX has {used}. "
        f"For all of them, pass local_device_ids={given} to jax.distributed.initialize."
    ]


def _tasks_on_this_node() -> int | None:
    """None unless `srun` started this process. The list has the form "2(x3),1"."""
    listed = os.getenv("SLURM_STEP_TASKS_PER_NODE")
    if not listed:
        return None
    runs, node = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed), _count("SLURM_NODEID")
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    if node >= len(counts) or _count("SLURM_LOCALID") >= counts[node]:
        raise UsageError(
            f"SLURM_STEP_TASKS_PER_NODE is {listed!r}, which has no task {_count('SLURM_LOCALID')} on node "
            f"{node}. To choose this process's GPUs yourself, set JAX_LOCAL_DEVICE_IDS."
        )
    return counts[node]


def _visible_gpus() -> int:
    listed = os.getenv("CUDA_VISIBLE_DEVICES") or os.getenv("ROCR_VISIBLE_DEVICES")
    return len(listed.split(",")) if listed else 0


def _count(variable: str) -> int:
    """0 if it is not set. A count of GPUs may have their model before it, as in "a100:2"."""
    found = re.search(r"\d+$", os.getenv(variable, ""))
    return int(found[0]) if found else 0
