"""The public entry point: `check_gradient`."""

from collections.abc import Callable
from typing import Any

from jaxrl_sentinel.sentinel.gradient.problem import Problem
from jaxrl_sentinel.sentinel.gradient.report import GradientReport
from jaxrl_sentinel.sentinel.gradient.verdict import Check
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import replaying


def check_gradient(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> GradientReport:
    """Checks that the derivative which JAX gives is the slope of `fn`, and names the line where it is not.

    The slope is measured by differences in float64, in a few random directions, so the cost does not grow
    with the number of parameters. Reverse mode is checked, and forward mode where it exists. What
    `stop_gradient` stops counts as a constant.

    Args:
        fn: The function itself, and not its gradient. It may return any pytree, and `jax.jit` must be able
            to trace it.
        *args: Positional arguments for `fn`. Every float array among them is varied; to hold one fixed,
            close over it. Python floats are varied only if there is no float array.
        **kwargs: Keyword arguments for `fn`, which are varied likewise.

    Returns:
        A report to print, or to read with `to_dict()`. Its `verdict` is `"agrees"`; `"wrong"` if the function
        is smooth and JAX gives another slope; `"kink"` if the slopes to the left and right differ; or `"cut"`
        if an argument reaches the output only through operations with no slope. `origin` names the operation.

    Raises:
        TypeError: `fn` cannot be traced or differentiated, is given no floats, or returns none.
        ValueError: No element of the output is finite.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> def guarded_sine(x):
        ...     return jnp.where(x == 0, 0.0, jnp.sin(x))
        >>> report = js.check_gradient(guarded_sine, jnp.zeros(()))
        >>> report.verdict, report.derivative, round(report.right, 3)
        ('wrong', 0.0, 1.0)
        >>> report.origin.frames[0].code
        'return jnp.where(x == 0, 0.0, jnp.sin(x))'
    """
    with replaying("check_gradient"):
        return Check(Problem(Call.of(fn, args, kwargs))).report()
