"""Turns the arguments that Brax's two trainers share into our settings, or refuses them by name."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
from brax import envs

from jaxrl_sentinel import user_code
from jaxrl_sentinel.errors import UsageError


def refuse(**reasons: Any) -> None:
    """Each keyword is an argument, with the reason why it cannot be honoured or else a false value."""
    for name, reason in reasons.items():
        if reason:
            raise UsageError(f"The argument {name} cannot be honoured: {reason}.")


def device_count(max_devices_per_host: int | None) -> int:
    return min(jax.local_device_count(), max_devices_per_host or sys.maxsize)


def wrapping(wrap_env: bool, wrap_env_fn: Any, randomization_fn: Callable[..., Any] | None) -> dict[str, Any]:
    """The settings that do what the wrappers would. The wrappers themselves are not called."""
    refuse(
        wrap_env=not wrap_env
        and "the trainer batches, limits and resets episodes itself, so pass the bare environment"
    )
    options = dict(getattr(wrap_env_fn, "keywords", {}))
    function = wrap_env_fn.func if isinstance(wrap_env_fn, functools.partial) else wrap_env_fn
    playgrounds = getattr(sys.modules.get("mujoco_playground._src.wrapper"), "wrap_for_brax_training", None)
    full_reset = options.pop("full_reset", False)
    for overridden in ("episode_length", "action_repeat", "randomization_fn"):  # as Brax's call does
        options.pop(overridden, None)
    refuse(
        wrap_env_fn=(function not in (None, envs.training.wrap, playgrounds) or any(options.values()))
        and f"{user_code.label(function)} is not Brax's `wrap` or Playground's `wrap_for_brax_training`. "
        "Apply your own wrappers to the environment first"
    )
    randomize = randomization_fn and functools.wraps(randomization_fn)(
        lambda model, keys: randomization_fn(model, rng=keys)
    )
    return {"resets": None if full_reset else "cached", "wrapper_info": True, "randomization_fn": randomize}
