"""Every algorithm's step lowers for a TPU and for CUDA, at the accelerator presets. Nothing is run."""

import re
import sys

import jax
import pytest

from jaxrl_sentinel.algorithms import registry
from jaxrl_sentinel.training import devices, launch
from jaxrl_sentinel.training.devices import BATCH, REPLICATED, STATE
from jaxrl_sentinel.training.processes.group import Processes
from jaxrl_sentinel.training.resolving import resolve
from jaxrl_sentinel.training.sinks.base import Sink
from tests.toys import Point

pytestmark = pytest.mark.parametrize("platform", ["tpu", "cuda"])

ALGORITHMS = registry.shipped()


@pytest.fixture
def askers(platform, monkeypatch):
    """Has JAX claim to be on the platform, and collects the modules that asked."""
    modules = set()

    def default_backend():
        modules.add(sys._getframe(1).f_globals["__name__"].removeprefix("jaxrl_sentinel."))
        return {"tpu": "tpu", "cuda": "gpu"}[platform]

    monkeypatch.setattr(jax, "default_backend", default_backend)
    return modules


def lowered(platform, **given):
    """The job, and the text of its step. Export refuses a call that only the CPU's runtime has."""
    settings = resolve({"preset": "accelerator", "devices": 4} | given)
    with launch.create(settings, Processes(), Sink()) as job:
        step = devices.mapped(job.algorithm.step, job.mesh, (STATE, BATCH), (STATE, REPLICATED))
        exported = jax.export.export(step, platforms=[platform])(job.template, job.batch_template)
    text = exported.mlir_module()
    assert (exported.platforms, exported.nr_devices) == ((platform,), 4)
    assert "stablehlo.all_reduce" in text
    assert not re.search(r"[<x]f64>", text)  # which a TPU does not have
    return job, text


def test_fresh_resets_lower_in_their_form_for_accelerators(platform, askers):
    lowered(platform, env=Point(), library="jax", resets="fresh")
    assert "envs.starts" in askers


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_step_on_the_device_lowers(platform, algo, askers):
    job, text = lowered(platform, env=Point(), library="jax", algo=algo)
    preset = ALGORITHMS[algo].preset(accelerator=True, on_host=False)
    assert job.algorithm.config.num_envs == preset["num_envs"]
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("[HIGHEST, HIGHEST]" in product for product in products)


def test_a_recurrent_step_with_an_adaptive_rate_lowers(platform, askers):
    job, _ = lowered(platform, env=Point(), library="jax", network="lstm", desired_kl=0.01)
    assert jax.tree.leaves(job.template.local.carry)


def test_a_step_with_braxs_physics_lowers_without_lanes(platform, askers):
    job, _ = lowered(platform, env="inverted_pendulum", backend="spring")
    assert "suites.brax.adapter" in askers and not job.uses_lanes


@pytest.mark.parametrize("algo", ["ppo", "vtrace"])
def test_a_step_on_a_batch_of_atari_frames_lowers(platform, algo, askers):
    pytest.importorskip("envpool")
    job, text = lowered(platform, env="Pong-v5", library="envpool", algo=algo)
    frames = job.batch_template.obs
    assert (frames.shape[2:], frames.dtype) == ((4, 84, 84), "uint8")
    assert "networks" in askers and "stablehlo.convolution" in text
