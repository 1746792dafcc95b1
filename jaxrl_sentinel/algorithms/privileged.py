"""Refuses a policy that reads the privileged entries of an observation, which a robot will not have."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.policy import first_choices
from jaxrl_sentinel.envs.packing import is_privileged
from jaxrl_sentinel.errors import UsageError

_EPISODES, _STEPS = 32, 4


def require_unread(algorithm: Algorithm) -> None:
    """The policy acts twice, on observations that differ only in those entries.

    Its carry may hold them, for a critic, as long as they never reach an action.
    """
    spec, kind = algorithm.spec, type(algorithm)
    hidden = [key for key in spec.parts or () if is_privileged(key)]
    # Our own policies are split by key, and a user's network for one of them has been checked already.
    if not hidden or kind.policy.__module__.startswith("jaxrl_sentinel."):
        return
    if getattr(algorithm.config, "policy_obs_key", None) in hidden:  # a teacher, on purpose
        return

    def differs(key: PRNGKeyArray) -> Array:
        init_key, noise_key, obs_key, action_key = jax.random.split(key, 4)

        def stirred(leaf: Array) -> Array:
            """A weight that starts at zero would hide what it reads. A variance stays positive."""
            if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
                return leaf
            return leaf + 0.1 * jax.random.uniform(noise_key, jnp.shape(leaf), jnp.result_type(leaf))

        policy = algorithm.policy(jax.tree.map(stirred, algorithm.init_learner(init_key)))
        obs = jax.random.normal(obs_key, (_EPISODES, _STEPS, *spec.observation_shape))
        obs = (64 * jnp.abs(obs)).astype("uint8") if spec.observation_dtype == "uint8" else obs
        both = jnp.stack([obs, spec.without_privileged(obs)])
        choices = jax.lax.map(
            lambda x: (first_choices(policy, x), first_choices(policy, x, action_key)), both
        )
        return jnp.stack([~jnp.allclose(x[0], x[1], equal_nan=True) for x in jax.tree.leaves(choices)]).any()

    if np.asarray(jax.jit(differs)(jax.random.key(0))):
        raise UsageError(
            f"The policy of {kind.__name__} reads the privileged {' and '.join(map(repr, hidden))}, which it "
            "will not have outside training. Only a value function may. Give the policy "
            "spec.without_privileged(obs), both when it acts and in the loss."
        )
