"""A user's own network and optimiser: checked before they are used, so that a mistake is named."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl_sentinel import user_code
from jaxrl_sentinel.envs.base import Spec, is_privileged
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.networks import recurrent


def network(given: Any, spec: Spec) -> nn.Module:
    """`given` is a Linen module, or makes one from the number of the policy's outputs."""
    made = user_code.obtain("network", given)
    with user_code.blamed("Making the network"):
        module = made if isinstance(made, nn.Module) else made(spec.policy_outputs)
        if not isinstance(module, nn.Module):
            raise UsageError(f"The network must be a flax.linen.Module, not a {type(module).__name__}.")
        method = recurrent.two_steps if recurrent.is_recurrent(module) else None
        obs = spec.unpacked(jnp.zeros((2, *spec.observation_shape)))
        variables = jax.eval_shape(functools.partial(module.init, method=method), jax.random.key(0), obs)
        if set(variables) != {"params"}:
            raise UsageError(
                f"The network must have params and no other variables, but has {list(variables)}."
            )
        outputs = jax.eval_shape(functools.partial(module.apply, method=method), variables, obs)
    if (shapes := jax.tree.map(jnp.shape, outputs)) != ((2, spec.policy_outputs), (2,)):
        raise UsageError(
            f"For 2 observations the network must return the policy's outputs and the values, of shapes "
            f"(2, {spec.policy_outputs}) and (2,), but it returns {shapes}."
        )
    if any(leaf.dtype.itemsize < 4 for leaf in jax.tree.leaves(variables)):
        raise UsageError("The network's weights must be float32. It may compute in a narrower type.")
    if spec.parts and any(map(is_privileged, spec.parts)):
        _require_blind_policy(functools.partial(module.init_with_output, method=method), obs)
    return module


def _require_blind_policy(init_with_output: Callable[..., Any], obs: dict[str, jax.Array]) -> None:
    """A NaN shows whatever it reaches, even through a weight of zero."""
    marked = {key: jnp.full_like(x, jnp.nan if is_privileged(key) else 1) for key, x in obs.items()}
    with jax.debug_nans(False):
        outputs = jax.jit(lambda obs: init_with_output(jax.random.key(0), obs)[0][0])(marked)
    if np.isnan(outputs).any():
        raise UsageError("The network's policy reads privileged entries. Only its value function may.")


def optimizer(given: Any, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """`given` is an Optax optimiser, or makes one from the learning rate."""
    made = user_code.obtain("optimizer", given)
    with user_code.blamed("Making the optimizer"):
        made = made if is_ready_made(made) else made(rate)
    if not is_ready_made(made):
        raise UsageError(
            f"The optimizer must be an optax.GradientTransformation, not a {type(made).__name__}."
        )

    def update(*arguments: Any) -> Any:
        with user_code.blamed("The optimizer's update(gradients, state, params)"):
            return made.update(*arguments)

    return optax.GradientTransformation(made.init, update)


def is_ready_made(optimizer: Any) -> bool:
    return hasattr(optimizer, "init") and hasattr(optimizer, "update")
