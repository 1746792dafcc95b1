import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_sentinel import doctor, installation
from jaxrl_sentinel.cli.main import main
from tests.runs import strict
from tests.toys import on_replica


def examine(capsys):
    status = main(["doctor", "--json"])
    return status, {check["name"]: check for check in strict(capsys.readouterr().out)["checks"]}


def test_a_sound_machine_passes(capsys, monkeypatch):
    monkeypatch.setattr(installation, "_SECONDS", 600)
    monkeypatch.setattr(installation, "_LIBRARIES", ("gymnasium", "envpool", "brax"))  # the rest are `long`
    status, checks = examine(capsys)
    assert status == 0, checks
    passed = ("matmul", "scatter", "collectives", "envpool", "gymnasium")
    assert {checks[name]["status"] for name in passed} == {"ok"}


@pytest.mark.long
def test_gymnax_jumanji_and_pgx_take_a_step(monkeypatch):
    monkeypatch.setattr(installation, "_SECONDS", 600)
    monkeypatch.setattr(installation, "_LIBRARIES", ("gymnax", "jumanji", "pgx"))
    with installation.simulators_started() as findings:
        assert [finding.detail for finding in findings] == ["resets and steps"] * 3


def test_a_broken_install_is_reported_without_a_traceback(tmp_path):
    (tmp_path / "flax.py").write_text("raise RuntimeError('half installed')")
    command = [sys.executable, "-m", "jaxrl_sentinel", "doctor"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 3 and "half installed" in done.stdout and "Traceback" not in done.stderr


def wrong_product(a, b):
    return jnp.matmul(a, b).at[7, 7].add(0.01)


def nan_convolution(x, kernel, convolve=doctor.convolve):
    return convolve(x, kernel).at[1, 2, 3, 4].set(jnp.nan)


def wrong_sum(row, exchange=doctor.exchange):
    return exchange(row) | {"psum": exchange(row)["psum"] + on_replica(2)}


def wrong_copy(array, device):
    return jax.device_put(array ^ (device.id == 3), device)


@pytest.mark.parametrize(
    ("module", "name", "fault", "check", "detail"),
    [
        (doctor, "multiply", wrong_product, "matmul", "is off by 0.0004"),
        (doctor, "convolve", nan_convolution, "convolution", "is off by nan"),
        (doctor, "exchange", wrong_sum, "collectives", "psum is wrong on {devices[2]}"),
        (doctor, "send", wrong_copy, "copies", "{devices[0]} to {devices[3]}"),
        (doctor, "send", None, "copies", "TypeError"),
    ],
)
def test_a_planted_wrong_result_fails_with_a_remedy(monkeypatch, capsys, module, name, fault, check, detail):
    monkeypatch.setattr(installation, "_LIBRARIES", ())
    monkeypatch.setattr(module, name, fault)
    status, checks = examine(capsys)
    assert status == 3 and [name for name in checks if checks[name]["status"] == "fail"] == [check]
    assert detail.format(devices=jax.devices()) in checks[check]["detail"] and checks[check]["remedy"]


def add_in_any_order(values, slots, seeds=itertools.count()):  # noqa: B008
    """As a GPU's atomic adds do."""

    def add(values, slots):
        order, sums = np.random.default_rng(next(seeds)).permutation(len(values)), np.zeros(256, np.float32)
        np.add.at(sums, np.asarray(slots)[order], np.asarray(values)[order])
        return sums

    return jax.pure_callback(add, jax.ShapeDtypeStruct((256,), np.float32), values, slots)


@pytest.mark.parametrize(
    ("promised", "status", "remedy"),
    [(False, "warn", "XLA_FLAGS=--xla_gpu_deterministic_ops=true"), (True, "fail", "Do not train")],
)
def test_a_scatter_that_varies_fails_only_where_it_must_not(monkeypatch, promised, status, remedy):
    monkeypatch.setattr(doctor, "add_at", add_in_any_order)
    monkeypatch.setattr(doctor, "is_deterministic", lambda _: promised)
    verdict = doctor.scatter(jax.devices()[:1])
    assert verdict[:2] == (status, f"the same scatter-add varies between repeats on {jax.devices()[0]}")
    assert remedy in verdict[2]


def test_a_scatter_that_loses_values_fails_even_on_a_gpu(monkeypatch):
    monkeypatch.setattr(doctor, "add_at", lambda values, slots: jnp.zeros(256).at[slots].set(values))
    monkeypatch.setattr(doctor, "is_deterministic", lambda _: False)
    status, detail, _ = doctor.scatter(jax.devices()[:1])
    assert status == "fail" and "is off by" in detail


def test_reduced_matmul_precision_is_measured(monkeypatch):
    monkeypatch.setattr(jnp, "matmul", lambda a, b: jax.lax.reduce_precision(a, 8, 10) @ b)
    assert doctor.precision(jax.devices())[:2] == (
        "warn",
        "a default matmul keeps 10 of float32's 23 bits (TF32)",
    )


def test_known_bad_combinations():
    sound = {
        "jax": "0.10.2",
        "jaxlib": "0.10.2",
        "brax": "0.14.2",
        "mujoco": "3.17.0",
        "mujoco-mjx": "3.17.0",
    }
    assert not list(installation.conflicts(sound))
    assert not list(installation.conflicts(sound | {"mujoco": "4.2.0", "mujoco-mjx": "4.2.0"}))
    assert "must match" in next(installation.conflicts(sound | {"jaxlib": "0.9.2"}))
