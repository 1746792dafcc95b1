"""The choice of devices, with stand-ins for accelerators."""

import types
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.jobs.inference import Inference
from tests.user_algorithms import Reinforce


class Gpu(NamedTuple):
    process_index: int
    id: int
    platform: str = "gpu"


def pretend(monkeypatch, *counts):
    """Each process has that many GPUs, and this is the first."""
    jax.devices()  # or `choose` would start JAX with as many CPU devices as it wants GPUs
    each = [[Gpu(process, i) for i in range(count)] for process, count in enumerate(counts)]
    monkeypatch.setattr(jax, "local_devices", lambda process=0: each[process])
    monkeypatch.setattr(jax, "process_count", lambda: len(each))
    return each


def acting_device(chosen):
    return devices.spare(types.SimpleNamespace(devices=chosen))


@pytest.mark.parametrize(("count", "learning"), [(2, 1), (3, 1), (4, 2), (6, 3), (8, 4)])
def test_an_actor_gets_an_accelerator_of_its_own_in_each_process(monkeypatch, count, learning):
    first, second = pretend(monkeypatch, count, count)
    chosen = devices.choose(None, leave_one=True)
    assert chosen == first[:learning] + second[:learning] and acting_device(chosen) == first[learning]
    assert devices.choose(None) == first + second


@pytest.mark.parametrize(("count", "asked", "acting"), [(1, None, 0), (8, 8, 0), (8, 7, 7)])
def test_an_actor_shares_only_if_none_is_left(monkeypatch, count, asked, acting):
    (gpus,) = pretend(monkeypatch, count)
    chosen = devices.choose(asked, leave_one=True)
    assert chosen == gpus[:asked] and acting_device(chosen) == gpus[acting]


@pytest.mark.usefixtures("quick_compiles")
def test_a_run_acts_on_the_device_that_the_learner_left(monkeypatch, tmp_path):
    for_the_learner, call, acted_on = devices._for_the_learner, Inference.__call__, set()

    def spy(self, weights, *others):
        acted_on.update(weights[0]["mean"].devices())
        return call(self, weights, *others)

    monkeypatch.setattr(devices, "_for_the_learner", lambda found: for_the_learner([Gpu(0, 0)] * len(found)))
    monkeypatch.setattr(Inference, "__call__", spy)
    sizes = {"num_envs": 4, "steps": 128, "num_evals": 1, "num_eval_envs": 1, "episode_length": 5}
    state = js.train("Pendulum-v1", Reinforce, library="gymnasium", out=tmp_path, **sizes).state
    assert state.learner["mean"].devices() == set(jax.devices()[:2]) and acted_on == {jax.devices()[2]}
    assert np.asarray(state.learner["mean"]).any()


def test_processes_with_unequal_devices_need_a_number_that_all_have(monkeypatch):
    first, second = pretend(monkeypatch, 4, 2)
    with pytest.raises(ValueError, match=r"between 2 and 4 devices.*Pass --devices 2"):
        devices.choose(None)
    with pytest.raises(ValueError, match=r"devices is 3, but JAX has 2 \(gpu\) in one of the processes"):
        devices.choose(3)
    assert devices.choose(2) == first[:2] + second


@pytest.mark.parametrize(
    ("flags", "deterministic"),
    [
        ("", False),
        (f"--xla_dump_to=/x {devices.DETERMINISM_FLAG}", True),
        ("--xla_gpu_deterministic_ops", True),
        (f"{devices.DETERMINISM_FLAG} --xla_gpu_deterministic_ops=false", False),
    ],
)
def test_a_gpu_is_deterministic_only_with_the_flag(monkeypatch, flags, deterministic):
    cpu = jax.devices()[0]
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert devices.is_deterministic(Gpu(0, 0)) == deterministic and devices.is_deterministic(cpu)
