"""SLURM is a set of variables here, and `jax.distributed.initialize` a mock, so nothing is ever detected."""

import os
from unittest import mock

import jax
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.training.processes import slurm
from jaxrl_sentinel.training.processes.joining import Membership
from tests.user_algorithms import Reinforce, Target

FOUR = {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_ON_NODE": "4"}


@pytest.fixture(autouse=True)
def initialize():
    """It also undoes what the test did to the environment and to JAX's config."""
    preemption = jax.config.values["jax_enable_preemption_service"]
    others = {name: x for name, x in os.environ.items() if "SLURM" not in name and "VISIBLE" not in name}
    with mock.patch("jax.distributed.initialize") as mocked, mock.patch.dict(os.environ, others, clear=True):
        yield mocked
    jax.config.update("jax_enable_preemption_service", preemption)


def task(per_node, local, node=0):
    return {"SLURM_STEP_TASKS_PER_NODE": per_node, "SLURM_LOCALID": str(local), "SLURM_NODEID": str(node)}


def join(**membership):
    with Membership(**membership).joining(None):
        pass


LAYOUTS = {
    "a task for each node": (task("1(x2)", 0, node=1) | FOUR, [0, 1, 2, 3]),
    "a task for each GPU": (task("4(x2)", 2) | FOUR, [2]),
    "two tasks for four GPUs": (task("4(x2),2", 1, node=2) | FOUR, [2, 3]),
    "each is shown its one GPU": (task("4", 3) | {"CUDA_VISIBLE_DEVICES": "3"}, [0]),
    "each is shown its part of the node": (task("2", 1) | FOUR | {"CUDA_VISIBLE_DEVICES": "2,3"}, [0, 1]),
    "each is shown what it asked for": (
        task("2", 1) | FOUR | {"SLURM_GPUS_PER_TASK": "a100:4"},
        [0, 1, 2, 3],
    ),
    "each asked for one, and is shown all": (task("4", 3) | FOUR | {"SLURM_GPUS_PER_TASK": "1"}, [3]),
    "AMD's GPUs": (task("2", 1) | {"ROCR_VISIBLE_DEVICES": "0,1"}, [1]),
    "SLURM does not manage the GPUs": (task("1", 0), []),
    "the user chose": (task("1", 0) | FOUR | {"JAX_LOCAL_DEVICE_IDS": "2"}, None),
    "no SLURM": (FOUR, None),
}


@pytest.mark.parametrize(("variables", "gpus"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_task_gets_its_share_of_the_gpus(initialize, variables, gpus):
    os.environ.update(variables)
    join(detect_cluster=True)
    assert initialize.call_args.kwargs["local_device_ids"] == gpus


def test_flags_get_the_same_share_and_detect_nothing(initialize):
    os.environ.update(task("2", 1) | FOUR)
    with pytest.raises(ValueError, match="num_processes is 2, but JAX's CPU devices are in 1"):
        join(coordinator="127.0.0.1:1", num_processes=2, process_id=1)
    given = initialize.call_args.kwargs
    assert (given["local_device_ids"], given["cluster_detection_method"]) == ([2, 3], "deactivate")


def test_variables_that_contradict_each_other_are_named():
    os.environ.update(task("2", 0, node=1) | FOUR)
    with pytest.raises(ValueError, match="SLURM_STEP_TASKS_PER_NODE is '2', which has no task 0 on node 1"):
        join(detect_cluster=True)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ValueError("coordinator_address should be defined."), "found no cluster.*with srun"),
        (ConnectionError("no answer"), "Cannot join the other processes: no answer"),
    ],
)
def test_a_failed_detection_is_bad_input(initialize, error, message):
    initialize.side_effect = error
    with pytest.raises(ValueError, match=message):
        join(detect_cluster=True)


@pytest.mark.usefixtures("quick_compiles")
def test_tasks_that_were_not_joined_say_so(initialize, tmp_path, capsys):
    os.environ.update(task("4", 1) | {"SLURM_STEP_NUM_TASKS": "4"})
    js.train(Target, Reinforce, out=tmp_path, devices=1, steps=1, num_evals=1, run_evals=False)
    assert "SLURM started 4 tasks, and each trains alone" in capsys.readouterr().err
    initialize.assert_not_called()


def test_gpus_that_a_programs_own_initialize_left_out_are_named(monkeypatch):
    os.environ.update(task("1(x2)", 0) | FOUR)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert slurm.notes() == []
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    assert "pass local_device_ids=[0, 1, 2, 3]" in slurm.notes()[0]
