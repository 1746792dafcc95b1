"""What the `numerics` fixture gives a test."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.sentinel.audit import audit
from jaxrl_sentinel.sentinel.compare import Against, compare
from jaxrl_sentinel.sentinel.gradient import check_gradient
from jaxrl_sentinel.sentinel.locate import Diagnosis, locate
from jaxrl_sentinel.sentinel.logic import check_keys
from jaxrl_sentinel.testing.compare import Tolerance, differences
from jaxrl_sentinel.testing.goldens import Goldens, snapshot_of

__tracebackhide__ = True


class Numerics:
    """The `numerics` fixture: golden files for pytrees, and assertions about finiteness and devices.

    A test gets one by taking an argument named `numerics`. The examples here build one directly, so that they
    run outside pytest.

    Args:
        folder: Where the golden files are kept. The fixture uses `goldens/<test file>/`, beside the test.
        test: The test's name, with which the names of its golden files start.
        update: Whether to write golden files instead of comparing, as `pytest --numerics-update` does.

    Example:
        >>> from pathlib import Path
        >>> import jax.numpy as jnp
        >>> from jaxrl_sentinel.testing.numerics import Numerics
        >>> def test_tanh(numerics):
        ...     numerics.assert_finite(jnp.tanh, jnp.arange(3.0))
        ...     numerics.check(jnp.tanh(jnp.arange(3.0)))
        >>> test_tanh(Numerics(Path("goldens"), "test_tanh", update=True))  # pytest --numerics-update
        >>> test_tanh(Numerics(Path("goldens"), "test_tanh", update=False))  # pytest
    """

    def __init__(self, folder: Path, test: str, update: bool) -> None:
        self._goldens = Goldens(folder, test, update)

    def check(
        self,
        tree: PyTree,
        name: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        *,
        allow_nan: bool = False,
    ) -> None:
        """Compares a pytree with its golden file. Under `--numerics-update`, writes the file instead.

        Args:
            tree: A pytree of arrays, numbers, PRNG keys and strings.
            name: Tells several checks in one test apart. Checks without a name are numbered.
            rtol: The relative tolerance. The default is 1e-4 for float32, 1e-9 for float64, and one unit in
                the last place for narrower floats. Other types must match exactly.
            atol: The absolute tolerance. The default is a tenth of `rtol` times the leaf's median size,
                or times 1 if that is less.
            allow_nan: Whether to accept a NaN where the golden file has one too.

        Returns:
            None, if the tree matches.

        Raises:
            AssertionError: A value, shape or dtype, or the tree's structure, differs; the golden file is
                missing or unreadable; or a leaf holds a NaN, or has replicas that differ.
            ValueError: The tree has no leaves, a tolerance is negative, or `name` was already used.
            TypeError: A leaf is of a type that cannot be stored.

        Example:
            >>> from pathlib import Path
            >>> import jax.numpy as jnp
            >>> from jaxrl_sentinel.testing.numerics import Numerics
            >>> Numerics(Path("goldens"), "test_loss", update=True).check({"loss": jnp.array([0.5])})
            >>> Numerics(Path("goldens"), "test_loss", update=False).check({"loss": jnp.array([0.6])})
            Traceback (most recent call last):
            AssertionError: ['loss']: moved by up to 0.1 (20% of its largest value) ...
        """
        self._goldens.check([snapshot_of(tree)], name, Tolerance(rtol, atol, allow_nan), stepped=False)

    def check_steps(
        self,
        step: Callable[[PyTree], PyTree],
        state: PyTree,
        steps: int,
        name: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        *,
        keep: Callable[[PyTree], PyTree] = lambda state: state,
        allow_nan: bool = False,
    ) -> PyTree:
        """Repeats `state = step(state)`, and compares the state after each step with a golden file.

        Args:
            step: A function from one state to the next.
            state: The first state.
            steps: How many times to call `step`.
            name: As for `check`.
            rtol: As for `check`.
            atol: As for `check`.
            keep: Chooses the part of each state to compare. The default is all of it.
            allow_nan: As for `check`.

        Returns:
            The last state.

        Raises:
            AssertionError: As for `check`. The message names the first step and leaf that differ.
            ValueError: `steps` is less than 1.

        Example:
            >>> from pathlib import Path
            >>> import jax.numpy as jnp
            >>> from jaxrl_sentinel.testing.numerics import Numerics
            >>> writing = Numerics(Path("goldens"), "test_decay", update=True)
            >>> print(writing.check_steps(lambda x: x / 2, jnp.array([8.0]), steps=3))
            [1.]
            >>> comparing = Numerics(Path("goldens"), "test_decay", update=False)
            >>> comparing.check_steps(lambda x: jnp.maximum(x / 2, 3), jnp.array([8.0]), steps=3)
            Traceback (most recent call last):
            AssertionError: First at step 2 of 3: the array: moved by up to 1 ...
        """
        if steps < 1:
            raise ValueError(f"steps must be at least 1, not {steps}.")
        series = []
        for number in range(1, steps + 1):
            state = step(state)
            series.append(snapshot_of(keep(state), f"After step {number}: "))
        self._goldens.check(series, name, Tolerance(rtol, atol, allow_nan), stepped=True)
        return state

    def check_call(self, fn: Callable[..., PyTree], *args: PyTree, name: str | None = None) -> None:
        """Compares a call with its recording. Under `--numerics-update`, writes the recording instead.

        It is a golden file whose failure names the line. A rewrite that only rounds differently passes.

        Args:
            fn: Any function that `jax.jit` could trace. It may already be transformed.
            *args: Its arguments.
            name: As for `check`.

        Returns:
            None, if only rounding differs.

        Raises:
            AssertionError: An output differs, and the message has `compare`'s report. Or the arguments are
                not the recorded ones, the golden file is missing or unreadable, or an output holds a NaN.
            ValueError: The call is too large for `js.record`, or `name` was already used.

        Example:
            >>> from pathlib import Path
            >>> import jax.numpy as jnp
            >>> from jaxrl_sentinel.testing.numerics import Numerics
            >>> x = jnp.array([0.3, 0.4])
            >>> Numerics(Path("goldens"), "test_step", update=True).check_call(lambda x: jnp.tanh(2 * x), x)
            >>> Numerics(Path("goldens"), "test_step", update=False).check_call(lambda x: jnp.tanh(3 * x), x)
            Traceback (most recent call last):
            AssertionError: differs: mul ...
        """
        self._goldens.check_call(fn, args, name)

    def assert_finite(self, fn: Callable[..., PyTree], *args: PyTree, gradient: bool = True) -> None:
        """Asserts that `fn(*args)` and its gradient are finite.

        Args:
            fn: A function that returns a pytree of arrays and numbers.
            *args: Its arguments.
            gradient: Whether to check the gradient of the summed outputs too, with respect to every
                floating-point array in `args`.

        Returns:
            None, if everything is finite.

        Raises:
            AssertionError: The output or the gradient is not finite. The message has `locate`'s diagnosis.
            ValueError: `gradient` is true, but no argument is a floating-point array.
            TypeError: The output is not a pytree of arrays and numbers.

        Example:
            >>> from pathlib import Path
            >>> import jax.numpy as jnp
            >>> from jaxrl_sentinel.testing.numerics import Numerics
            >>> numerics = Numerics(Path("goldens"), "test_example", update=False)  # a test gets this fixture
            >>> numerics.assert_finite(jnp.sqrt, jnp.zeros(2), gradient=False)
            >>> numerics.assert_finite(jnp.sqrt, jnp.zeros(2))
            Traceback (most recent call last):
            AssertionError: The gradient is not finite. located: div made inf...
        """
        leaves, structure = jax.tree.flatten(args)
        floats = {i: x for i, x in enumerate(leaves) if _is_float_array(x)}

        def output(floats: dict[int, jax.Array]) -> PyTree:
            given = [floats.get(i, x) for i, x in enumerate(leaves)]
            # Copies, which `fn` may donate.
            return fn(
                *jax.tree.unflatten(structure, [x.copy() if isinstance(x, jax.Array) else x for x in given])
            )

        def total(floats: dict[int, jax.Array]) -> jax.Array:
            outputs = filter(_is_float_array, jax.tree.leaves(output(floats)))
            return sum((jnp.real(x).sum() for x in outputs), jnp.float32(0))

        def gradients(floats: dict[int, jax.Array]) -> PyTree:
            found = jax.grad(total)(floats)
            return jax.tree.unflatten(structure, [found.get(i) for i in range(len(leaves))])

        _require_finite("The output", lambda: output(floats), lambda: locate(fn, *args))
        if gradient and not floats:
            raise ValueError(
                "No argument is an array of floats to differentiate by. Pass one, or gradient=False."
            )
        if gradient:
            _require_finite("The gradient", lambda: gradients(floats), lambda: locate(gradients, floats))

    def assert_gradient(self, fn: Callable[..., PyTree], *args: PyTree) -> None:
        """Asserts that the derivative which JAX gives is the slope of `fn` at `args`.

        Args:
            fn: The function itself, and not its gradient.
            *args: Its arguments, as for `js.check_gradient`.

        Returns:
            None, if they agree.

        Raises:
            AssertionError: The derivative is wrong, has a kink or is cut, or the slope of an output could not
                be measured. The message has `check_gradient`'s report.

        Example:
            >>> from pathlib import Path
            >>> import jax.numpy as jnp
            >>> from jaxrl_sentinel.testing.numerics import Numerics
            >>> numerics = Numerics(Path("goldens"), "test_example", update=False)  # a test gets this fixture
            >>> numerics.assert_gradient(jnp.tanh, jnp.zeros(2))
            >>> numerics.assert_gradient(lambda x: jnp.round(x), jnp.zeros(2))
            Traceback (most recent call last):
            AssertionError: cut: args[0] reaches the output only through round ...
        """
        report = check_gradient(fn, *args)
        if report.verdict != "agrees":
            raise AssertionError(str(report))
        if report.unchecked:
            raise AssertionError(
                f"The slope of {', '.join(report.unchecked)} could not be measured.\n{report}"
            )

    def assert_precise(self, fn: Callable[..., PyTree], *args: PyTree, against: Against = "float64") -> None:
        """Asserts that `fn(*args)` loses no more digits than its output's precision explains.

        Args:
            fn: Any function that `jax.jit` could trace.
            *args: Its arguments.
            against: The reference, as for `js.compare`.

        Returns:
            None, if the results agree.

        Raises:
            AssertionError: They differ. The message has `compare`'s report.

        Example:
            >>> from pathlib import Path
            >>> import jax.numpy as jnp
            >>> from jaxrl_sentinel.testing.numerics import Numerics
            >>> numerics = Numerics(Path("goldens"), "test_example", update=False)  # a test gets this fixture
            >>> numerics.assert_precise(jnp.expm1, jnp.float32(1e-6))
            >>> numerics.assert_precise(lambda x: jnp.exp(x) - 1, jnp.float32(1e-6))
            Traceback (most recent call last):
            AssertionError: differs: sub ... loses ... digits, against float64...
        """
        report = compare(fn, *args, against=against)
        if report.verdict != "agrees":
            raise AssertionError(str(report))

    def assert_env(self, env: UserObject, **settings: Any) -> None:
        """Asserts that `js.check_env` finds no mistake in an environment.

        Args:
            env: As for `js.check_env`.
            **settings: Likewise.

        Returns:
            None, if it finds none.

        Raises:
            AssertionError: It finds some. The message has their lines and remedies.

        Example:
            >>> from pathlib import Path
            >>> from jaxrl_sentinel.testing.numerics import Numerics
            >>> numerics = Numerics(Path("goldens"), "test_example", update=False)  # a test gets this fixture
            >>> numerics.assert_env("fast")
        """
        from jaxrl_sentinel.checking import check_env  # only this needs the trainer's dependencies

        report = check_env(env, **settings)
        if report.findings:
            raise AssertionError(str(report))

    def assert_keys(self, fn: Callable[..., PyTree], *args: PyTree) -> None:
        """Asserts that `fn(*args)` uses no random key twice.

        Args:
            fn: Any function that `jax.jit` could trace.
            *args: Its arguments.

        Returns:
            None, if every draw has a key of its own.

        Raises:
            AssertionError: A key is reused. The message has `check_keys`'s report.

        Example:
            >>> from pathlib import Path
            >>> import jax
            >>> from jaxrl_sentinel.testing.numerics import Numerics
            >>> numerics = Numerics(Path("goldens"), "test_example", update=False)  # a test gets this fixture
            >>> numerics.assert_keys(jax.random.normal, jax.random.key(0))
            >>> numerics.assert_keys(lambda k: (jax.random.normal(k), jax.random.bits(k)), jax.random.key(0))
            Traceback (most recent call last):
            AssertionError: found: 1 mistake...
        """
        report = check_keys(fn, *args)
        if report.findings:
            raise AssertionError(str(report))

    def assert_replicated(self, tree: PyTree, stacked: bool | None = None) -> None:
        """Asserts that every array has several copies, and that they are finite and identical.

        Args:
            tree: Any pytree.
            stacked: Whether the leading axis of each leaf indexes replicas, as for `audit`.

        Returns:
            None, if the replicas agree.

        Raises:
            AssertionError: `audit` finds a fault, or an array has only one copy.

        Example:
            >>> from pathlib import Path
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from jaxrl_sentinel.testing.numerics import Numerics
            >>> numerics = Numerics(Path("goldens"), "test_example", update=False)  # a test gets this fixture
            >>> numerics.assert_replicated(jax.pmap(jnp.sin)(jnp.ones(4)))
            >>> numerics.assert_replicated({"w": jnp.ones(4)})
            Traceback (most recent call last):
            AssertionError: There is only one copy of ['w'], so nothing to compare. ...
        """
        report = audit(tree, stacked)
        if report.verdict != "healthy":
            raise AssertionError(str(report))
        arrays = [(keys, x) for keys, x in jax.tree.leaves_with_path(tree) if getattr(x, "size", 0)]
        single = [
            jax.tree_util.keystr(keys) or "the array" for keys, x in arrays if audit(x, stacked).copies < 2
        ]
        if single or not arrays:
            raise AssertionError(
                f"There is only one copy of {', '.join(single) or 'anything'}, so nothing to compare. "
                "If replicas are stacked in rows, pass stacked=True. For CPU devices, use --numerics-devices."
            )

    def assert_same_on_devices(
        self,
        run: Callable[[Sequence[jax.Device]], PyTree],
        count: int | None = None,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        """Asserts that a computation gives the same result on one device as on several.

        Args:
            run: Takes a list of devices, runs the computation on them, and returns a pytree.
            count: How many devices to use for the second run. The default is all local devices.
            rtol: As for `check`.
            atol: As for `check`.

        Returns:
            None, if the results match.

        Raises:
            AssertionError: The results differ, or there are too few devices.

        Example:
            >>> from pathlib import Path
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from jaxrl_sentinel.testing.numerics import Numerics
            >>> numerics = Numerics(Path("goldens"), "test_example", update=False)  # a test gets this fixture
            >>> def mean(devices):
            ...     batch = jnp.arange(8.0).reshape(len(devices), -1)
            ...     return jax.pmap(lambda x: jax.lax.pmean(x.mean(), "i"), "i", devices=devices)(batch)[0]
            >>> numerics.assert_same_on_devices(mean)
        """
        devices = jax.local_devices()
        count = count or max(len(devices), 2)
        if not 2 <= count <= len(devices):
            raise AssertionError(
                f"Cannot compare one device with {count}, when JAX has {len(devices)}. For more CPU devices, "
                "use --numerics-devices."
            )
        one, many = snapshot_of(run(devices[:1])), snapshot_of(run(devices[:count]))
        found = differences(many, one, Tolerance(rtol, atol))
        if found:
            raise AssertionError(f"{found}\nThat is on {count} devices, against one.")


def _is_float_array(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _require_finite(what: str, compute: Callable[[], PyTree], diagnose: Callable[[], Diagnosis]) -> None:
    with jax.debug_nans(False), jax.debug_infs(False):
        tree = compute()
        report = audit(tree, stacked=False)
    if report.leaves_skipped or not report.leaves_checked:
        raise TypeError(
            f"{what} must be a pytree of arrays and numbers, and not a {type(tree).__name__} like this."
        )
    nonfinite = [leaf for leaf in report.leaves if leaf.nonfinite_replicas]
    if nonfinite:
        raise AssertionError(f"{what} is not finite. {diagnose()}\n{nonfinite[0]}")
