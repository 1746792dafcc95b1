"""The public entry point, `watch`."""

import atexit
import functools
import sys
import threading
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Generic, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl_sentinel.leaves import is_key
from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis
from jaxrl_sentinel.sentinel.replay import text
from jaxrl_sentinel.sentinel.replay.arrays import first_index
from jaxrl_sentinel.sentinel.replay.context import is_replaying
from jaxrl_sentinel.sentinel.replay.operations import Number
from jaxrl_sentinel.sentinel.watch import taps
from jaxrl_sentinel.sentinel.watch.calls import Caught, TracedCall

P = ParamSpec("P")
R = TypeVar("R")

_lock = threading.Lock()
_MOST_KEPT = 16  # of calls with infinities


def watch(fn: Callable[P, R]) -> "Watched[P, R]":
    """Wraps `fn` so that its first bad call is caught, even inside `jit`, `vmap`, `scan`, `pmap` or `grad`.

    A call is bad if its arguments are finite, and its result or its gradient is not. The wrapper then sends
    that call to the host and warns, and the program goes on. A healthy call costs one check of its result.

    Args:
        fn: Any function that `jax.jit` could trace, such as an environment's `step`.

    Returns:
        A function with the same values and derivatives as `fn`. Its `diagnosis` is None while every call has
        been healthy, and then `locate`'s diagnosis of the first bad one. If the program ends before
        that has been read, it is printed.

    Raises:
        TypeError: `fn` is not callable.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> def step(x):
        ...     return jnp.sqrt(x) - 1
        >>> watched = js.watch(step)
        >>> final = jax.jit(lambda x: jax.lax.fori_loop(0, 9, lambda _, x: watched(x), x))(4.0)
        >>> watched.diagnosis.origin.frames[0].code
        'return jnp.sqrt(x) - 1'
    """
    if not callable(fn):
        raise TypeError(f"watch needs a function, not a {type(fn).__name__}: write watch(env.step).")
    return Watched(fn)


class Watched(Generic[P, R]):
    """What `watch` returns."""

    def __init__(self, fn: Callable[P, R], warns: bool = True) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._warns = fn, warns
        self._name, caller = getattr(fn, "__qualname__", type(fn).__name__), sys._getframe(2)
        self._made_at, self._was_read = (caller.f_code.co_filename, caller.f_lineno), False
        self._caught: list[Caught] = []
        # For each population, the labels of each member's first bad call, in the order that they came.
        self._failed: dict[Hashable, dict[int, dict[str, Number]]] = {}

    def __get__(self, owner: object, _: object = None) -> Callable[..., R]:
        return self if owner is None else types.MethodType(self, owner)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._call({}, *args, **kwargs)

    def at(self, **labels: ArrayLike) -> Callable[P, R]:
        """The same function, with numbers that say when it is called: `watched.at(update=i)(state, action)`.

        Args:
            **labels: Scalars, which may be traced. They leave the device only with a bad call.

        Returns:
            A function whose bad call gives the warning and the diagnosis these labels.

        Raises:
            ValueError: A label is not one number.
        """
        arrays = {name: jax.lax.stop_gradient(jnp.asarray(value)) for name, value in labels.items()}
        for name, value in arrays.items():
            if value.shape or is_key(value):
                raise ValueError(
                    f"A label must be one number, but {name} is {jax.typeof(value).str_short()}."
                )
        return functools.partial(self._call, arrays)

    def _call(self, labels: dict[str, jax.Array], /, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_replaying():
            return self._fn(*args, **kwargs)
        call, operands = TracedCall.of(self._fn, args, kwargs, labels, self._receive)
        tapped, links = taps.enter(call, operands)
        results = call.run(*tapped)
        taps.check(call, operands, results)
        return call.unflatten(taps.leave(results, links))

    @property
    def diagnosis(self) -> Diagnosis | None:
        """The first reading waits for the running programs, and replays the call."""
        calls = self._calls()
        self._was_read = bool(calls)
        first = next((caught for caught in calls if caught.diagnosis.verdict != "clean"), None)
        return None if first is None else first.with_members(dict(self._failed[first.population]))

    def arguments_of_bad_gradient(self) -> dict[str, np.ndarray] | None:
        """By path, the arrays of the first call whose own gradient was not finite, if there was one."""
        for caught in self._calls():
            if caught.is_backward and not caught.levels:
                return dict(zip(caught.call.names, caught.operands, strict=True))
        return None

    def _calls(self) -> list[Caught]:
        """The calls that were kept. Those whose result was bad come before those whose gradient was."""
        jax.effects_barrier()
        return sorted(self._caught, key=lambda caught: caught.is_backward)

    def _receive(self, caught: Caught) -> None:
        """This runs in a callback, where JAX must not compute. So the replay waits for `diagnosis`."""
        with _lock:
            failed = self._failed.setdefault(caught.population, {})
            for member, rows in enumerate(caught.failing if caught.row else ()):
                if member not in failed and rows.any():
                    failed[member] = caught.labels_at((member, *first_index(rows)))
            # An infinity may be deliberate, and a collective may have brought the NaN from elsewhere.
            alike = sum(old.symptom == caught.symptom for old in self._caught)
            if alike >= caught.call.replicas or (len(self._caught) >= _MOST_KEPT and not caught.is_nan):
                return
            self._caught.append(caught)
            is_first = len(self._caught) == 1
        if is_first and self._warns:
            self._warn(caught)

    def _warn(self, caught: Caught) -> None:
        what = "a NaN" if caught.is_nan else "an infinity"
        if caught.is_backward:
            what += " in its gradient"
        labels = caught.labels_at(caught.row)
        when = f", at {text.labels(labels)}" if labels else ""
        advice = (
            "The watched function's `diagnosis` names the line, and is printed at exit if it is not read."
        )
        atexit.register(self._print_if_unread)
        warnings.warn_explicit(
            f"{self._name} made {what} from finite arguments{when}. {advice}", RuntimeWarning, *self._made_at
        )

    def _print_if_unread(self) -> None:
        """A trainer may well crash on the NaN, before the line that would have read the diagnosis."""
        if not self._was_read:
            print(f"Replaying the call of {self._name} that js.watch caught...", file=sys.stderr)
            print(self.diagnosis or "Its infinity is deliberate.", file=sys.stderr)
