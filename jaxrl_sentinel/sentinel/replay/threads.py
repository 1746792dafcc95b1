"""Work in the background. JAX's contexts hold for one thread, so such work has to take them along."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import jax
from jax._src import mesh as legacy


class JaxSettings(NamedTuple):
    options: dict[str, Any]
    mesh: Any
    entered_mesh: Any
    """From `with mesh:`, of which JAX has no public record."""

    @classmethod
    def of_this_thread(cls) -> Self:
        entered = getattr(getattr(legacy, "thread_resources", None), "env", None)
        entered = entered and entered.physical_mesh
        return cls(dict(jax.config.values), legacy.get_concrete_mesh(), entered)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, value in jax.config.values.items():
                context = (
                    getattr(jax, name.removeprefix("jax_"), None)
                    if self.options.get(name, value) != value
                    else None
                )
                if context is not None:
                    stack.enter_context(context(self.options[name]))
            if self.mesh is not None and not self.mesh.empty:
                stack.enter_context(jax.set_mesh(self.mesh))
            if self.entered_mesh is not None and not self.entered_mesh.empty:
                stack.enter_context(self.entered_mesh)
            yield


def in_background(
    name: str, fn: Callable[..., Any], *args: Any, daemon: bool = False
) -> tuple[Future[Any], threading.Thread]:
    """Python waits for the thread before it exits, since one that left XLA any later would abort the process.

    Only work that may never end should be a `daemon`.
    """
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(fn(*args))
        except BaseException as error:
            result.set_exception(error)

    (thread := threading.Thread(target=run, name=name, daemon=daemon)).start()
    return result, thread
