"""The entry points: `locate`, two forms of it for a caller that knows more, and `locate_progress`."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator

import jax
import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis
from jaxrl_sentinel.sentinel.locate.nonfinite import any_nonfinite
from jaxrl_sentinel.sentinel.locate.tracing import Traced
from jaxrl_sentinel.sentinel.locate.verdict import Analysis, diagnose, diagnose_error, diagnose_loops
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import progress_to, replaying, report_progress


def locate(fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> Diagnosis:
    """Finds the operation that made `fn(*args, **kwargs)` return a NaN or an infinity, or raise for one.

    The origin is the earliest operation that made a non-finite value which reaches an output. A value that
    is masked on the way is never blamed. `fn` is run once and traced once, on copies of the arguments, and
    is then replayed in parts.

    Args:
        fn: Any function that `jax.jit` could trace. It may already be transformed, as `jax.grad(loss)` is.
        *args: Positional arguments for `fn`. Arrays must be concrete, so call `locate` outside `jit`.
        **kwargs: Keyword arguments for `fn`.

    Returns:
        A diagnosis to print, or to read with `to_dict()`. Its `verdict` is `"located"` if `origin` names the
        operation, `"input"` if an argument is to blame, `"clean"` if nothing is wrong, and `"unreproduced"`
        if the fault does not recur. `origins` has every line that must be mended.

    Raises:
        TypeError: `fn` is not callable, an argument is a tracer, or `fn` fails and cannot be traced.
        ValueError: An argument has been deleted, or an array is spread over several processes.
        TimeoutError: `fn` has a `while` loop, and has run for far longer than its size explains.
        Exception: Whatever `fn` raises, if no NaN or infinity is behind that.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> def length(x):
        ...     return jnp.linalg.norm(x)
        >>> diagnosis = js.locate(jax.grad(length), jnp.zeros(3))
        >>> diagnosis.verdict, diagnosis.origin.phase, diagnosis.cause
        ('located', 'backward', 'norm_at_zero')
        >>> diagnosis.origin.frames[0].code
        'return jnp.linalg.norm(x)'
    """
    with replaying("locate"):
        call = Call.of(fn, args, kwargs)
        report_progress("running the function")
        try:
            outputs = call.run()
        except TimeoutError:
            raise
        except Exception:
            diagnosis = diagnose_error(call)
            if diagnosis is None:
                raise
            return diagnosis
        diagnosis = diagnose(call, outputs)
        if diagnosis.verdict == "clean":
            return diagnose_loops(call) or diagnosis
        return diagnosis


def locate_known_fault(fn: Callable[..., PyTree], *args: PyTree, can_run: bool = True) -> Diagnosis:
    """For a call that is known to fail. It is compiled whole and run only if the replay is finite."""
    with replaying("locate"):
        call = Call.of(jax.jit(fn), args, {})
        paths = call.output_paths()
        traced = Traced(call, paths)
        outputs = dict(zip(paths, traced.top.recording.outs, strict=True))
        if any(map(any_nonfinite, outputs.values())):
            return Analysis(traced, outputs).diagnosis()
        return diagnose(call, call.run() if can_run else {})


class Locator:
    """Locates faults in many calls of `fn`, whose arguments have the shapes of `args`.

    It traces and compiles the function once, and explains each line once. So the diagnosis of a call that
    fails as an earlier one did has that one's values.

    Attributes:
        arguments: the path of each array among the arguments.
    """

    def __init__(self, fn: Callable[..., PyTree], *args: PyTree) -> None:
        with replaying("locate"):
            call = Call.of(fn, args, {})
            self._paths = call.output_paths()
            self._traced = Traced(call, self._paths)
        self.arguments = list(self._traced.given)
        self._diagnoses: dict[Hashable, Diagnosis] = {}

    def locate(self, arrays: Arrays, wanted: Collection[str]) -> Diagnosis | None:
        """Explains the outputs at the `wanted` paths, given an array for each argument. None if finite."""
        with replaying("locate"):
            traced = self._traced.changed(ins=arrays)
            outs = zip(self._paths, traced.top.recording.outs, strict=True)
            outputs = {path: x if path in wanted else np.zeros_like(x) for path, x in outs}
            failed = tuple(path for path, x in outputs.items() if any_nonfinite(x))
            if not failed:
                return None
            analysis = Analysis(traced, outputs)
            origin = analysis.search.origin
            alike = (origin and origin.line, tuple(analysis.reached), failed)
            if alike not in self._diagnoses:
                self._diagnoses[alike] = analysis.diagnosis()
            return self._diagnoses[alike]


@contextlib.contextmanager
def locate_progress(callback: Callable[[str], object]) -> Iterator[None]:
    """Reports what `locate` is doing, which helps when a search takes minutes.

    Args:
        callback: Called with a short phrase before each slow step of `locate`.

    Returns:
        A context manager. Only the calls of `locate` inside it are reported.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> from jaxrl_sentinel.sentinel.locate import locate_progress
        >>> with locate_progress(print):
        ...     diagnosis = js.locate(jnp.log, jnp.zeros(2))
        running the function
        tracing the function
        replaying ... operations
        following the bad values back
    """
    with progress_to(callback):
        yield
