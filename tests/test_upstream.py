"""The private parts of JAX and Orbax still do what `upstream.py` relies on."""

import threading

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel import upstream
from jaxrl_sentinel.background import Background


def test_a_mesh_holds_on_another_thread():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",))
    with jax.set_mesh(mesh):
        assert Background("test", lambda: jax.sharding.get_abstract_mesh().axis_names).result() == ("x",)
    assert upstream.mesh_contexts() == []


def test_a_thread_is_known_to_compile_only_while_it_does():
    seen = []

    def note(event, value, **details):
        seen.append(threading.get_ident() in compiling)

    with upstream.compiling_threads() as compiling:
        jax.monitoring.register_scalar_listener(note)
        try:
            jax.jit(lambda x: x + 1)(np.float32(1))
        finally:
            jax.monitoring.unregister_scalar_listener(note)
    assert seen[-1] and not seen[0] and not compiling


def test_an_operation_in_a_custom_rule_gets_the_rules_line():
    @jax.custom_vjp
    def same(x):
        return x

    def backward(_, cotangent):
        return (jax.lax.tanh(cotangent),)

    same.defvjp(lambda x: (x, None), backward)
    with upstream.lines_of_custom_rules():
        (eqn,) = (eqn for eqn in jax.make_jaxpr(jax.grad(same))(1.0).eqns if eqn.primitive.name == "tanh")
    assert any(frame.function_name.endswith("backward") for frame in eqn.source_info.traceback.frames)


def test_the_option_for_cpu_devices_can_be_put_back_after_jax_has_started():
    count = len(jax.devices())
    assert upstream.has_jax_started()
    try:
        upstream.restore_cpu_devices_option(count + 1)
        assert jax.config.values["jax_num_cpu_devices"] == count + 1 and len(jax.devices()) == count
    finally:
        upstream.restore_cpu_devices_option(count)


def test_the_device_with_its_own_threads_computes():
    device = upstream.device_with_own_threads()
    with jax.default_device(device):
        assert device not in jax.devices() and (jnp.ones(2) + 1).devices() == {device}


def test_orbax_has_the_parts_that_a_pod_replaces():
    from orbax.checkpoint._src.futures import signaling_client

    with upstream.orbax_as_only_process():
        assert signaling_client.get_signaling_client() is signaling_client.get_signaling_client()
