"""A user's own network and optimiser: checked before they are used, so that a mistake is named."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxrl_sentinel.envs import user_code
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.errors import UsageError


def network(given: Any, spec: Spec) -> nn.Module:
    """`given` is a Linen module, or makes one from the number of the policy's outputs."""
    made = user_code.obtain("network", given)
    with user_code.blamed("Making the network"):
        module = made if isinstance(made, nn.Module) else made(spec.policy_outputs)
        if not isinstance(module, nn.Module):
            raise UsageError(f"The network must be a flax.linen.Module, not a {type(module).__name__}.")
        obs = spec.unpacked(jnp.zeros((2, *spec.observation_shape)))
        outputs, variables = jax.eval_shape(module.init_with_output, jax.random.key(0), obs)
    if (shapes := jax.tree.map(jnp.shape, outputs)) != ((2, spec.policy_outputs), (2,)):
        raise UsageError(
            f"For 2 observations the network must return the policy's outputs and the values, of shapes "
            f"(2, {spec.policy_outputs}) and (2,), but it returns {shapes}."
        )
    if set(variables) != {"params"}:
        raise UsageError(f"The network must have params and no other variables, but has {list(variables)}.")
    return module


def optimizer(given: Any, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """`given` is an Optax optimiser, or makes one from the learning rate."""
    made = user_code.obtain("optimizer", given)
    with user_code.blamed("Making the optimizer"):
        made = made if isinstance(made, optax.GradientTransformation) else made(rate)
    if not isinstance(made, optax.GradientTransformation):
        raise UsageError(
            f"The optimizer must be an optax.GradientTransformation, not a {type(made).__name__}."
        )
    return made
