"""All that relies on the private parts of JAX and Orbax, each with its reason.

`tests/test_upstream.py` fails when one of them changes. No patch outlasts its `with` block.
"""

import contextlib
import functools
import pkgutil
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
from jax._src import mesh, source_info_util, xla_bridge
from jaxlib import xla_client

_COMPILATION = "/jax/core/compile/backend_compile_duration"
_RULES = ("_flatten_bwd", "_flatten_fwd", "_flatten_jvp")
_INTERPRETERS = ("eval_jaxpr", "backward_pass")
_SIGNALING = "orbax.checkpoint._src.futures.signaling_client"


def mesh_contexts() -> list[Callable[[], contextlib.AbstractContextManager[object]]]:
    """What makes this thread's mesh hold on another. JAX has no public record of `with mesh:`."""
    found: list[Callable[[], contextlib.AbstractContextManager[object]]] = []
    concrete = mesh.get_concrete_mesh()
    if concrete is not None and not concrete.empty:
        found.append(functools.partial(jax.set_mesh, concrete))
    resources = getattr(mesh, "thread_resources", None)
    if resources is not None and not resources.env.physical_mesh.empty:
        entered = resources.env.physical_mesh
        found.append(lambda: entered)
    return found


@contextlib.contextmanager
def compiling_threads() -> Iterator[set[int | None]]:
    """The ids of the threads that XLA is compiling on. A long compilation must not be taken for a stall."""
    threads: set[int | None] = set()

    def began(event: str, value: float, **details: str | int) -> None:
        if event == _COMPILATION:
            threads.add(threading.get_ident())

    def ended(event: str, duration_secs: float, **details: str | int) -> None:
        if event == _COMPILATION:
            threads.discard(threading.get_ident())

    jax.monitoring.register_scalar_listener(began)
    jax.monitoring.register_event_duration_secs_listener(ended)
    try:
        yield threads
    finally:
        jax.monitoring.unregister_scalar_listener(began)
        jax.monitoring.unregister_event_duration_listener(ended)


@contextlib.contextmanager
def lines_of_custom_rules() -> Iterator[None]:
    """JAX gives an operation in a `custom_vjp` or `custom_jvp` rule the line of the call, and not its own."""
    current = source_info_util.current

    def within_rules() -> source_info_util.SourceInfo:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name.startswith(_INTERPRETERS):
                break
            if frame.f_code.co_name in _RULES:
                return current().replace(traceback=source_info_util.Traceback.get_traceback())
        return current()

    with mock.patch.object(source_info_util, "current", within_rules):
        yield


def quick_options() -> dict[str, str | int | bool]:
    """XLA's options that shorten the compilation, on a CPU, of a program that runs only a few times.

    They can change how it rounds.
    """
    if jax.default_backend() != "cpu" or jax.config.values["jax_disable_most_optimizations"]:
        return {}
    # At level 0, some of MJX's steps take minutes.
    options: dict[str, str | int | bool] = {"xla_backend_optimization_level": 1}
    # The older code generator, which later versions lack, takes half as long.
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def has_jax_started() -> bool:
    """Whether JAX has fixed its devices. Every public way to ask would start it."""
    return xla_bridge.backends_are_initialized()


def restore_cpu_devices_option(count: int) -> None:
    """JAX keeps the devices that it started with, and so `jax.config.update` refuses this option."""
    xla_bridge.num_cpu_devices.set_global(count)


@functools.cache
def device_with_own_threads() -> jax.Device | None:
    """A CPU device outside JAX's own, or None on an accelerator.

    Training keeps JAX's threads busy, so each of the many calls of a replay would wait for an update.
    """
    if jax.default_backend() != "cpu":
        return None
    client: Any = xla_client.make_cpu_client(num_devices=1)  # whose type jaxlib's stubs leave unresolved
    return client.devices()[0]


@contextlib.contextmanager
def orbax_as_only_process() -> Iterator[None]:
    """For a TPU pod, where Orbax's options for saving alone are not enough.

    It writes NumPy arrays only in the process with JAX's index 0, which need not be ours. And its threads
    signal to each other through `jax.distributed`, which a pod can do without.
    """
    signals = pkgutil.resolve_name(f"{_SIGNALING}:ThreadSafeKeyValueSignalingClient")()
    with (
        mock.patch("orbax.checkpoint._src.multihost.multihost.process_index", lambda: 0),
        mock.patch(f"{_SIGNALING}.get_signaling_client", lambda: signals),
    ):
        yield
