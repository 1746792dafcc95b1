"""The public entry point: `locate_divergence`."""

from collections.abc import Callable
from typing import Any

from jaxrl_sentinel.sentinel.divergence.report import DivergenceReport
from jaxrl_sentinel.sentinel.divergence.verdict import diagnose
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import replaying


def locate_divergence(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> DivergenceReport:
    """Names the line at which the replicas of a mapped function's output part.

    A leaf has diverged if it went in the same on every device and came out different, or if it is declared
    replicated and is not. State that differs between devices from the start, as keys and data do, may go on
    doing so.

    Args:
        fn: A function that calls `jax.pmap` or `jax.shard_map`, or that they returned.
        *args: Positional arguments for `fn`, as it is called in training. At least one must hold floats.
        **kwargs: Keyword arguments for `fn`.

    Returns:
        A report to print, or to read with `to_dict()`. Its `verdict` is `"clean"` or `"located"`. `origin`
        names the operation where a per-device value entered the leaf, `input.path` the argument that the
        value came from, and `remedy` the collective that is missing.

    Raises:
        TypeError: `fn` is not mapped over devices, cannot be traced, or is given no floats.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> def step(mean, batch):
        ...     return 0.9 * mean + 0.1 * batch.mean(0)
        >>> devices = jax.local_device_count()
        >>> batch = jnp.arange(devices * 6.0).reshape(devices, 2, 3)
        >>> report = js.locate_divergence(jax.pmap(step, "i"), jnp.zeros((devices, 3)), batch)
        >>> report.verdict == ("located" if devices > 1 else "clean")
        True
    """
    with replaying("locate_divergence"):
        return diagnose(Call.of(fn, args, kwargs))
