"""Whether a replay gave the recorded update, and who is blamed if not.

A callback that counts its calls stands in for a kernel that does not repeat.
"""

import collections
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.faults import explain
from jaxrl_sentinel.training.jobs.base import Job
from tests.runs import incident
from tests.toys import flip_bit
from tests.user_algorithms import Kinked, Reinforce, Target

pytestmark = pytest.mark.usefixtures("quick_compiles")

BRIEF = {"devices": 2, "num_envs": 8, "unroll_length": 4, "steps": 32, "num_evals": 1, "run_evals": False}
FLAG = "XLA_FLAGS=--xla_gpu_deterministic_ops=true"


def with_kernel(kernel):
    """Adds `kernel(replica, call)` to the averaged gradient. Each replica counts its calls from 0."""
    calls = collections.Counter()

    def counted(replica):
        calls[int(replica)] += 1
        return np.float32(kernel(int(replica), calls[int(replica)] - 1))

    class Unsteady(Reinforce):
        def average(self, gradient):
            shape = jax.ShapeDtypeStruct((), np.float32)
            noise = jax.pure_callback(counted, shape, jax.lax.axis_index(js.AXIS))
            return super().average(gradient) + jnp.log(1 + noise)  # the unsteady log

    return Unsteady


def halt(algorithm, folder, **changes):
    with pytest.raises(js.TrainingFault) as caught:
        js.train(Target, algorithm, out=folder, **BRIEF | changes)
    report = incident(folder)
    assert report["diagnosis"] == caught.value.diagnosis
    return report["replay"], report["diagnosis"]


def explained(algorithm, folder):
    text = explain.later(folder, Target, {"algo": algorithm}, js.Sink())[1]
    return incident(folder)["replay"], text


def amend(folder, change):
    report = incident(folder)
    change(report)
    (folder / "incidents" / "1" / "report.json").write_text(json.dumps(report))


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "is_deterministic", lambda _: False)


def test_a_replay_that_repeats_is_exact_unless_there_is_no_record(tmp_path, on_a_gpu):
    replay, text = halt(Kinked, tmp_path)
    assert (replay["exact"], replay["recurs"], replay["suspect"]) == (True, True, "program")
    assert "# the kink" in text and "The replay was exact" in text and FLAG not in text
    amend(tmp_path, lambda report: report.pop("recorded"))
    replay, text = explained(Kinked, tmp_path)
    assert replay["exact"] is None and "# the kink" in text and "may be inexact" in text


def test_a_nan_that_comes_and_goes_is_found_and_the_replay_called_inexact(tmp_path):
    replay, text = halt(with_kernel(lambda _, call: -2 if call in (0, 2) or call > 4 else 0), tmp_path)
    assert (replay["exact"], replay["repeats"], replay["recurs"]) == (False, False, True)
    assert "# the unsteady log" in text and "differs from the recorded update in the learner" in text
    assert FLAG in text


ONCE = {
    "nan": lambda replica, call: -2 * (call == 0),
    "divergence": lambda replica, call: 1e-3 * (call == 0) * replica,
}


@pytest.mark.parametrize("fault", ONCE)
def test_the_machine_is_not_blamed_if_the_update_does_not_repeat(tmp_path, fault):
    replay, text = halt(with_kernel(lambda replica, call: ONCE[fault](replica, call) + 1e-4 * call), tmp_path)
    assert [replay[key] for key in ("recurs", "exact", "repeats", "suspect")] == [False, False, False, None]
    assert "suspect the machine" not in text and "does not repeat" in text and FLAG in text


@pytest.mark.parametrize("fault", ONCE)
def test_a_fault_that_came_once_is_blamed_on_the_machine_but_not_on_a_gpu(tmp_path, fault):
    algorithm = with_kernel(ONCE[fault])
    replay, text = halt(algorithm, tmp_path)
    assert (replay["repeats"], replay["suspect"]) == (True, "machine")
    assert replay["replicas"] == [1] * (fault == "divergence")
    assert "suspect the machine" in text and "The replay was inexact" in text and FLAG not in text

    amend(tmp_path, lambda report: report["recorded"]["setup"].update(deterministic=False))
    replay, text = explained(algorithm, tmp_path)
    assert (replay["deterministic"], replay["suspect"]) == (False, None)
    assert "suspect the machine" not in text and "need not repeat" in text and FLAG in text


def test_a_replay_on_fewer_devices_says_nothing_of_the_machine(tmp_path, monkeypatch):
    algorithm = with_kernel(lambda replica, call: 1e-3 * replica)
    assert halt(algorithm, tmp_path)[0]["suspect"] == "program"
    monkeypatch.setattr(devices, "up_to", lambda _: 1)
    replay, text = explained(algorithm, tmp_path)
    assert (replay["suspect"], replay["changes"]) == (None, ["devices was 2, and is 1"])
    assert "suspect the machine" not in text and "devices was 2, and is 1" in text


def test_a_bit_that_flips_between_updates_is_traced_without_an_exact_replay(tmp_path, monkeypatch, on_a_gpu):
    step, pending = Job.step, [True]

    def faulty(job, state, batch):
        result, update = step(job, state, batch)
        if pending and pending.pop():
            result.learner["mean"] = flip_bit(result.learner["mean"], replica=1)
        return result, update

    monkeypatch.setattr(Job, "step", faulty)
    replay, text = halt(with_kernel(lambda _, call: 1e-3 * call), tmp_path)
    assert (replay["exact"], replay["suspect"], replay["replicas"]) == (False, "machine", [1])
    assert "changed after it was checked, so suspect the machine: replica 1" in text
