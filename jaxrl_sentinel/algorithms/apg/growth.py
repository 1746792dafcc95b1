"""How the gradient's size depends on the horizon, and warnings about one that explodes or is zero."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrl_sentinel.algorithms.state import AXIS

_STEEP = 10.0
"""Growth over a quarter of a horizon. Smooth dynamics give a low power of the horizon, so 2 or 3."""


def profile(
    gradients: Float[Array, "T B A"], horizon: Int[Array, "T B"], sound: Bool[Array, "B"]
) -> Float[Array, "T"]:
    """Entry `h - 1` is the typical size of an action's gradient when it can affect up to `h` rewards.

    That is the geometric mean over all devices, of the gradients that are finite and not zero. Growth
    shows in the steps before an overflow, and a NaN derivative says nothing about growth.
    """
    size = jnp.where(jnp.isfinite(gradients).all(-1), jnp.abs(gradients).max(-1), 0)
    counted = sound & (size > 0)
    logs = jnp.stack([jnp.log(jnp.where(counted, size, 1)), counted], axis=-1)
    total, count = lax.psum(jax.ops.segment_sum(logs.reshape(-1, 2), horizon.ravel() - 1, len(size)), AXIS).T
    return lax.cummax(jnp.where(count > 0, jnp.exp(total / jnp.maximum(count, 1)), 0))


def metrics(sizes: Float[Array, "T"]) -> dict[str, Array]:
    """The profile at powers of two, and the horizon up to which it grows gently.

    Growth is exponential if it is steep in two quarters running. A contact makes only a single jump.
    """
    horizons = np.arange(1, len(sizes) + 1)
    half, three_quarters = (sizes[np.ceil(share * horizons).astype(int) - 1] for share in (0.5, 0.75))
    explodes = (half > 0) & (three_quarters / _STEEP > half) & (sizes / _STEEP > three_quarters)
    safe = jnp.where(explodes.any(), (explodes.argmax() + 1) // 2, len(sizes))
    shown = {2**power for power in range(len(sizes).bit_length())} | {len(sizes)}
    return {f"grad_at_horizon_{h}": sizes[h - 1] for h in shown} | {"safe_horizon": jnp.float32(safe)}


def warnings(metrics: Mapping[str, float], horizon: int) -> dict[str, str]:
    longest = metrics[f"grad_at_horizon_{horizon}"]
    if (safe := int(metrics["safe_horizon"])) < horizon:
        near = 2 ** (safe.bit_length() - 1)
        return {
            "explodes": "The gradient grows exponentially with the horizon: it is typically "
            f"{metrics[f'grad_at_horizon_{near}']:.2g} at {near} steps and {longest:.2g} at {horizon}. Such "
            f"gradients are mostly noise, and may overflow. A safer setting is --horizon-length {safe}; "
            "--terminal-value makes up for a short one."
        }
    if metrics["grad_norm_max"] > 0 or metrics["gradients_kept"] == 0:
        return {}
    if longest > 0:
        why = "every action is saturated at ±1, where the policy has no slope. Lower --learning-rate"
    elif metrics["reward_range"] == 0:
        why = "the reward is constant, and an episode's end has no derivative. Use --algo ppo"
    else:
        why = (
            f"the reward varies, but has no derivative with respect to the last {horizon} actions. Look for "
            "a comparison, a rounding or a stop_gradient between them, or use --algo ppo"
        )
    return {"zero": f"The gradient is exactly zero, so this update learns nothing: {why}."}
