"""PPO's clipped objective."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_sentinel.algorithms.ppo.config import Config
from jaxrl_sentinel.rl.distributions import Distribution
from jaxrl_sentinel.sentinel.probe import probe

_MAX_LOG_RATIO = 20.0
"""Far beyond any clip range, and far below where `exp` overflows."""


class Samples(NamedTuple):
    """A minibatch of `N` transitions. `sample` is the action before it was squashed into its bounds.

    For a recurrent network they are whole trajectories, and `N` stands for `[T, B]`.
    """

    obs: Float[Array, "N *observation"]
    sample: Array
    log_prob: Float[Array, "N"]
    advantage: Float[Array, "N"]
    value_target: Float[Array, "N"]
    weight: Float[Array, "N"]
    """Zero for transitions that are left out. The mean over the whole batch is one."""
    value: Float[Array, "N"] | None = None
    """From before the update."""
    carry: Any = ()
    restart: Bool[Array, "N"] | None = None
    """Where a recurrent network starts from the recorded `carry`."""


def loss(
    config: Config, distribution: Distribution, value: Float[Array, "N"], samples: Samples
) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
    def mean(x: Array) -> Array:
        return (samples.weight * x).mean()

    log_ratio = jnp.minimum(distribution.log_prob(samples.sample) - samples.log_prob, _MAX_LOG_RATIO)
    ratio = jnp.exp(log_ratio)
    clipped = jnp.clip(ratio, 1 - config.clipping_epsilon, 1 + config.clipping_epsilon)
    policy_loss = -mean(jnp.minimum(ratio * samples.advantage, clipped * samples.advantage))
    error = jnp.square(value - samples.value_target)
    if samples.value is not None and (limit := config.clipping_epsilon_value) is not None:
        held = jnp.clip(value, samples.value - limit, samples.value + limit)
        error = jnp.maximum(error, jnp.square(held - samples.value_target))
    v_loss = config.vf_coefficient * mean(0.5 * error)
    entropy = mean(distribution.entropy())
    entropy_loss = -config.entropy_cost * entropy
    return probe(policy_loss + v_loss + entropy_loss, "loss"), {
        "policy_loss": policy_loss,
        "v_loss": v_loss,
        "entropy_loss": entropy_loss,
        "entropy": entropy,
        "kl_mean": mean(ratio - 1 - log_ratio),
        "clip_fraction": mean(ratio != clipped),
    }


def stray(distribution: Distribution, samples: Samples) -> Float[Array, ""]:
    """Grows once a probability ratio has halved or doubled.

    The clipped objective does not pull such a ratio back. So the other samples' steps can carry the action in
    a rare state far away, until the right one is never tried there again. The logarithm keeps one ratio that
    is far gone from outweighing its minibatch.
    """
    log_ratio = distribution.log_prob(samples.sample) - samples.log_prob
    return (samples.weight * jnp.log1p(jax.nn.relu(jnp.abs(log_ratio) - math.log(2)))).mean()
