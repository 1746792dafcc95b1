"""Every algorithm's step lowers for a TPU and for CUDA, at the accelerator presets. Nothing is run."""

import re
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.mlir import ir
from jax.interpreters import mlir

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


def branches_in_the_rollout(text):
    """The operations that wait for a value from the device, within each loop that steps the environments.

    A loop counts unless it compares its counter with a constant, which XLA then knows as a trip count.
    """
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        functions = {each.sym_name.value: each.operation for each in module.body}

        def within(operation):
            called = (
                [functions[operation.attributes["callee"].value]] if operation.name == "func.call" else []
            )
            inner = (each.operation for region in operation.regions for block in region for each in block)
            for each in (*called, *inner):
                yield each
                yield from within(each)

        def is_counted(loop):
            *_, test, _ = loop.regions[0].blocks[0]
            maker = test.operands[-1].owner
            return (
                test.operation.name == "stablehlo.compare"
                and getattr(maker, "name", "") == "stablehlo.constant"
            )

        def waits(each):
            is_loop = each.name == "stablehlo.while"
            return not is_counted(each) if is_loop else each.name in ("stablehlo.case", "stablehlo.if")

        loops = [each for each in within(functions["main"]) if each.name == "stablehlo.while"]
        rollouts = [loop for loop in loops if any(each.name == MARK for each in within(loop))]
        assert rollouts
        return [each.name for loop in rollouts for each in (loop, *within(loop)) if waits(each)]


MARK = "stablehlo.cbrt"


class Marked(Point):
    """Only its step has the `MARK`. Its reset loops as many times as it is told."""

    def __init__(self, settling=0):
        super().__init__()
        self.settling = settling

    def reset(self, key):
        return super().reset(lax.fori_loop(0, self.settling, lambda i, key: jax.random.fold_in(key, i), key))

    def step(self, state, action):
        return super().step(state, jnp.cbrt(action + 9) - 2)


@pytest.mark.parametrize(
    ("settling", "given"),
    [(1000, {}), (1000, {"resets": "fresh"}), (0, {"resets": "cached", "reset_every": 50})],
    ids=["ahead", "fresh", "cached"],
)
def test_no_way_of_resetting_branches_inside_the_rollout(platform, settling, given, askers):
    assert not branches_in_the_rollout(lowered(platform, env=Marked(settling), library="jax", **given)[1])


def test_the_branches_that_a_cpu_takes_would_be_seen(platform):
    found = branches_in_the_rollout(lowered(platform, env=Marked(), library="jax", resets="fresh")[1])
    assert {"stablehlo.case", "stablehlo.while"} <= set(found)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_step_on_the_device_lowers(platform, algo, askers):
    job, text = lowered(platform, env=Marked(), library="jax", algo=algo)
    assert not branches_in_the_rollout(text)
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
